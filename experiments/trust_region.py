"""The plain surrogate drifts from its data. Clipping holds it, and the penalty keeps a budget."""

import itertools
from functools import partial
from pathlib import Path
from unittest import mock

import pandas as pd
from torch import Tensor

import ppo
from tools.figures import figure

from .common import THEORY, draw_lines, show

BUDGETS = 0.003, 0.01, 0.03
pendulum = partial(ppo.Args, env_id="Pendulum-v1", num_envs=8, num_steps=64, gae_lambda=0.95)


def plain(log_ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    return ppo.penalized_objective(log_ratio, advantage, beta=0)


def without_min(log_ratio: Tensor, advantage: Tensor, epsilon: float) -> Tensor:
    """A ratio that has left the range gets no gradient, even one that would bring it back."""
    return (log_ratio.exp().clamp(1 - epsilon, 1 + epsilon) * advantage).mean()


def measure(seeds: int = 5, epochs: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64)) -> pd.DataFrame:
    """How far K epochs on the first batch move the policy, with each objective in ppo.py's loop."""
    objectives = {"plain": plain, "clip, no min": without_min, "clip": ppo.clipped_objective}
    rows = []
    for name, seed, k in itertools.product(objectives, range(1, seeds + 1), epochs):
        with mock.patch.object(ppo, "clipped_objective", objectives[name]):
            _, metrics = next(ppo.train(pendulum(update_epochs=k, seed=seed)))
        rows.append((name, seed, k, metrics["kl"], metrics["clip_fraction"]))
    return pd.DataFrame(rows, columns=["objective", "seed", "epochs", "kl", "clip_fraction"])


def measure_penalty(seeds: int = 3, batches: int = 60) -> pd.DataFrame:
    """The KL of each batch, early in a long run, while the learning rate is still high."""
    rows = []
    for budget, seed in itertools.product(BUDGETS, range(1, seeds + 1)):
        args = pendulum(objective="kl", kl_budget=budget, total_timesteps=10**6, seed=seed)
        args.update_epochs, args.kl_step = 8, 0.5 / budget
        for batch, (_, metrics) in zip(range(1, batches + 1), ppo.train(args)):
            rows.append((budget, seed, batch, metrics["kl"]))
    return pd.DataFrame(rows, columns=["budget", "seed", "batch", "kl"])


def main(out: Path) -> None:
    drift, penalty = measure(), measure_penalty()
    show(drift.pivot_table("kl", "epochs", "objective", "median"))
    show(penalty[penalty.batch > 20].pivot_table("kl", "budget"))
    with figure(out, count=2, size=(4.6, 3.7)) as (left, right):
        draw_lines(left, drift, "epochs", "kl", "objective", marker="o")
        left.set(xscale="log", xlabel="epochs K on one batch", title="Clipping")
        left.legend()
        draw_lines(right, penalty, "batch", "kl", "budget")
        for budget in BUDGETS:
            right.axhline(budget, **THEORY)
        right.set(title="The penalty, for three budgets (dotted)")
        for axes in (left, right):
            axes.set(yscale="log", ylabel="KL from the policy that sampled (nats)")
