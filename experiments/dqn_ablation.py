"""What becomes of the board's DQN on CartPole without its target network, and without replay."""

from pathlib import Path

import pandas as pd

from tools.figures import figure
from tools.plot import draw_runs
from tools.runs import Run

from .common import THEORY, show, swept

GAMMA, NUM_ENVS = 0.99, 8
CEILING = 1 / (1 - GAMMA)  # no true value is higher, at 1 per step


def variants(steps: int = 40_000) -> dict[str, dict]:
    board = dict(n_step=1, double_q=False, layer_norm=False, gamma=GAMMA, total_timesteps=steps)
    board |= dict(num_envs=NUM_ENVS, train_frequency=NUM_ENVS, target_network_frequency=256)
    no_target = dict(target_network_frequency=NUM_ENVS)  # Q is copied after each update.
    no_replay = dict(buffer_size=NUM_ENVS)  # It holds each environment's latest step.
    return {"DQN": board, "no target network": board | no_target, "no replay": board | no_replay}


def measure(groups: dict[str, list[Run]]) -> pd.DataFrame:
    rows = [
        (name, run.summary()["eval_return"], run.metrics().mean_q.max())
        for name, runs in groups.items()
        for run in runs
    ]
    table = pd.DataFrame(rows, columns=["variant", "return", "highest Q"])
    return table.groupby("variant", sort=False).agg(["min", "median", "max"])


def main(out: Path) -> None:
    with swept("dqn", variants(), range(1, 6)) as groups:
        show(measure(groups))
        with figure(out, count=2, size=(4.6, 3.7)) as (returns, values):
            draw_runs(returns, groups, "return")
            returns.set(title="Return while exploring")
            draw_runs(values, groups, "mean_q")
            values.axhline(CEILING, label="the most that Q can be", **THEORY)
            values.set(yscale="log", ylabel="mean Q of a minibatch", title="What Q believes")
            values.legend()
