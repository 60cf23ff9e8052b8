"""Reward-to-go and baselines keep the gradient's mean, and change its variance."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn.utils import parameters_to_vector

import reinforce
from tools.plot import COLORS, figure

from .common import THEORY, coin_gradient, coin_policy, show, task

HORIZON, HEADS, TRAJECTORIES = 4, 0.85, 32
BASELINES = ["none", "mean", "optimal", "value"]
EXACT = coin_gradient(HORIZON, HEADS)


def fitted_critic(policy: Any, envs: Any, reward_to_go: bool) -> reinforce.Critic:
    """V of the fixed policy, from batches of its own."""
    critic = reinforce.Critic(policy.normalize, (32,))
    optimizer = torch.optim.Adam(critic.parameters(), fused=True)
    for update in range(300):
        reinforce.anneal(optimizer, 0.05, update / 300)
        paths: Any = reinforce.sample_trajectories(policy, envs, np.inf)
        returns = reinforce.monte_carlo_returns(paths.reward, 1, reward_to_go)
        reinforce.descend(optimizer, critic.loss(paths.obs, returns))
    return critic


def measure(seeds: int = 3, batches: int = 200) -> pd.DataFrame:
    """Each estimator's mean in the logit of heads, and its variance summed over all parameters."""
    rows = []
    for seed, to_go in itertools.product(range(1, seeds + 1), [False, True]):
        args: Any = reinforce.Args(**task("Coins", horizon=HORIZON), gamma=1, seed=seed)
        args.reward_to_go = to_go
        reinforce.set_up_torch(args)
        policy, envs = coin_policy(args, HEADS), reinforce.Envs(args, TRAJECTORIES)
        critic = fitted_critic(policy, envs, to_go)
        data: Any = [reinforce.sample_trajectories(policy, envs, np.inf) for _ in range(batches)]
        for args.baseline in BASELINES:
            gradients = []
            for paths in data:
                _, weight = reinforce.weights(policy, critic, paths, args)
                log_prob = policy(paths.obs).log_prob(paths.action)[paths.alive]
                objective = reinforce.policy_objective(log_prob, weight, TRAJECTORIES)
                parts = torch.autograd.grad(objective, list(policy.parameters()))
                gradients.append(parameters_to_vector(parts).numpy())
            g, form = np.array(gradients), "reward-to-go" if to_go else "whole return"
            error = g[:, -1].std() / (seeds * batches) ** 0.5
            rows.append((form, args.baseline, g[:, -1].mean(), error, g.var(0).sum()))
    table = pd.DataFrame(rows, columns=["form", "baseline", "slope", "error", "variance"])
    return table.groupby(["form", "baseline"], sort=False).mean()


def main(out: Path) -> None:
    show(table := measure())
    print(f"the exact slope is {EXACT:.4g}")
    with figure(out, panels=2, size=(4.4, 3.6)) as (mean, spread):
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
