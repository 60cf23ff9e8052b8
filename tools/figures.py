"""The look of every figure, and how one is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .files import whole_file

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", "--", ":", "-."]


@contextmanager
def panels(count: int = 1, size: tuple[float, float] = (7, 4.4)) -> Iterator[Any]:
    """Yield the axes of a new figure, or a row of them, in our style. `size` is one panel's."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "axes.prop_cycle": cycler(linestyle=DASHES) * cycler(color=COLORS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.parse_math": False,  # A $ in a label is a $.
    }
    with matplotlib.rc_context(style):
        yield Figure((size[0] * count, size[1]), layout="constrained").subplots(1, count)


def save_figure(canvas: Any, out: Path) -> None:
    for axis in (axis for axes in canvas.axes for axis in (axes.xaxis, axes.yaxis)):
        if axis.get_scale() == "log":  # Its own labels would need the mathematics parser.
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    with whole_file(out, ".png .svg .pdf") as path:
        canvas.savefig(path, dpi=100, bbox_inches="tight")


@contextmanager
def figure(out: Path, count: int = 1, size: tuple[float, float] = (7, 4.4)) -> Iterator[Any]:
    """As `panels`, and the picture is saved when the block ends."""
    with panels(count, size) as axes:
        canvas = np.ravel(axes)[0].figure
        yield axes
        save_figure(canvas, out)


def draw_band(axes: Any, x: Any, rows: Any, label: str, **style: Any) -> None:
    """The median of `rows` [seeds, points], in a band between the quartiles. NaN means no data."""
    rows = np.asarray(rows, float)
    known = ~np.isnan(rows).all(0)
    low, middle, high = np.nanpercentile(rows[:, known], [25, 50, 75], axis=0)
    style.setdefault("marker", "o" if known.sum() == 1 else None)
    (line,) = axes.plot(np.asarray(x)[known], middle, label=label, **style)
    axes.fill_between(np.asarray(x)[known], low, high, color=line.get_color(), alpha=0.2, lw=0)
