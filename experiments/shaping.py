"""A potential speeds learning and keeps the optimum. A naive bonus gets farmed."""

import itertools
from pathlib import Path
from typing import Any

import pandas as pd

from extras import q_learning
from tools.figures import figure

from .common import draw_lines, show, task

STATES = 41
REWARDS: dict[str, dict[str, Any]] = {
    "unshaped": {},
    "potential": {"potential": f"{__name__}:progress"},
    "bonus for a step right": {"bonus": f"{__name__}:praise"},
}


def progress(state: int) -> float:
    return state / (STATES + 1)


def praise(state: int, action: int, next_state: int) -> float:
    return 0.1 * (next_state > state)


def measure(seeds: int = 20, steps: int = 30_000) -> pd.DataFrame:
    """The unshaped reward per 1,000 steps as training goes on, and the final greedy return."""
    rows = []
    for name, seed in itertools.product(REWARDS, range(1, seeds + 1)):
        args = q_learning.Args(**task("RandomWalk", states=STATES), **REWARDS[name], seed=seed)
        args.total_timesteps, args.eval_episodes, args.num_envs = steps, 1, 1
        tables, reports = zip(*q_learning.train(args))
        greedy = q_learning.greedy_return(tables[-1], args)["eval_return"]
        for m in reports:  # one every 500 steps
            rate = 2 * m["episodes"] * m["return"] if m["episodes"] else 0
            rows.append((name, seed, m["step"], rate, greedy))
    return pd.DataFrame(rows, columns=["reward", "seed", "steps", "rate", "greedy return"])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table(["rate", "greedy return"], "reward", sort=False))
    with figure(out) as axes:
        draw_lines(axes, table, "steps", "rate", "reward")
        axes.set(ylabel="true reward per 1,000 steps", title="Q-learning on a row of 41 states")
        axes.legend()
