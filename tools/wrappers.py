"""Wrappers for `--wrappers chalkrl.tools.wrappers:NAME`.

Importing this module also registers MinAtar's games, which their own package leaves to its user.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, flatdim
from gymnasium.wrappers import (
    AtariPreprocessing,
    FrameStackObservation,
    TransformAction,
    TransformObservation,
)


class RunError(gym.error.Error):
    """A fault that one line explains. The scripts print Gymnasium's errors without a traceback."""


class ActionMask(gym.Wrapper):
    """Moves `info["action_mask"]`, or the result of `action_masks()`, into the observation."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        inner = env.observation_space
        self.is_dict = isinstance(inner, Dict)
        entries = inner.spaces if isinstance(inner, Dict) else {"observation": inner}
        mask = Box(0, 1, [flatdim(env.action_space)], np.uint8)
        self.observation_space = Dict({**entries, "action_mask": mask})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.with_mask(obs, info, ended=False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        obs, reward, term, trunc, info = self.env.step(action)
        return self.with_mask(obs, info, ended=term), reward, term, trunc, info

    def with_mask(self, obs: Any, info: dict, ended: bool) -> dict[str, Any]:
        size = flatdim(self.action_space)
        if "action_mask" in info:
            mask = info["action_mask"]
        elif self.has_wrapper_attr("action_masks"):
            mask = self.get_wrapper_attr("action_masks")()
        elif ended:
            mask = np.zeros(size)
        else:
            raise RunError("ActionMask needs info['action_mask'] or a method action_masks()")
        mask = np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)
        if len(mask) != size:
            raise RunError(f"the mask has {len(mask)} flags, and {self.action_space} needs {size}")
        entries = obs if self.is_dict else {"observation": obs}
        return {**entries, "action_mask": (mask != 0).astype(np.uint8)}


class BinaryActions(TransformAction):
    """Presents MultiBinary actions as a MultiDiscrete of twos."""

    def __init__(self, env: gym.Env) -> None:
        space = env.action_space
        if not isinstance(space, MultiBinary):
            raise RunError(f"BinaryActions needs MultiBinary actions, not {space}")
        super().__init__(
            env, lambda a: a.astype(space.dtype), MultiDiscrete(np.full(space.shape, 2))
        )


class Atari(TransformObservation):
    """The last four grey 84×84 frames, each four game frames apart. Rewards stay the game's own.

    The frames lie along the last axis, where convolutions on a CPU are fastest.
    """

    def __init__(self, env: gym.Env) -> None:
        skips_already = env.spec is not None and env.spec.kwargs.get("frameskip") != 1
        frames = FrameStackObservation(
            AtariPreprocessing(env, frame_skip=1 if skips_already else 4), 4
        )
        super().__init__(frames, partial(np.stack, axis=-1), Box(0, 255, (84, 84, 4), np.uint8))


class CarRacing(gym.Wrapper):
    """Skips the zoom that opens an episode, and holds each action for four frames.

    One picture is enough, because its bottom rows show the speed and the steering. Put any
    wrapper that changes the picture after this one.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.env.reset(seed=seed, options=options)
        self.owed = 0.0  # The score includes what those first frames earn.
        nothing = np.zeros_like(self.action_space.sample())[()]  # It is a vector or a number.
        obs, self.owed, _, _, info = self.hold(nothing, 48)  # The camera zooms in for this long.
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        return self.hold(action, 4)

    def hold(self, action: Any, frames: int) -> tuple[Any, float, bool, bool, dict]:
        """Drawing takes nearly all of a frame's time, so only the last one is drawn."""
        game: Any = self.unwrapped
        total, self.owed, draw = self.owed, 0.0, game._render
        stale = game.state.copy
        with patch.object(game, "_render", lambda m: stale() if m == "state_pixels" else draw(m)):
            for _ in range(frames):
                _, reward, term, trunc, info = self.env.step(action)
                total += float(reward)
                if term or trunc:
                    break
        game.state = draw("state_pixels")
        return game.state, total, term, trunc, info


for game in ("asterix", "breakout", "freeway", "seaquest", "space_invaders"):
    for version in (0, 1):  # Version 1 has only the actions that matter in its game.
        if (name := f"MinAtar/{game.title().replace('_', '')}-v{version}") not in gym.registry:
            options = dict(game=game, use_minimal_action_set=bool(version))
            gym.register(name, "minatar.gym:BaseEnv", kwargs=options)
