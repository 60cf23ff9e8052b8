"""Train a sweep's runs on a Dask cluster that shares no disk with this machine."""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Generator
from pathlib import Path
from typing import Any

import cloudpickle
import distributed

from . import RunError, worker
from .jobs import Job, inputs


def train_remotely(
    script: str, args: dict[str, Any], files: dict[str, bytes], stop: distributed.Event
) -> tuple[str, dict[str, bytes]]:
    """On a worker: train in a scratch folder, and return any failure and the run's files.

    The run gets a process of its own, since a worker's threads would share torch's random numbers.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        command = [sys.executable, "_worker.py", script, json.dumps({**args, "run_dir": "_run"})]
        with subprocess.Popen(command, cwd=scratch, stdin=subprocess.PIPE, stderr=log) as process:
            while process.poll() is None:
                if stop.wait(0.2):
                    process.kill()
        log.seek(0)
        failure = log.read().decode(errors="replace").strip() or "its process died"
        results = {path.name: path.read_bytes() for path in Path(scratch).glob("_run/*")}
    return failure if process.returncode else "", results


def bring_back(job: Job, results: dict[str, bytes]) -> None:
    """Write the run folder, with this machine's paths, and last the file that marks it finished."""
    if "config.json" in results:
        config = {**json.loads(results["config.json"]), "args": job.args}
        results["config.json"] = json.dumps(config, indent=2).encode()
    for name in ("metrics.csv", "config.json", "policy.pt", "table.npy", "summary.json"):
        if name in results:
            job.folder.mkdir(parents=True, exist_ok=True)
            (job.folder / "partial").write_bytes(results[name])
            (job.folder / "partial").replace(job.folder / name)


def run_on_cluster(jobs: list[Job], address: str) -> Generator[tuple[Job, str], None, None]:
    """Like `run_locally`. Dask trains a run again if its worker is lost."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers need not have chalkrl
    try:
        client = distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise RunError(f"cannot reach the scheduler at {address}: {error}") from None
    with client:
        stop, futures = distributed.Event(uuid.uuid4().hex), {}
        sent: dict[Path, distributed.Future] = {}
        try:
            for job in jobs:
                paths, args = inputs(job.script, job.args)
                paths["_worker.py"] = Path(worker.__file__)
                for path in {*paths.values()} - {*sent}:  # each file travels once
                    sent[path] = client.submit(bytes, path.read_bytes())
                files = {name: sent[path] for name, path in paths.items()}
                future = client.submit(train_remotely, job.script, args, files, stop, pure=False)
                futures[future] = job
            for future in distributed.as_completed(futures):
                job = futures.pop(future)
                try:
                    failure, results = future.result()
                except Exception as error:  # such as a run that killed one worker after another
                    failure, results = repr(error), {}
                bring_back(job, results)
                yield job, failure
        finally:
            if futures:
                stop.set()
