"""On the random walk, an n between TD(0) and Monte Carlo is best (Sutton and Barto, fig. 7.2)."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd

from extras import td_prediction
from tools.figures import figure

from .common import draw_lines, show, task

ALPHAS = 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0


def measure(seeds: int = 40, ns: tuple[int, ...] = (1, 2, 4, 8, 16, 64, 512)) -> pd.DataFrame:
    """The error over the 19 states, averaged over the first 10 episodes."""
    rows = []
    for n, alpha, seed in itertools.product(ns, ALPHAS, range(1, seeds + 1)):
        args = td_prediction.Args(**task("RandomWalk"), gamma=1, anneal_lr=False, seed=seed)
        args.n_step, args.learning_rate, args.num_envs = n, alpha, 1
        args.total_timesteps = 10_000  # small enough that every episode is reported
        reports = itertools.islice(td_prediction.train(args), 10)
        rows.append((n, alpha, seed, np.mean([metrics["rms_error"] for _, metrics in reports])))
    return pd.DataFrame(rows, columns=["n", "alpha", "seed", "error"])


def main(out: Path) -> None:
    table = measure()
    show(means := table.pivot_table("error", "alpha", "n"))
    print(f"the best n is {means.min().idxmin()}")
    with figure(out) as axes:
        draw_lines(axes, table, "alpha", "error", "n")
        axes.set(xlabel="step size α", ylabel="RMS error over the first 10 episodes")
        axes.set(ylim=(0.2, 0.6), title="n-step TD on a walk of 19 states")
        axes.legend(title="n", loc="center left", bbox_to_anchor=(1, 0.5))
