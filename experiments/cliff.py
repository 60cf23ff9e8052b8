"""Q-learning learns the edge of the cliff, SARSA a safe path (Sutton and Barto, example 6.6)."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle

from tools.figures import COLORS, figure
from tools.plot import draw_runs
from tools.policies import load_policy
from tools.runs import Run
from tools.stages import episodes_of

from .common import show, swept


def variants(steps: int = 100_000) -> dict[str, dict]:
    names = {"Q-learning": "q-learning", "SARSA": "sarsa"}
    return {name: dict(algorithm=flag, total_timesteps=steps) for name, flag in names.items()}


def greedy_path(run: Run) -> np.ndarray:
    """The (row, column) of each cell on the way. The edge is row 2."""
    (episode,) = episodes_of(*load_policy(run.folder, eval_episodes=1), greedy=True)
    cells = np.vstack([episode.observations, np.asarray(episode.final_observation)]).argmax(1)
    return np.transpose(np.divmod(cells, 12))


def measure(groups: dict[str, list[Run]]) -> pd.DataFrame:
    rows = []
    for name, runs in groups.items():
        for run in runs:
            late = run.metrics().tail(40)
            exploring = (late["return"] * late.episodes).sum() / late.episodes.sum()
            rows.append(
                (name, run.summary()["eval_return"], exploring, greedy_path(run)[:, 0].min())
            )
    table = pd.DataFrame(rows, columns=["learner", "greedy", "exploring", "top row"])
    return table.groupby("learner").median()


def main(out: Path) -> None:
    with swept("q_learning", variants(), range(1, 11)) as groups:
        show(measure(groups))
        with figure(out, count=2, size=(4.8, 3.4)) as (world, curve):
            world.add_patch(Rectangle((0.5, 2.5), 10, 1, color="0.8"))
            world.text(5.5, 3, "the cliff", ha="center", va="center")
            for color, runs in zip(COLORS, groups.values()):
                for i, run in enumerate(runs):  # side by side, so that none hides another
                    row, column = (greedy_path(run) + 0.04 * i - 0.18).T
                    world.plot(column, row, color=color, linestyle="-", linewidth=0.8)
            world.set(title="Greedy paths of 10 seeds", xlabel="column", ylabel="row")
            world.set(ylim=(3.5, -0.5), yticks=range(4))
            draw_runs(curve, groups, "return")
            curve.set(ylim=(-100, 0), title="While exploring with ε = 0.1")
            curve.legend(loc="lower right")
