"""A cloned policy's mistakes grow as H², and DAgger's as H."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import bc
import dagger
from tools.figures import figure
from tools.stages import episodes_of

from .common import THEORY, draw_lines, final, show, task

SLIP = 0.005
HORIZONS = 2 ** np.arange(2, 9)


def expert(fallen: int) -> int:
    return fallen


def measure(seeds: int = 5, episodes: int = 1000) -> pd.DataFrame:
    rows = []
    for seed in range(1, seeds + 1):
        common = dict(expert=f"{__name__}:expert", seed=seed, **task("Tightrope", slip=SLIP))
        args = dagger.Args(**common, rounds=4, updates_per_round=100, eval_episodes=episodes)
        scoring = replace(args, num_envs=100)
        # The expert never slips in these demonstrations, so a clone never sees a recovery.
        demos = bc.get_demos(bc.Args(**common | task("Tightrope", slip=0), demo_episodes=4))
        learners = {
            "cloning": bc.train(bc.Args(**common, num_updates=400), demos),
            "DAgger": dagger.train(args, dagger.Demos(*demos), dagger.load_expert(args)),
        }
        for name, reports in learners.items():
            played = episodes_of(final(reports), scoring, greedy=True)
            mistakes = -np.array([episode.rewards for episode in played]).mean(0).cumsum()
            rows += [(name, seed, h, mistakes[h - 1]) for h in HORIZONS]
    return pd.DataFrame(rows, columns=["learner", "seed", "horizon", "mistakes"])


def slopes(table: pd.DataFrame) -> pd.Series:
    """Of log mistakes against log H, where εH < 1."""
    means = table[table.horizon * SLIP < 1].pivot_table("mistakes", "horizon", "learner")
    return means.apply(lambda y: np.polyfit(np.log(means.index), np.log(y), 1)[0])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table("mistakes", "horizon", "learner"))
    show(slopes(table).rename_axis("log-log slope"))
    with figure(out) as axes:
        draw_lines(axes, table, "horizon", "mistakes", "learner", marker="o")
        lost = np.cumsum(1 - (1 - SLIP) ** np.arange(1, HORIZONS[-1] + 1))[HORIZONS - 1]
        axes.plot(HORIZONS, lost, label="theory: Σ 1 − (1−ε)ᵗ ≈ εH²/2, and εH", **THEORY)
        axes.plot(HORIZONS, SLIP * HORIZONS, **THEORY)
        axes.set(xscale="log", yscale="log", title=f"A tightrope, with slips at a rate ε = {SLIP}")
        axes.set(xlabel="horizon H (steps)", ylabel="disagreements with the expert per episode")
        axes.legend()
