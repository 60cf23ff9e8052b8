"""Keep a run's checkpoint, and take up a run folder where its last one left off."""

import contextlib
import csv
import io
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import RunError
from .files import whole_file
from .runs import Run, source_digest

SHARE = 0.05  # Checkpoints take at most this much of the time.
OWN_FILES = {"metrics.csv", "script.txt", "config.json", "policy.pt", "best", "events"}


@contextlib.contextmanager
def holding(folder: Path, wait: bool) -> Iterator[None]:
    """Be the only process that trains in a folder. The system frees the lock of a killed one."""
    import filelock

    folder = folder.resolve()
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"), timeout=-1 if wait else 0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RunError(f"another process is training in {folder}") from None
    except OSError as error:
        raise RunError(f"cannot use the run folder {folder}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def check_unchanged(run: Run, script: Path, settings: dict[str, Any]) -> None:
    now = json.loads(json.dumps(settings, default=str))
    for key, value in now.items():
        if key != "run_dir" and value != run.settings.get(key):
            was = f"--{key.replace('_', '-')} {run.settings.get(key)}"
            raise RunError(f"{run.folder} was started with {was}, not {value}")
    if run.source != source_digest(script):
        raise RunError(f"{script.name} has changed since {run.folder} began; see its script.txt")


def clear_false_start(folder: Path) -> None:
    """Empty the folder of a run that was killed before its first checkpoint."""
    files = list(folder.iterdir()) if folder.is_dir() else []
    rows = folder / "metrics.csv"  # A run makes this file before any other.
    is_ours = all(file.name in OWN_FILES or ".partial" in file.name for file in files)
    if files and not (is_ours and rows.exists()):
        raise RunError(f"cannot use the run folder {folder}: it is not empty")
    if files and rows.read_bytes().count(b"\n") > 2:
        raise RunError(f"{folder} has no checkpoint: it was not started with --resume")
    for file in sorted(files, key=lambda file: file == rows):
        shutil.rmtree(file) if file.is_dir() else file.unlink()


def remove_scratch(folder: Path) -> None:
    """Remove what a killed process had half written."""
    for path in folder.glob("*.partial*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def cut_rows(path: Path, count: int) -> None:
    """Keep the header and the first `count` rows, since the later ones will be trained again."""
    rows = list(csv.reader(io.StringIO(path.read_text(encoding="utf-8", errors="replace"))))
    with whole_file(path, ".csv") as scratch, open(scratch, "w", newline="", encoding="utf-8") as f:
        csv.writer(f).writerows(rows[: count + 1])


class Checkpoints:
    """The checkpoints of one run. `progress` is that of the last one, and empty at the start."""

    def __init__(self, folder: Path) -> None:
        self.path, self.due = folder / "checkpoint.pt", 0.0
        self.progress: dict[str, Any] = {}
        if self.path.exists():
            from . import checkpoints

            self.progress = checkpoints.load(self.path)["progress"]
            remove_scratch(folder)
            # The checkpoint's own row is written again, as it may be the last of the run.
            cut_rows(folder / "metrics.csv", self.progress["rows"] - 1)
        else:
            clear_false_start(folder)

    def restore(self, state: dict[str, Any]) -> int:
        """Returns the step to go on from."""
        from . import checkpoints

        for name, part in state.items():
            if isinstance(part, checkpoints.PLAIN):
                raise RunError(f"a checkpoint cannot restore the plain value {name}: use a tensor")
        if not self.progress:
            return 0
        saved = checkpoints.load(self.path)
        checkpoints.restore(state, saved["state"])
        checkpoints.set_generators(saved["generators"])
        return self.progress["metrics"]["step"]

    def offer(self, state: dict[str, Any], metrics: dict[str, Any], rows: int) -> None:
        """Save, if the last checkpoint's time has been earned back."""
        from . import checkpoints

        if (start := time.perf_counter()) >= self.due:
            plain = {name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}
            checkpoints.save(self.path, state, {"metrics": plain, "rows": rows})
            self.due = start + (time.perf_counter() - start) / SHARE
