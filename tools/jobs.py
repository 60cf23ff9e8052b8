"""What a sweep's run is, and how many are trained at once on this machine."""

import hashlib
import json
import multiprocessing
import signal
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import worker
from .scripts import module_name, script_path


@dataclass
class Job:
    script: str
    args: dict[str, Any]  # every field of the script's Args, run_dir included

    @property
    def folder(self) -> Path:
        return Path(self.args["run_dir"])


def inputs(script: str, args: dict[str, Any]) -> tuple[dict[str, Path], dict[str, Any]]:
    """The local files that a run reads, by their names in a scratch folder; and its args there."""
    files, moved = {f"{script}.py": script_path(script)}, dict(args)
    if args.get("demos"):
        files["demos.npz"], moved["demos"] = Path(args["demos"]), "demos.npz"
    if args.get("expert") and Path(args["expert"]).is_dir():
        files["expert/policy.pt"], moved["expert"] = Path(args["expert"], "policy.pt"), "expert"
    for key in ("env_id", "expert", "potential", "bonus"):
        module, colon, _ = (moved.get(key) or "").partition(":")
        if colon and (top := module.partition(".")[0]).isidentifier():
            files |= {p.as_posix(): p for p in [Path(f"{top}.py"), *Path(top).rglob("*.py")]}
    return {name: path for name, path in files.items() if path.is_file()}, moved


def fingerprint(script: str, args: dict[str, Any]) -> str:
    """Changes with the settings, the script and its input files, so no stale run is reused."""
    digest = hashlib.sha256(json.dumps(args, sort_keys=True).encode())
    for _, path in sorted(inputs(script, args)[0].items()):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:8]


def run_locally(jobs: list[Job], workers: int) -> Generator[tuple[Job, str], None, None]:
    """Yield each job as it ends, with what went wrong, if anything did.

    A process serves many runs, so it imports torch once. Each has a pool to itself,
    because a crash breaks the whole pool that it happens in.
    """
    context, others = multiprocessing.get_context("spawn"), multiprocessing.active_children()
    waiting, idle = jobs[::-1], list[ProcessPoolExecutor]()
    running: dict[Future[str], tuple[Job, ProcessPoolExecutor]] = {}
    deaf = (signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for this process, which then ends the rest
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                pool = idle.pop() if idle else ProcessPoolExecutor(1, context, signal.signal, deaf)
                job = waiting.pop()
                running[pool.submit(worker.train, module_name(job.script), job.args)] = job, pool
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
