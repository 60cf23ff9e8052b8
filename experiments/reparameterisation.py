"""Reparameterisation has the log-derivative estimator's mean, and less variance."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

import sac
from tools.figures import figure

from .common import THEORY, draw_lines, show

STD = 0.5
ESTIMATORS: dict[str, Any] = {
    "reparameterised": sac.soft_value,
    "log-derivative": sac.log_derivative,
}


def critics(s: Tensor, a: Tensor) -> Tensor:
    """A known Q, which peaks where every action is ½."""
    return -(a - 0.5).square().sum(-1)[None]


def policy(mean: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    return mean, torch.full_like(mean, STD)


def exact_slope() -> float:
    """∂E[Q]/∂μ at μ = 0 for any one dimension, by quadrature."""
    mean = torch.zeros(1, requires_grad=True)
    noise = torch.special.ndtri((torch.arange(100_000) + 0.5) / 100_000)[:, None]
    return torch.autograd.grad(critics(mean, (mean + STD * noise).tanh()).mean(), mean)[0].item()


def measure(seeds: int = 5, samples: int = 50_000) -> pd.DataFrame:
    """Each sample has a μ of its own, so that one backward pass gives every sample's gradient."""
    rows = []
    for name, seed, size in itertools.product(ESTIMATORS, range(seeds), [1, 2, 4, 8, 16, 32]):
        torch.manual_seed(seed)
        mean = torch.zeros(samples, size, requires_grad=True)
        objective, _ = ESTIMATORS[name](partial(policy, mean), critics, mean, alpha=0)
        gradient = torch.autograd.grad(objective.sum(), mean)[0]
        rows.append((name, seed, size, gradient.mean().item(), gradient.var().item()))
    return pd.DataFrame(rows, columns=["estimator", "seed", "dimensions", "slope", "variance"])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table(["slope", "variance"], "dimensions", "estimator"))
    print(f"the exact slope is {exact_slope():.4g}")
    with figure(out, count=2, size=(4.4, 3.6)) as (mean, spread):
        draw_lines(mean, table, "dimensions", "slope", "estimator", marker="o")
        mean.axhline(exact_slope(), label="exact", **THEORY)
        mean.set(ylim=(0, 1), ylabel="∂E[Q]/∂μ", title="The same mean")
        mean.legend()
        draw_lines(spread, table, "dimensions", "variance", "estimator", marker="o")
        spread.set(yscale="log", ylabel="variance per sample and dimension", title="Less variance")
        for axes in (mean, spread):
            axes.set(xscale="log", xlabel="action dimensions")
