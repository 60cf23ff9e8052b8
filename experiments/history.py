"""A brake light seen earlier defeats a one-frame policy, and not a recurrent one."""

from pathlib import Path

import numpy as np
import pandas as pd

from extras import history_bc
from tools.figures import figure

from .common import THEORY, draw_lines, final, show, task


def demonstrations(args: history_bc.Args) -> history_bc.Demos:
    """The expert remembers the light, and brakes when the moment comes."""
    seen = np.zeros(args.num_envs)

    def act(obs: np.ndarray) -> np.ndarray:
        seen[obs[:, 0] > 0] = 1
        return (seen * obs[:, 1]).astype(int)

    with history_bc.open_envs(args, episodes=len(seen)) as envs:
        return history_bc.record(act, envs, len(seen))


def measure(seeds: int = 5, delays: tuple[int, ...] = (0, 1, 2, 4, 6, 8)) -> pd.DataFrame:
    rows = []
    for seed in range(1, seeds + 1):
        for delay in delays:
            for name in ("recurrent", "one frame"):
                args = history_bc.Args(
                    **task("BrakeLight", delay=delay),
                    recurrent=name == "recurrent",
                    num_updates=300,
                    eval_episodes=300,
                    num_envs=100,
                    seed=seed,
                )
                policy = final(history_bc.train(args, demonstrations(args)))
                rows.append((name, seed, delay, history_bc.evaluate(policy, args).mean()))
    return pd.DataFrame(rows, columns=["policy", "seed", "delay", "right"])


def main(out: Path) -> None:
    table = measure()
    show(table.pivot_table("right", "delay", "policy"))
    with figure(out) as axes:
        draw_lines(axes, table, "delay", "right", "policy", marker="o")
        axes.axhline(0.5, label="a coin toss", **THEORY)
        axes.set(xlabel="steps from the light to the choice", ylabel="share of right choices")
        axes.set(ylim=(0, 1.05), title="Brake if the light was on")
        axes.legend()
