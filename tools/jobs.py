"""What a sweep's run is, and how many are trained at once on this machine."""

import hashlib
import json
import multiprocessing
import os
import re
import sys
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import worker
from .imports import allow
from .inputs import fingerprint, inputs
from .runs import Run, source_digest
from .training import Options, check_options


@dataclass
class Job:
    script: Path
    settings: dict[str, Any]  # Every flag of the script and of chalkrl, run_dir included.
    files: dict[str, Path]  # What the run reads.
    digest: str  # The fingerprint that those files had when the sweep began.

    @property
    def folder(self) -> Path:
        return Path(self.settings["run_dir"])

    def as_run(self) -> Run:
        """Enough of the run to label it, even if it has failed to start."""
        run = Run(self.folder, self.script.stem, json.loads(json.dumps(self.settings)))
        run.source = source_digest(self.script)
        return run


def plan(script: Any, changes: dict[str, Any], seeds: Iterable[int], out: Path) -> list[Job]:
    """A job per seed. The script checks the settings now, before anything trains.

    The folder's name changes with the settings and the files, so no stale run is reused.
    """

    def flags(given: dict[str, Any]) -> dict[str, Any]:
        args, options = Options.split(script, given)
        check_options(script, options)
        return vars(args) | options.recorded() | {"tensorboard": options.tensorboard}

    path, settings, defaults = Path(script.__file__), flags(changes), flags({})
    allow(settings)
    files = inputs(path, settings)[0]
    digest = fingerprint(files)
    words = [f"{key}={value}" for key, value in settings.items() if value != defaults[key]]
    name = re.sub(r"[^\w=.+-]+", "-", "_".join([path.stem, *words]))[:60]
    mark = hashlib.sha256(json.dumps([settings, digest], sort_keys=True).encode()).hexdigest()[:8]
    own = ({"seed": seed, "run_dir": str(out / f"{name}_{mark}" / f"seed{seed}")} for seed in seeds)
    return [Job(path, flags(changes | each), files, digest) for each in own]


def run_jobs(
    jobs: list[Job], workers: int | None = None, scheduler: str | None = None
) -> list[Job]:
    """Train the jobs that have not finished before, and return those that failed."""
    from rich.console import Console
    from rich.progress import track

    todo = [job for job in jobs if not (job.folder / "summary.json").exists()]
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


def run_locally(jobs: list[Job], workers: int) -> Generator[tuple[Job, str]]:
    """Yield each job as it ends, with what went wrong, if anything did.

    A process serves many runs, so it imports torch once. Each has a pool to itself,
    because a crash breaks the whole pool that it happens in.
    """
    context, others = multiprocessing.get_context("spawn"), multiprocessing.active_children()
    waiting, idle = jobs[::-1], list[ProcessPoolExecutor]()
    running: dict[Future[str], tuple[Job, ProcessPoolExecutor]] = {}
    start = worker.serve, (os.getpid(),)
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                pool = idle.pop() if idle else ProcessPoolExecutor(1, context, *start)
                job = waiting.pop()
                task = str(job.script), job.settings, job.files, job.digest
                running[pool.submit(worker.work, *task)] = job, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, pool = running.pop(future)
                if isinstance(future.exception(), BrokenProcessPool):
                    yield job, "its process died"
                else:
                    idle.append(pool)
                    yield job, future.result()
    finally:
        for process in {*multiprocessing.active_children()} - {*others}:
            process.kill()
        for pool in idle + [pool for _, pool in running.values()]:
            pool.shutdown()
