"""Train seeds × settings in parallel, and compare the settings."""

import dataclasses
import itertools
import math
import os
import re
import shutil
import sys
import typing
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import tyro

from . import RunError
from .jobs import Job, fingerprint, run_locally
from .plot import save_curves
from .runs import Run, group_runs
from .scripts import load_script
from .stats import iqm_interval

MOST_RUNS = 10_000


def parse_grid(script: str, options: list[list[str]]) -> dict[str, list[Any]]:
    """Each `--set NAME VALUE…` as a field of the script's Args and its typed values."""
    module = load_script(script)
    fields = {field.name: field for field in dataclasses.fields(module.Args)}
    types = typing.get_type_hints(module.Args)
    grid: dict[str, list[Any]] = {}
    for option in options:
        name, texts = "".join(option[:1]).replace("-", "_"), option[1:]
        if name not in fields or name in ("seed", "run_dir", *grid) or not texts:
            names = ", ".join(key for key in fields if key not in ("seed", "run_dir"))
            raise RunError(f"--set takes a name, once, and its values; {script} has {names}")
        kind = str(fields[name].type)
        grid[name] = []
        for text in texts:
            words = text.split() if kind.startswith(("tuple", "list")) else [text]
            words = [text.capitalize()] if kind == "bool" else words
            try:
                grid[name].append(tyro.cli(types[name], args=["--", *words], console_outputs=False))
            except SystemExit:
                raise RunError(f"--set {name}: {text} is not a {kind}") from None
    return grid


def plan(script: str, settings: dict[str, Any], seeds: Iterable[int], out: Path) -> list[Job]:
    """A job per seed. The script checks the settings now, before anything trains."""
    make_args = load_script(script).Args
    args = dataclasses.asdict(make_args(**settings))
    defaults = dataclasses.asdict(make_args())
    words = [f"{key}={value}" for key, value in args.items() if value != defaults[key]]
    name = re.sub(r"[^\w=.+-]+", "-", "_".join([script, *words]))[:60]
    folder = out / f"{name}_{fingerprint(script, args)}"
    runs = (make_args(**settings, seed=s, run_dir=str(folder / f"seed{s}")) for s in seeds)
    return [Job(script, dataclasses.asdict(run)) for run in runs]


def run_jobs(
    jobs: list[Job], workers: int | None = None, scheduler: str | None = None
) -> list[Job]:
    """Train the jobs that have not finished before, and return those that failed."""
    from rich.console import Console
    from rich.progress import track

    todo = [job for job in jobs if not (job.folder / "summary.json").exists()]
    for job in todo:
        if job.folder.exists():
            shutil.rmtree(job.folder)  # an unfinished run starts again
    if scheduler:
        from .cluster import run_on_cluster

        outcomes = run_on_cluster(todo, scheduler)
    else:
        outcomes = run_locally(todo, workers or os.cpu_count() or 1)
    failed, title = [], f"to train: {len(todo)}, finished before: {len(jobs) - len(todo)}"
    with closing(outcomes):
        for job, failure in track(outcomes, title, len(todo), console=Console(stderr=True)):
            if failure:
                failed.append(job)
                print(f"{job.folder} failed: {failure}", file=sys.stderr)
    return failed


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
    script: tyro.conf.Positional[str],
    options: Annotated[
        tyro.conf.UseAppendAction[list[list[str]]],
        tyro.conf.arg(name="set", metavar="NAME VALUE [VALUE ...]"),
    ] = [],  # noqa: B006
    seeds: tuple[int, ...] = (1, 2, 3),
    out: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> None:
    """Train every combination of the settings on every seed, and compare them.

    Args:
        script: Its name, such as ppo.
        options: One of the script's flags, without the dashes, and the values to try.
        seeds: The seeds to train each combination on.
        out: The folder for the runs and the plot; by default runs/sweep_SCRIPT.
        workers: Runs to train at once; by default one per core.
        scheduler: The address of a Dask scheduler, to train on its cluster.
    """
    import matplotlib, pandas, rich, scipy  # noqa: E401, F401, I001  (miss them now, not at the end)

    grid, out = parse_grid(script, options), out or Path("runs", f"sweep_{script}")
    if not 0 < math.prod(map(len, grid.values())) * len(seeds) <= MOST_RUNS:
        raise RunError(f"a sweep takes from 1 to {MOST_RUNS:,} runs")
    if workers is not None and workers < 1:
        raise RunError(f"--workers must be 1 or more, not {workers}")
    settings = (dict(zip(grid, values)) for values in itertools.product(*grid.values()))
    jobs = list({job.folder: job for s in settings for job in plan(script, s, seeds, out)}.values())

    failed = run_jobs(jobs, workers, scheduler)
    runs = [Run.open(job.folder) for job in jobs if job not in failed]
    if runs:
        everyone = [Run(job.folder, job.script, job.args) for job in jobs]
        groups = {
            label: [run for run in members if run.finished]
            for label, members in group_runs(everyone).items()
        }
        print_table({label: members for label, members in groups.items() if members})
        save_curves(runs, out / "curves.png")
    if failed:
        raise RunError(
            f"{len(failed)} of {len(jobs)} runs failed; the same command tries them again"
        )
