"""Train seeds × settings in parallel, and compare the settings."""

import itertools
import math
import re
import typing
from pathlib import Path
from typing import Annotated, Any

import tyro

from . import RunError
from .figures import save_figure
from .jobs import Job, plan, run_jobs
from .plot import draw_curves
from .runs import Run, group_runs
from .scripts import load_file, typed_script
from .stats import iqm_interval
from .training import Options

MOST_RUNS = 10_000


def parse_grid(script: Any, options: list[list[str]]) -> dict[str, list[Any]]:
    """Each `--set NAME VALUE…` as a flag of the script or of chalkrl, and its typed values."""
    types = typing.get_type_hints(script.Args) | typing.get_type_hints(Options)
    types = {key: kind for key, kind in types.items() if key not in ("seed", "run_dir", "resume")}
    grid: dict[str, list[Any]] = {}
    for option in options:
        name, texts = "".join(option[:1]).replace("-", "_"), option[1:]
        if name not in types or name in grid or not texts:
            known = f"{Path(script.__file__).stem} has {', '.join(types)}"
            raise RunError(f"--set takes a name, once, and its values; {known}")
        kind = str if types[name] is Any else types[name]
        grid[name] = []
        for text in texts:
            words = text.split() if re.match("tuple|list", str(kind)) else [text]
            words = [text.capitalize()] if kind is bool else words
            try:
                grid[name].append(tyro.cli(kind, args=["--", *words], console_outputs=False))
            except SystemExit:
                wanted = kind.__name__ if type(kind) is type else kind
                raise RunError(f"--set {name}: {text} is not a {wanted}") from None
    return grid


def print_table(groups: dict[str, list[Run]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    key = next(iter(next(iter(groups.values()))[0].summary()))  # a summary leads with its score
    table = Table(Column("settings", overflow="fold"), "seeds", f"{key}, IQM", "95% interval")
    for label, runs in groups.items():
        score, low, high = iqm_interval([run.summary()[key] for run in runs])
        interval = f"{low:.5g} to {high:.5g}" if len(runs) > 1 else ""
        table.add_row(label, str(len(runs)), f"{score:.5g}", interval)
    Console(markup=False, emoji=False).print(table)


def sweep(
    scripts: tyro.conf.Positional[list[str]],
    options: Annotated[
        tyro.conf.UseAppendAction[list[list[str]]],
        tyro.conf.arg(name="set", metavar="NAME VALUE [VALUE ...]"),
    ] = [],  # noqa: B006
    seeds: tuple[int, ...] = (1, 2, 3),
    eval_every: int | None = None,
    out: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> None:
    """Train every combination of the scripts and settings on every seed, and compare them.

    Args:
        scripts: One or more, each a name such as ppo or a file of your own.
        options: A flag without its dashes, and the values to try.
        seeds: The seeds to train each combination on.
        eval_every: Steps between the scores of an evaluation curve.
        out: The folder for the runs and the plot; by default runs/sweep_SCRIPT.
        workers: Runs to train at once; by default one per core.
        scheduler: The address of a Dask scheduler, to train on its cluster.
    """
    import matplotlib, pandas, psutil, rich, scipy  # noqa: E401, F401, I001  (Miss them now.)

    modules = [load_file(typed_script(word)) for word in scripts]
    grids = [{"eval_every": [eval_every]} | parse_grid(module, options) for module in modules]
    if not 0 < sum(math.prod(map(len, grid.values())) for grid in grids) * len(seeds) <= MOST_RUNS:
        raise RunError(f"a sweep takes from 1 to {MOST_RUNS:,} runs")
    if workers is not None and workers < 1:
        raise RunError(f"--workers must be 1 or more, not {workers}")
    out, planned = out or Path("runs", f"sweep_{Path(scripts[0]).stem}"), dict[Path, Job]()
    for module, grid in zip(modules, grids):
        for values in itertools.product(*grid.values()):
            planned |= {
                job.folder: job for job in plan(module, dict(zip(grid, values)), seeds, out)
            }
    jobs = list(planned.values())

    failed = run_jobs(jobs, workers, scheduler)
    if runs := [Run.open(job.folder) for job in jobs if job not in failed]:
        groups = group_runs(runs + [job.as_run() for job in failed]).items()
        finished = {label: [run for run in members if run.finished] for label, members in groups}
        print_table({label: members for label, members in finished.items() if members})
        has_curve = any(run.settings.get("eval_every") for run in runs)
        save_figure(draw_curves(group_runs(runs), ["eval_return"] * has_curve), out / "curves.png")
        print(f"saved to {out / 'curves.png'}")
    if failed:
        count = f"{len(failed)} of {len(jobs)} runs failed"
        raise RunError(f"{count}; the same command tries them again")
