"""Watch a saved policy, in a window or as a film."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tyro

from . import RunError
from .episodes import Player
from .files import whole_file
from .scripts import env_keywords, script_of
from .stages import open_stage

DISPLAYS = {"DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"}  # a window on Linux needs one


def scenes(player: Player, episodes: int, mode: str) -> Iterator[Any]:
    """Yield the environment after each step, ready to render in the given mode."""
    import gymnasium as gym

    policy, args = player.load(episodes)
    if "rgb_array" not in script_of(args).spaces(args).metadata.get("render_modes", []):
        raise RunError(f"{args.env_id} cannot draw itself: it has no rgb_array render mode")
    args.env_kwargs = {**env_keywords(args), "render_mode": mode}
    args.num_envs, args.vectorization = 1, "sync"
    try:
        with open_stage(policy, args, player.greedy) as stage:
            stage.reseed("evaluation")
            for episode in range(1, episodes + 1):
                total = 0.0
                for _, _, _, reward, *_ in stage.round():
                    total += float(reward)
                    yield stage.vector.envs[0]
                print(f"episode {episode}: return {total:.5g}")
    except gym.error.DependencyNotInstalled as error:
        raise RunError(str(error)) from None


def film(player: Player, episodes: int, path: Path) -> None:
    import imageio.v2 as imageio
    from gymnasium.error import DependencyNotInstalled

    if path.suffix == ".mp4":
        import imageio_ffmpeg  # noqa: F401  (so that its absence is reported by name)
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo's way to draw without a display
    frames = scenes(player, episodes, "rgb_array")
    env = next(frames)
    fps = env.metadata.get("render_fps") or 30
    stride = math.ceil(fps / 30) if path.suffix == ".gif" else 1  # viewers slow faster GIFs down
    gif: dict[str, Any] = {"duration": 1000 * stride / fps, "loop": 0}
    options = gif if path.suffix == ".gif" else {"fps": fps, "macro_block_size": 2}
    try:
        first = env.render()
    except DependencyNotInstalled as error:
        raise RunError(str(error)) from None
    with imageio.get_writer(path, mode="I", **options) as writer:
        writer.append_data(first)
        for step, env in enumerate(frames, start=1):
            if step % stride == 0:
                writer.append_data(env.render())


def play(
    player: tyro.conf.OmitArgPrefixes[Player], out: Path | None = None, episodes: int = 1
) -> None:
    """Watch a run's policy in a window, or film it without a display.

    Args:
        out: A .gif or .mp4 file to write, in place of the window.
        episodes: How many to play.
    """
    if out:
        with whole_file(out, ".gif .mp4") as path:
            film(player, episodes, path)
        print(f"saved to {out}")
    elif sys.platform == "linux" and DISPLAYS.isdisjoint(os.environ):
        raise RunError("there is no display for a window; give --out a .gif or .mp4 file")
    else:
        for _ in scenes(player, episodes, "human"):
            pass
