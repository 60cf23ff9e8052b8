"""Run a saved policy: score it, or record it as demonstrations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from . import RunError
from .demos import Episode, write_demos
from .files import whole_file
from .policies import load_policy
from .runs import Run
from .scripts import load_script
from .stats import mean_interval

MOST_COPIES = 100  # environments held at once


@dataclass
class Player:
    """Which policy plays, and where."""

    run: tyro.conf.Positional[Path]  # a run folder
    greedy: bool = True  # take the likeliest action; flow and autoregressive policies always sample
    seed: int = 0  # of the episodes and the sampling
    env_id: str | None = None  # another environment than the run's own
    env_kwargs: str | None = None  # other keywords for gym.make, as JSON
    goal: list[float] | None = None  # where to send a goal-conditioned policy

    def load(self, episodes: int) -> tuple[Any, Any]:
        """The policy, and the `Args` that the scripts' `Envs` and `evaluate` need."""
        given = {key: getattr(self, key) for key in ("env_id", "env_kwargs", "goal")}
        overrides = {key: value for key, value in given.items() if value is not None}
        if episodes < 1:
            raise RunError(f"--episodes must be 1 or more, not {episodes}")
        policy, args = load_policy(self.run, seed=self.seed, eval_episodes=episodes, **overrides)
        if self.goal is not None and not hasattr(args, "goal"):
            raise RunError(f"--goal is for goal_bc runs, and {self.run} is not one")
        args.device, args.bfloat16 = "cpu", False
        load_script("ppo").set_up_torch(args)
        return policy, args


def steps_of(policy: Any, envs: Any, greedy: bool) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield (alive, s, a, r, term) through one episode of each copy."""
    obs, act = envs.restart(), policy.actor(greedy)
    while any(envs.running):
        alive, action = np.array(envs.running), act(obs)
        next_obs, reward, term, _ = envs.step(action.copy())
        yield alive, obs, action, reward, term
        obs = next_obs


def episodes_of(policy: Any, args: Any, greedy: bool, stream: int) -> Iterator[Episode]:
    """`args.eval_episodes` whole episodes, played side by side."""
    envs = load_script("ppo").Envs(args, min(args.eval_episodes, MOST_COPIES), stream)
    for first in range(0, args.eval_episodes, MOST_COPIES):
        alive, obs, action, reward, term = map(np.array, zip(*steps_of(policy, envs, greedy)))
        for i, n in enumerate(alive.sum(0)[: args.eval_episodes - first]):
            yield Episode(
                obs[:n, i], action[:n, i], reward[:n, i], term[n - 1, i], envs.obs[i].copy()
            )


def evaluate(player: tyro.conf.OmitArgPrefixes[Player], episodes: int = 100) -> None:
    """Score a run's policy on fresh episodes.

    Args:
        episodes: How many to play.
    """
    policy, args = player.load(episodes)
    if Run.open(player.run).script == "goal_bc":
        returns = load_script("goal_bc").reach(policy, args)
    else:
        returns = [e.total for e in episodes_of(policy, args, player.greedy, stream=1)]
    mean, low, high = mean_interval(returns)
    interval = f" (95% interval {low:.5g} to {high:.5g})" if episodes > 1 else ""
    print(f"return {mean:.5g}{interval} over {episodes} episodes")


def record(player: tyro.conf.OmitArgPrefixes[Player], out: Path, episodes: int = 50) -> None:
    """Record a run's policy as demonstrations.

    Args:
        out: A new .npz file.
        episodes: How many to play.
    """
    with whole_file(out, ".npz", overwrite=False) as path:
        policy, args = player.load(episodes)
        report = write_demos(path, episodes_of(policy, args, player.greedy, stream=3))
    print(f"{report}; saved to {out}")
