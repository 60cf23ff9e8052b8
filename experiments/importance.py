"""Trajectory weights collapse as the horizon grows. First-order weights last, at a bias."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from extras import off_policy_pg as pg
from tools.figures import figure

from .common import THEORY, coin_gradient, coin_policy, draw_lines, show, task

OLD, NEW = 0.5, 0.65  # each policy's chance of calling heads
SPREAD = NEW**2 / OLD + (1 - NEW) ** 2 / (1 - OLD)  # E[ρ²] for one step


def measure(
    seeds: int = 5, horizons: tuple[int, ...] = (2, 4, 8, 16, 32, 64), batches: int = 20
) -> pd.DataFrame:
    """The new policy's gradient, estimated from `batches` × 200 trajectories of the old."""
    rows = []
    for seed, horizon in itertools.product(range(1, seeds + 1), horizons):
        args = pg.Args(**task("Coins", horizon=horizon), num_envs=200, seed=seed)
        pg.set_up_torch(args)
        old: Any = coin_policy(args, OLD)
        new = coin_policy(args, NEW)
        with pg.open_envs(args, episodes=200) as envs:
            data: Any = [pg.sample_trajectories(old, envs, np.inf) for _ in range(batches)]
        obs, action, _, reward = (torch.cat(field, dim=1) for field in zip(*data))
        for kind in ("trajectory", "per-decision", "first-order"):
            log_prob = new(obs).log_prob(action)
            weight = pg.importance_weights((log_prob - old(obs).log_prob(action)).detach(), kind)
            returns = pg.weighted_returns(reward - pg.mean_of_others(reward), weight, kind, gamma=1)
            objective = (log_prob * returns).sum(0).mean()
            slope = torch.autograd.grad(objective, list(new.parameters()))[-1][1].item()
            size = pg.effective_sample_size(weight)
            rows.append((kind, seed, horizon, size, slope / coin_gradient(horizon, NEW)))
    return pd.DataFrame(rows, columns=["weights", "seed", "horizon", "ess", "estimate / exact"])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table(["ess", "estimate / exact"], "horizon", "weights", "median"))
    with figure(out, count=2, size=(4.6, 3.7)) as (size, bias):
        draw_lines(size, table, "horizon", "ess", "weights", marker="o")
        h = np.arange(2, 65)
        size.plot(h, SPREAD**-h, label="theory: E[ρ²]⁻ᴴ", **THEORY)
        size.set(yscale="log", ylabel="effective share of the samples", title="Sample size")
        size.legend()
        draw_lines(bias, table, "horizon", "estimate / exact", "weights", marker="o")
        bias.axhline(1, **THEORY)
        bias.axhline(OLD / NEW, label="theory: 1 if exact, π̄/π for first-order", **THEORY)
        bias.set(ylabel="estimated gradient / exact gradient", title="Bias", xscale="log")
        bias.legend(handles=bias.lines[-1:], loc="upper left")
        for axes in (size, bias):
            axes.set_xlabel("horizon H (steps)")
