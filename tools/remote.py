"""What a cluster's worker does for one run. It travels as text, so nothing there imports it."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def unfit() -> str:
    """Why this Python cannot train, if it cannot."""
    python = f"a worker's Python, {sys.executable},"
    if sys.version_info < (3, 14):  # noqa: UP036
        return f"{python} is {sys.version_info[0]}.{sys.version_info[1]}, and 3.14 is needed"
    needed = ("torch", "numpy", "gymnasium", "tyro")
    missing = [name for name in needed if importlib.util.find_spec(name) is None]
    return f"{python} lacks {', '.join(missing)}" if missing else ""


def train(script: str, settings: str, files: dict[str, bytes], event: str) -> tuple[str, dict]:
    """Train in a scratch folder, and return any failure and the run's files.

    The run gets a process of its own, since a worker's threads would share torch's random numbers.
    """
    import distributed

    if unfit():
        return unfit(), {}
    stop = distributed.Event(event)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        command = [sys.executable, "-m", "chalkrl.tools.worker", str(os.getpid()), script, settings]
        with subprocess.Popen(
            command, cwd=scratch, stdin=subprocess.DEVNULL, stderr=log
        ) as process:
            while process.poll() is None:
                if stop.wait(0.2):
                    process.kill()
        log.seek(0)
        failure = log.read().decode(errors="replace").strip() or "its process died"
        run = Path(scratch, "_run")
        paths = (path for path in run.rglob("*") if path.is_file())
        results = {path.relative_to(run).as_posix(): path.read_bytes() for path in paths}
    return (failure, {}) if process.returncode else ("", results)
