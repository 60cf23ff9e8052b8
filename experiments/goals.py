"""Relabelled with where they ended, failures teach a policy to reach new goals."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from extras import goal_bc
from tools.figures import COLORS, figure
from tools.stages import episodes_of

from .common import draw_lines, draw_paths, final, show


def failures(args: goal_bc.Args, count: int) -> tuple[goal_bc.Demos, np.ndarray]:
    """Walks that are all meant to end at the origin, by a walker who misjudges where that is."""
    return goal_bc.clumsy_walks(args, count)


def learn(args: goal_bc.Args, count: int, relabel: bool) -> Any:
    demos, ends = failures(args, count)
    policy = final(goal_bc.train(args, demos, ends if relabel else np.zeros_like(ends)))
    policy.test_goals.copy_(torch.as_tensor(np.random.default_rng(0).uniform(-0.8, 0.8, (1000, 2))))
    return policy


def measure(seeds: int = 3, counts: tuple[int, ...] = (3, 10, 30, 100, 300)) -> pd.DataFrame:
    rows = []
    for seed in range(1, seeds + 1):
        args = goal_bc.Args(seed=seed, num_updates=800)
        for count in counts:
            succeeded = (np.linalg.norm(failures(args, count)[1], axis=1) <= args.tolerance).mean()
            for label in ("where it ended", "where it was meant to end"):
                reached = goal_bc.reach(learn(args, count, label == "where it ended"), args).mean()
                rows.append((label, seed, count, succeeded, reached))
    return pd.DataFrame(rows, columns=["label", "seed", "walks", "succeeded", "reached"])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table("reached", "walks", "label"))
    print(f"{np.average(table.succeeded, weights=table.walks):.1%} of the walks met their own goal")
    args = goal_bc.Args(num_updates=800, eval_episodes=10)
    policy, (demos, ends) = learn(args, 300, relabel=True), failures(args, 15)
    with figure(out, count=3, size=(3.4, 3.5)) as (data, paths, curve):
        for walk in np.split(demos.obs, len(ends)):
            data.plot(*walk.T, color="0.6", linestyle="-", linewidth=0.8)
        data.scatter(*ends.T, color="0.3", s=12, zorder=3)
        data.scatter(0, 0, marker="*", s=120, color=COLORS[1], zorder=3)
        draw_paths(paths, episodes_of(policy, args, greedy=True), color=COLORS[0])
        paths.scatter(*policy.goals(10).T, marker="*", s=60, color=COLORS[1])
        for axes, title in [(data, "Walks that miss their goal ★"), (paths, "New goals ★")]:
            axes.set(title=title, xlabel="x", ylabel="y", xlim=(-1, 1), ylim=(-1, 1))
        draw_lines(curve, table, "walks", "reached", "label", marker="o")
        curve.set(xscale="log", xlabel="demonstrations", ylabel="share of new goals reached")
        curve.set(title="With each walk labelled by")
        curve.legend(fontsize=8, loc="center right", bbox_to_anchor=(1, 0.25))
