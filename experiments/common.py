"""What the experiments share."""

import json
import math
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import reinforce
from tools import RunError
from tools.demos import Episode
from tools.figures import draw_band
from tools.jobs import plan, run_jobs
from tools.runs import Run
from tools.scripts import load_script

THEORY: dict[str, Any] = dict(color="black", linestyle=":", linewidth=1.2, zorder=3)


def task(name: str, **options: Any) -> dict[str, Any]:
    """The settings that put a script on one of the toy tasks."""
    return dict(env_id=f"experiments.tasks:{name}-v0", env_kwargs=json.dumps(options))


def final(reports: Iterator[Any]) -> Any:
    """The policy at the end of a script's `train`."""
    return deque(reports, maxlen=1)[0][0]


@contextmanager
def swept(
    script: str, variants: dict[str, dict[str, Any]], seeds: Iterable[int]
) -> Iterator[dict[str, list[Run]]]:
    """Train each variant on each seed, on all cores. The runs last as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        module = load_script(script)
        jobs = {name: plan(module, each, seeds, Path(folder)) for name, each in variants.items()}
        if run_jobs([job for group in jobs.values() for job in group]):
            raise RunError("a run of the experiment failed")
        yield {name: [Run.open(job.folder) for job in group] for name, group in jobs.items()}


def coin_policy(args: Any, heads: float) -> reinforce.Policy:
    """A linear policy for Coins that calls heads with this probability, whatever it sees."""
    policy = reinforce.Policy(reinforce.spaces(args), reinforce.Args(hidden=()))
    policy.net.load_state_dict(
        {"0.weight": torch.zeros(2, 2), "0.bias": torch.tensor([0, math.log(heads / (1 - heads))])}
    )
    return policy


def coin_gradient(horizon: int, heads: float) -> float:
    """The exact slope of J = H + (H−1)p² in the logit of heads."""
    return 2 * (horizon - 1) * heads**2 * (1 - heads)


def show(table: pd.DataFrame | pd.Series) -> None:
    print(table.to_string(float_format="{:.4g}".format))


def draw_lines(axes: Any, table: pd.DataFrame, x: str, y: str, by: str, **style: Any) -> None:
    """For each value of `by`, the median of y against x, in a band over the column `seed`."""
    for label, rows in table.groupby(by, sort=False):
        grid = rows.pivot(index="seed", columns=x, values=y)
        draw_band(axes, grid.columns, grid, str(label), **style)
    axes.set(xlabel=x, ylabel=y)


def draw_paths(axes: Any, episodes: Iterable[Episode], **style: Any) -> None:
    for episode in episodes:
        path = np.vstack([episode.observations, np.asarray(episode.final_observation)])
        axes.plot(*path.T, linestyle="-", linewidth=0.8, alpha=0.5, **style)
