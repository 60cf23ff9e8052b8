"""With an imperfect critic, n and λ trade bias for variance, and the least error lies between."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import a2c_gae
from tools.figures import figure

from .common import THEORY, coin_policy, draw_lines, show, task

HORIZON, SHORTFALL = 32, 0.08  # the critic is this share too low, as one that is still learning
NS, LAMBDAS = [1, 4, 8, 12, 16, 20, 24, 28, 32], [0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 1]


def true_value(obs: Tensor) -> Tensor:
    """V for a fair coin: 1 a step, plus each step's chance of heads after heads."""
    left, last = obs.unbind(-1)
    return (left + last / 2 + (left - 1) / 4) * (left > 0)


def measure(seeds: int = 5, batches: int = 20) -> pd.DataFrame:
    """The error of Â + V as an estimate of Q at an episode's first step."""
    rows = []
    for seed in range(1, seeds + 1):
        args = a2c_gae.Args(**task("Coins", horizon=HORIZON), num_envs=200, seed=seed)
        a2c_gae.set_up_torch(args)
        policy: Any = coin_policy(args, heads=0.5)
        parts = []
        with a2c_gae.open_envs(args) as envs:
            for _ in range(batches):
                envs.reset()
                parts.append(a2c_gae.collect(policy, envs, 200 * HORIZON)[:-1])
        obs, *fields = (torch.cat(field, dim=1) for field in zip(*parts))
        batch = a2c_gae.Batch._make([obs, *(field[:HORIZON] for field in fields), ()])
        value, next_value = ((1 - SHORTFALL) * true_value(obs[t : HORIZON + t]) for t in (0, 1))
        q = batch.reward[0] + true_value(obs[1])
        estimates = [("n", n, a2c_gae.n_step(batch, value, next_value, 1, n)) for n in NS]
        estimates_by_lambda = [
            ("λ", x, a2c_gae.gae(batch, value, next_value, 1, x)) for x in LAMBDAS
        ]
        for knob, setting, advantage in [*estimates, *estimates_by_lambda]:
            error = (advantage[0] + value[0] - q).numpy()
            sizes = {
                "total": (error**2).mean(),
                "bias²": error.mean() ** 2,
                "variance": error.var(),
            }
            rows += [(knob, setting, seed, part, size) for part, size in sizes.items()]
    return pd.DataFrame(rows, columns=["knob", "setting", "seed", "part", "error"])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table("error", ["knob", "setting"], "part"))
    bias = SHORTFALL * 1.25 * (HORIZON - np.arange(1, HORIZON + 1))  # of each n-step estimate
    weights = (1 - np.c_[LAMBDAS]) * np.c_[LAMBDAS] ** np.arange(HORIZON)
    theory = {"n": (NS, bias[np.array(NS) - 1]), "λ": (LAMBDAS, weights @ bias)}
    with figure(out, count=2, size=(4.6, 3.7)) as row:
        for axes, (knob, (x, y)), title in zip(row, theory.items(), ["n-step", "GAE"]):
            draw_lines(axes, table[table.knob == knob], "setting", "error", "part", marker=".")
            axes.plot(x, y**2, label="bias² in theory", **THEORY)
            axes.set(title=title, xlabel=knob, ylabel="squared error (reward²)")
        row[1].legend()
