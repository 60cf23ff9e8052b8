"""Train a sweep's runs on a Dask cluster that has neither this package nor this machine's disk."""

import json
import shutil
import tempfile
import uuid
from collections.abc import Generator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import distributed

from . import RunError, remote
from .inputs import RUN_FILES, fingerprint, inputs
from .jobs import Job
from .resuming import holding
from .scripts import PACKAGE, SCRIPTS, load_file, script_path

# A task is Python's own `eval` and some text, because the scheduler must unpickle every task.
CALL = "exec(source, scope := {}) or scope[function](*arguments)"


def call(function: str, *arguments: Any) -> tuple[Any, ...]:
    """A task that calls a function of the module `remote`."""
    source = Path(remote.__file__).read_text(encoding="utf-8")
    return eval, CALL, {"source": source, "function": function, "arguments": list(arguments)}


def own_files() -> dict[str, Path]:
    paths = [*map(script_path, SCRIPTS), *PACKAGE.joinpath("tools").rglob("*.py")]
    files = {f"chalkrl/{path.relative_to(PACKAGE).as_posix()}": path for path in paths}
    return files | {"chalkrl/__init__.py": PACKAGE / "extras/__init__.py"}


def bring_back(job: Job, results: dict[str, bytes]) -> None:
    """Put the finished run in place at one stroke, with this machine's paths in its config."""
    stamp = load_file(job.script).stamp
    with (
        holding(job.folder, wait=True),
        tempfile.TemporaryDirectory(dir=job.folder.parent) as scratch,
    ):
        run = Path(scratch, "run")
        for name in (*RUN_FILES, "metrics.csv", *(f"best/{name}" for name in RUN_FILES)):
            if name in results:
                (run / name).parent.mkdir(parents=True, exist_ok=True)
                (run / name).write_bytes(results[name])
        for path in run.rglob("config.json"):
            config = json.loads(path.read_bytes())
            for part in (config["args"], config["tools"]):
                part.update({key: job.settings[key] for key in part})
            config["stamp"] = stamp(path.parent, SimpleNamespace(**job.settings))
            path.write_text(json.dumps(config, indent=2))
        if not (job.folder / "summary.json").exists():
            shutil.rmtree(job.folder, ignore_errors=True)
            run.rename(job.folder)


def run_on_cluster(jobs: list[Job], address: str) -> Generator[tuple[Job, str]]:
    """Like `run_locally`. Dask trains a run again if its worker is lost."""
    try:
        client = distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise RunError(f"cannot reach the scheduler at {address}: {error}") from None
    with client:
        for reason in filter(None, client.run(*call("unfit")).values()):
            raise RunError(reason)
        stop, futures = distributed.Event(uuid.uuid4().hex), {}
        sent: dict[Path, distributed.Future] = {}
        try:
            for job in jobs:
                paths, settings = own_files() | job.files, inputs(job.script, job.settings)[1]
                for path in {*paths.values()} - {*sent}:  # Each file travels once.
                    sent[path] = client.submit(bytes, path.read_bytes())
                if fingerprint(job.files) != job.digest:
                    raise RunError("a script, module or data file changed as the sweep began")
                files = {name: sent[path] for name, path in paths.items()}
                text = json.dumps({**settings, "run_dir": "_run", "tensorboard": False})
                task = call("train", f"_script/{job.script.name}", text, files, stop.name)
                futures[client.submit(*task, pure=False)] = job
            for future in distributed.as_completed(futures):
                job = futures.pop(future)
                try:
                    failure, results = future.result()
                except Exception as error:  # A run may have killed one worker after another.
                    failure, results = repr(error), {}
                if not failure:
                    bring_back(job, results)
                yield job, failure
        finally:
            if futures:
                stop.set()
