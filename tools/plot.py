"""Learning curves, with a band over seeds."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from . import RunError
from .events import write_events
from .figures import COLORS, DASHES, draw_band, panels, save_figure
from .runs import Run, find_runs, group_runs

type Groups = dict[str, list[Run]]


def curves(
    runs: list[Run], metric: str, x: str, points: int = 100, smooth: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """A shared grid, and the metric on it [runs, points] for each run that has it.

    A finished run keeps its last value to the end. An unfinished one is NaN beyond its last row.
    `smooth` is the width of a moving average, as a share of the grid.
    """
    from scipy.ndimage import uniform_filter1d

    series, last = [], -np.inf
    for run in runs:
        table = run.metrics()
        if metric in table and len(known := table[np.isfinite(table[metric])]):
            series.append((known[x].to_numpy(), known[metric].to_numpy(), run.finished))
            last = max(last, (table if run.finished else known)[x].max())
    if not series:
        return np.empty(0), np.empty((0, 0))
    grid = np.unique(np.linspace(min(xs[0] for xs, _, _ in series), last, points))
    rows = np.full((len(series), len(grid)), np.nan)
    for row, (xs, ys, finished) in zip(rows, series):
        # Average the reports nearest to each grid point, and join those averages.
        nearest = np.searchsorted((grid[:-1] + grid[1:]) / 2, xs)
        count = np.bincount(nearest)
        means = [np.bincount(nearest, v)[count > 0] / count[count > 0] for v in (xs, ys)]
        span = slice(nearest.min(), None if finished else nearest.max() + 1)
        line = np.interp(grid[span], means[0], means[1])
        row[span] = uniform_filter1d(line, int(smooth * len(grid)) | 1, mode="nearest")
    return grid, rows


def draw_runs(axes: Any, groups: Groups, metric: str, x: str = "step", smooth: float = 0) -> None:
    """A curve for each group, or a level line if it has only a final score of the kind."""
    notes = []
    for i, (label, runs) in enumerate(groups.items()):
        style = dict(
            color=COLORS[i % len(COLORS)], linestyle=DASHES[i // len(COLORS) % len(DASHES)]
        )
        grid, rows = curves(runs, metric, x, smooth=smooth)
        count = len(rows)
        if count:
            draw_band(axes, grid, rows, label, **style)
        elif metric in ("return", "eval_return"):
            scores = [s["eval_return"] for run in runs if "eval_return" in (s := run.summary())]
            if count := len(scores):
                low, middle, high = np.percentile(scores, [25, 50, 75])
                axes.axhline(middle, label=label, **style | {"linestyle": "--"})
                axes.axhspan(low, high, color=style["color"], alpha=0.2, lw=0)
        if count < len(runs):
            notes.append(f"left out {len(runs) - count} of {label}, which have no {metric}")
    if not axes.lines:
        names = ", ".join(sorted(columns_of(groups)))
        raise RunError(f"no run has a value of {metric}; the columns are {names}")
    for note in notes:
        print(note, file=sys.stderr)
    axes.set(xlabel="steps" if x == "step" else x, ylabel=metric.replace("_", " "))
    axes.locator_params(axis="x", nbins=5)


def columns_of(groups: Groups) -> set[str]:
    tables = (run.metrics() for runs in groups.values() for run in runs)
    return {name for table in tables for name in table.dropna(axis=1, how="all")}


def draw_curves(
    groups: Groups, metrics: Sequence[str] = (), x: str = "step", smooth: float = 0
) -> Any:
    """A Matplotlib figure with a panel for each metric."""
    if not groups:
        raise RunError("found no run folder to plot")
    if not 0 <= smooth <= 1:
        raise RunError(f"--smooth must be from 0 to 1, not {smooth}")
    if not metrics:
        names, choices = columns_of(groups), ("return", "rms_error", "loss", "episodes")
        metrics = [next((name for name in choices if name in names), "return")]
    groups = {f"{label} (n={len(runs)})": runs for label, runs in groups.items()}
    with panels(len(metrics), (7, 4.4) if len(metrics) == 1 else (4.8, 4.4)) as row:
        lines: dict[str, Any] = {}
        for axes, metric in zip(np.ravel(row), metrics):
            draw_runs(axes, groups, metric, x, smooth)
            for line in axes.lines:
                lines.setdefault(textwrap.fill(line.get_label(), 90), line)
        canvas = axes.figure
        tasks = dict.fromkeys(
            str(run.args.get("env_id")) for runs in groups.values() for run in runs
        )
        canvas.suptitle(textwrap.fill(f"{', '.join(tasks)}: median and quartiles over seeds", 70))
        canvas.legend(lines.values(), lines, loc="outside lower left")
        canvas.set_figheight(4.4 + 0.25 * sum(1 + label.count("\n") for label in lines))
    return canvas


def labelled(paths: list[Path], labels: Sequence[str]) -> Groups:
    """The groups of runs, under the user's own labels if there are any."""
    groups = group_runs(find_runs(paths))
    if len({*labels}) < len(labels):
        raise RunError("--labels must all differ")
    if len(labels) == len(paths):
        each = (group_runs(find_runs([path])) for path in paths)
        return {
            label if len(inside) == 1 else f"{label}, {name}": runs
            for label, inside in zip(labels, each)
            for name, runs in inside.items()
        }
    if labels and len(labels) != len(groups):
        raise RunError(f"give --labels one per folder, or one per group: {'; '.join(groups)}")
    return dict(zip(labels or groups, groups.values()))


def plot_runs(
    *runs: str | Path,
    metrics: Sequence[str] = (),
    labels: Sequence[str] = (),
    x: str = "step",
    smooth: float = 0,
) -> Any:
    """The figure of `chalkrl plot`, for a notebook to show or change."""
    return draw_curves(labelled([Path(run) for run in runs], labels), metrics, x, smooth)


def plot(
    runs: tyro.conf.Positional[list[Path]],
    out: Path | None = None,
    metric: tuple[str, ...] = (),
    labels: tuple[str, ...] = (),
    smooth: float = 0,
    x: Literal["step", "seconds"] = "step",
    tensorboard: Path | None = None,
    follow: bool = False,
) -> None:
    """Draw learning curves, grouping the runs that differ only in their seed.

    Args:
        runs: Run folders, or folders that hold them.
        out: A .png, .svg or .pdf file; curves.png unless --tensorboard is given.
        metric: Columns of metrics.csv, a panel each; by default the return, error or loss.
        labels: Your own names, one for each folder given or one for each group.
        smooth: The width of a moving average, as a share of the run, such as 0.1.
        x: The horizontal axis.
        tensorboard: A folder to write every metric to, as TensorBoard events.
        follow: Keep writing events until every run has finished.
    """
    if follow and not tensorboard:
        raise RunError("--follow needs --tensorboard")
    if tensorboard:
        write_events(runs, tensorboard, follow)
    if out or not tensorboard:
        out = out or Path("curves.png")
        save_figure(plot_runs(*runs, metrics=metric, labels=labels, x=x, smooth=smooth), out)
        print(f"saved to {out}")
