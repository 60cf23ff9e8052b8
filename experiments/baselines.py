"""Reward-to-go and baselines keep the gradient's mean, and change its variance."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.utils import parameters_to_vector

import reinforce
from tools.figures import COLORS, figure

from .common import THEORY, coin_gradient, coin_policy, show, task

HORIZON, HEADS, TRAJECTORIES = 4, 0.85, 32
BASELINES = ["none", "mean", "optimal", "value"]
EXACT = coin_gradient(HORIZON, HEADS)


def returns_of(paths: Any, reward_to_go: bool) -> torch.Tensor:
    G = reinforce.monte_carlo_returns(paths.reward, 1)
    return G if reward_to_go else G[0].expand_as(G)


def fitted_critic(policy: Any, envs: Any, reward_to_go: bool) -> reinforce.Critic:
    """The script's V for the fixed policy, from batches of its own."""
    critic = reinforce.Critic(policy.normalize.size, (32,))
    optimizer = reinforce.Adam(critic)
    for update in range(300):
        optimizer.anneal(0.05, update / 300)
        paths: Any = reinforce.sample_trajectories(policy, envs, np.inf)
        G = returns_of(paths, reward_to_go)
        y = G - reinforce.mean_of_others(G)
        optimizer.descend(reinforce.value_loss, critic, policy.normalize(paths.obs), y)
    return critic


def measure(seeds: int = 3, batches: int = 200) -> pd.DataFrame:
    """Each estimator's mean in the logit of heads, and its variance summed over all parameters."""
    rows = []
    for seed, to_go in itertools.product(range(1, seeds + 1), [False, True]):
        args = reinforce.Args(**task("Coins", horizon=HORIZON), num_envs=TRAJECTORIES, seed=seed)
        reinforce.set_up_torch(args)
        policy = coin_policy(args, HEADS)
        with reinforce.open_envs(args, episodes=TRAJECTORIES) as envs:
            critic = fitted_critic(policy, envs, to_go)
            data: Any = [
                reinforce.sample_trajectories(policy, envs, np.inf) for _ in range(batches)
            ]
        for kind in BASELINES:
            gradients = []
            for paths in data:
                G = returns_of(paths, to_go)
                weight = G - reinforce.baseline(kind, policy, critic, paths, G)
                loss, _ = reinforce.reinforce_loss(
                    policy, paths.obs, paths.action, weight, TRAJECTORIES
                )
                parts = torch.autograd.grad(-loss, list(policy.parameters()))
                gradients.append(parameters_to_vector(parts).numpy())
            g, form = np.array(gradients), "reward-to-go" if to_go else "whole return"
            error = g[:, -1].std() / (seeds * batches) ** 0.5
            rows.append((form, kind, g[:, -1].mean(), error, g.var(0).sum()))
    table = pd.DataFrame(rows, columns=["form", "baseline", "slope", "error", "variance"])
    return table.groupby(["form", "baseline"], sort=False).mean()


def main(out: Path) -> None:
    show(table := measure())
    print(f"the exact slope is {EXACT:.4g}")
    with figure(out, count=2, size=(4.4, 3.6)) as (mean, spread):
        for i, (form, rows) in enumerate(table.groupby("form", sort=False)):
            x = np.arange(len(rows)) + 0.36 * i - 0.18
            mean.errorbar(x, rows.slope, 2 * rows.error, fmt="o", color=COLORS[i], label=form)
            spread.bar(x, rows.variance, 0.34, color=COLORS[i], label=form)
        mean.axhline(EXACT, label="exact", **THEORY)
        mean.set(title="The mean stays", ylabel="∂J/∂logit ± 2 standard errors", ylim=(0, 1))
        spread.set(title="The variance does not", ylabel="variance of the gradient", yscale="log")
        for axes in (mean, spread):
            axes.set(xticks=range(4), xticklabels=BASELINES, xlabel="baseline")
            axes.legend()
