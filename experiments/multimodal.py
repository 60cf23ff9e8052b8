"""Where the expert goes either way round a tree, a Gaussian policy goes into it."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Circle

import bc
from tools.demos import Episode
from tools.figures import COLORS, figure
from tools.scripts import load_script
from tools.stages import episodes_of

from .common import draw_paths, final, show, task
from .tasks import Tree

LEARNERS = {"Gaussian": "bc", "autoregressive": "autoregressive_bc", "flow": "flow_bc"}
PANELS = "expert", "Gaussian's mean", *LEARNERS


def demonstrator(seed: int) -> Any:
    """Walks up to the tree, steps round it on a side picked by a coin, and steps back."""
    rng = np.random.default_rng(seed)

    def act(obs: np.ndarray) -> np.ndarray:
        x, y = obs.T
        sideways = np.where(abs(y - 0.8) < 0.2, rng.choice([-1, 1], len(x)), -2.5 * x * (y > 1.4))
        noisy = rng.normal(sideways, 0.03).clip(-1, 1)
        return np.stack([noisy, np.ones_like(noisy)], axis=1)

    return SimpleNamespace(actor=lambda greedy: act)


def measure(seeds: int = 3, updates: int = 2000) -> dict[str, list[Episode]]:
    """200 episodes for each seed, of the expert and of each learner. All sample but the mean."""
    paths: dict[str, list[Episode]] = {name: [] for name in PANELS}
    for seed in range(1, seeds + 1):
        args = bc.Args(**task("Tree"), seed=seed, eval_episodes=200, num_envs=200)
        policies = {"expert": demonstrator(seed)}
        with bc.open_envs(args, episodes=200) as envs:
            demos = bc.record(policies["expert"].actor(False), envs, 200)
        for name, script in zip(LEARNERS, map(load_script, LEARNERS.values())):
            settings = script.Args(**task("Tree"), seed=seed, num_updates=updates)
            policies[name] = final(script.train(settings, demos))
        for name, policy in policies.items():
            paths[name] += episodes_of(policy, args, greedy=False)
        paths["Gaussian's mean"] += episodes_of(policies["Gaussian"], args, greedy=True)
    return paths


def outcomes(paths: dict[str, list[Episode]]) -> pd.DataFrame:
    def outcome(episode: Episode) -> str:
        if episode.total <= 0:
            return "hit" if episode.total else "stuck"
        return "left" if episode.observations[3, 0] < 0 else "right"

    columns = {name: pd.Series(map(outcome, episodes)) for name, episodes in paths.items()}
    shares = {name: column.value_counts(normalize=True) for name, column in columns.items()}
    return pd.DataFrame(shares).fillna(0).T


def main(out: Path) -> None:
    paths = measure()
    show(table := outcomes(paths))
    with figure(out, count=5, size=(1.9, 3.3)) as row:
        for axes, color, (name, episodes) in zip(row, COLORS, paths.items()):
            draw_paths(axes, episodes[::10], color=color)
            axes.add_patch(Circle(Tree.center, Tree.radius, color="0.35", zorder=3))
            axes.set(title=f"{name}\n{table.hit[name]:.0%} hit the tree", aspect="equal")
            axes.set(xlabel="x", xlim=(-0.8, 0.8), ylim=(0, 2.5))
        row[0].set_ylabel("y")
