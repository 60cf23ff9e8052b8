"""Run a saved policy: score it, or record it as demonstrations."""

import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
import tyro

from . import RunError
from .demos import write_demos
from .files import whole_file
from .imports import allow
from .policies import load_policy
from .scripts import load_script
from .stages import ADVICE, episodes_of, open_stage
from .stats import mean_interval


@dataclass
class Source:
    """Which policy to load."""

    run: tyro.conf.Positional[str]  # a run folder
    script: Path | None = None  # your edited copy of a script, if one trained the run
    greedy: Annotated[bool | None, tyro.conf.DisallowNone] = None  # by default, as the run did
    env_id: str | None = None  # another environment than the run's own
    env_kwargs: str | None = None  # other keywords for gym.make, as JSON
    wrappers: tuple[str, ...] | None = None  # other wrappers, or the run's own named again

    def overrides(self) -> dict[str, Any]:
        given = {key: x for key, x in vars(self).items() if key not in ("run", "script", "greedy")}
        return {key: x for key, x in given.items() if x is not None}


@dataclass
class Player(Source):
    """Which policy plays, and where."""

    seed: int = 0  # of the episodes and the sampling
    num_envs: int | None = None  # environments to play on at once; by default, the run's number
    goal: list[float] | None = None  # where to send a goal-conditioned policy

    def load(self, episodes: int) -> tuple[Any, Any]:
        if episodes < 1:
            raise RunError(f"--episodes must be 1 or more, not {episodes}")
        policy, args = load_policy(
            self.run, self.script, eval_episodes=episodes, **self.overrides()
        )
        if self.goal is not None and not hasattr(args, "goal"):
            raise RunError(f"--goal is for goal_bc runs, and {self.run} is not one")
        return policy, args


def expert_returns(player: Player, episodes: int) -> tuple[np.ndarray, bool]:
    """A function plays as the expert of `bc.py` does. Also returns whether the guard cut it."""
    if player.env_id is None:
        raise RunError(f"the expert {player.run} needs --env-id")
    settings = {**player.overrides(), "expert": player.run, "eval_episodes": episodes}
    allow(settings)
    bc = load_script("bc")
    args = bc.Args(**{key: x for key, x in settings.items() if key != "goal"})
    expert = bc.load_expert(args)
    with bc.open_envs(args, episodes=episodes) as envs:
        policy = SimpleNamespace(actor=lambda greedy: bc.sparing(expert, envs))
        return bc.returns_of(policy, envs, None, episodes, "evaluation"), bool(envs.running.any())


def evaluate(player: tyro.conf.OmitArgPrefixes[Player], episodes: int = 100) -> None:
    """Score a run's policy, or an expert given as module:function, on fresh episodes.

    Args:
        episodes: How many to play.
    """
    if re.fullmatch(r"[\w.]+:\w+", player.run) and not Path(player.run).is_dir():
        returns, is_cut = expert_returns(player, episodes)
    else:
        with open_stage(*player.load(episodes), player.greedy) as stage:
            returns, is_cut = stage.returns(episodes), stage.is_cut
    mean, low, high = mean_interval(returns)
    line = f"return {mean:.5g}"
    if len(returns) > 1:
        line += (
            f" (95% interval {low:.5g} to {high:.5g}, standard deviation {returns.std(ddof=1):.4g})"
        )
    print(f"{line} over {len(returns)} episodes" + is_cut * f", which were cut short: {ADVICE}")


def record(player: tyro.conf.OmitArgPrefixes[Player], out: Path, episodes: int = 50) -> None:
    """Record a run's policy as demonstrations.

    Args:
        out: A new .npz file.
        episodes: How many to play.
    """
    with whole_file(out, ".npz", overwrite=False) as path:
        policy, args = player.load(episodes)
        report = write_demos(path, episodes_of(policy, args, player.greedy, "recording"))
    print(f"{report}; saved to {out}")
