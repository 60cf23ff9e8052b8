"""Learning curves, with a band over seeds."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from . import RunError
from .events import write_events
from .files import whole_file
from .runs import Run, find_runs, group_runs

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
PICTURES = ".png .svg .pdf"


@contextmanager
def figure(out: Path, panels: int = 1, size: tuple[float, float] = (7, 4.4)) -> Iterator[Any]:
    """Yield the axes, or a row of them, and then save the picture. `size` is one panel's."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "axes.prop_cycle": cycler(linestyle=["-", "--", ":", "-."]) * cycler(color=COLORS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.parse_math": False,  # a $ in a label is a $
    }
    with whole_file(out, PICTURES) as path, matplotlib.rc_context(style):
        canvas = Figure((size[0] * panels, size[1]), layout="constrained")
        yield canvas.subplots(1, panels)
        for axis in (axis for axes in canvas.axes for axis in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() == "log":  # its own labels would need the mathematics parser
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        canvas.savefig(path, dpi=100, bbox_inches="tight")


def draw_band(axes: Any, x: Any, rows: Any, label: str, **style: Any) -> None:
    """The median of `rows` [seeds, points], in a band between the quartiles. NaN means no data."""
    rows = np.asarray(rows, float)
    known = ~np.isnan(rows).all(0)
    low, middle, high = np.nanpercentile(rows[:, known], [25, 50, 75], axis=0)
    style.setdefault("marker", "o" if known.sum() == 1 else None)
    (line,) = axes.plot(np.asarray(x)[known], middle, label=label, **style)
    axes.fill_between(np.asarray(x)[known], low, high, color=line.get_color(), alpha=0.2, lw=0)


def curves(
    runs: list[Run], metric: str, x: str, points: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """A shared grid, and each run's metric on it [runs, points]: NaN beyond the run's own ends."""
    tables = [t[np.isfinite(t[metric])] for run in runs if metric in (t := run.metrics())]
    series = [(t[x].to_numpy(), t[metric].to_numpy()) for t in tables if len(t)]
    if not series:
        return np.empty(0), np.empty((0, 0))
    first, last = min(xs[0] for xs, _ in series), max(xs[-1] for xs, _ in series)
    grid = np.unique(np.linspace(first, last, points))
    rows = []
    for xs, ys in series:
        # Average the reports nearest to each grid point, and join those averages.
        nearest = np.searchsorted((grid[:-1] + grid[1:]) / 2, xs)
        count = np.bincount(nearest)
        means = [np.bincount(nearest, v)[count > 0] / count[count > 0] for v in (xs, ys)]
        row = np.interp(grid, means[0], means[1])
        row[: nearest.min()] = row[nearest.max() + 1 :] = np.nan
        rows.append(row)
    return grid, np.array(rows)


def draw_runs(axes: Any, groups: dict[str, list[Run]], metric: str, x: str = "step") -> None:
    for label, runs in groups.items():
        grid, rows = curves(runs, metric, x)
        if len(rows):
            draw_band(axes, grid, rows, label)
    if not axes.lines:
        names = {name for runs in groups.values() for run in runs for name in run.metrics()}
        raise RunError(
            f"no run has a value of {metric}; the columns are {', '.join(sorted(names))}"
        )
    axes.set(xlabel="steps" if x == "step" else x, ylabel=metric.replace("_", " "))
    axes.locator_params(axis="x", nbins=5)


def save_curves(runs: list[Run], out: Path, metric: str | None = None, x: str = "step") -> None:
    if not runs:
        raise RunError("found no run folder to plot")
    if metric is None:
        names = {name for run in runs for name in run.metrics().dropna(axis=1, how="all")}
        choices = "return", "rms_error", "loss", "episodes"
        metric = next((name for name in choices if name in names), "return")
    groups = {
        textwrap.fill(f"{label} (n={len(members)})", 90): members
        for label, members in group_runs(runs).items()
    }
    with figure(out) as axes:
        draw_runs(axes, groups, metric, x)
        tasks = ", ".join(dict.fromkeys(str(run.args.get("env_id")) for run in runs))
        axes.set_title(textwrap.fill(f"{tasks}: median and quartiles over seeds", 70))
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.15)).set_in_layout(True)
        axes.figure.set_figheight(4.4 + 0.25 * sum(1 + label.count("\n") for label in groups))
    print(f"saved to {out}")


def plot(
    runs: tyro.conf.Positional[list[Path]],
    out: Path | None = None,
    metric: str | None = None,
    x: Literal["step", "seconds"] = "step",
    tensorboard: Path | None = None,
    follow: bool = False,
) -> None:
    """Draw learning curves, grouping the runs that differ only in their seed.

    Args:
        runs: Run folders, or folders that hold them.
        out: A .png, .svg or .pdf file; curves.png unless --tensorboard is given.
        metric: A column of metrics.csv; by default the return or, without one, the error or loss.
        x: The horizontal axis.
        tensorboard: A folder to write every metric to, as TensorBoard events.
        follow: Keep writing events until every run has finished.
    """
    if follow and not tensorboard:
        raise RunError("--follow needs --tensorboard")
    if tensorboard:
        write_events(runs, tensorboard, follow)
    if out or not tensorboard:
        save_curves(find_runs(runs), out or Path("curves.png"), metric, x)
