"""Read run folders."""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import RunError

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


@dataclass
class Run:
    folder: Path
    script: str
    args: dict[str, Any]

    @classmethod
    def open(cls, folder: str | Path) -> Run:
        path = Path(folder, "config.json")
        try:
            config = json.loads(path.read_bytes())
            run = cls(Path(folder), str(config["script"]), {**config["args"]})
            version = config["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RunError(f"{folder} is not a run folder: config.json: {error}") from None
        if version != FORMAT:
            raise RunError(f"{folder} has format {version}, and this version reads {FORMAT}")
        return run

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    def summary(self) -> dict[str, float]:
        return json.loads((self.folder / "summary.json").read_bytes())

    def metrics(self) -> pd.DataFrame:
        """The rows so far. Half a row at the end of a live or killed run is left out."""
        import pandas as pd

        path = self.folder / "metrics.csv"
        try:
            data = path.read_bytes()
            data = data if self.finished else data[: data.rfind(b"\n") + 1]
            table = pd.read_csv(io.BytesIO(data.strip() or b"step,seconds"), dtype=float)
            return table.dropna(subset=["step", "seconds"])
        except (OSError, ValueError, KeyError) as error:
            raise RunError(f"cannot read {path}: {error}") from None


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Every run at or below the paths."""
    folders = {}
    for path in paths:
        if not path.is_dir():
            raise RunError(f"{path} is not a folder")
        for metrics in sorted(path.rglob("metrics.csv")):
            if metrics.with_name("config.json").exists():
                folders[metrics.parent.resolve()] = metrics.parent
    return [Run.open(folder) for folder in folders.values()]


def group_runs(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seed, under a label of what sets them apart from the rest."""
    scripts = {run.script for run in runs}

    @functools.cache
    def varies(key: str, script: str) -> bool:
        shared = key in ("env_id", "env_kwargs")  # these are compared across scripts too
        values = [run.args.get(key) for run in runs if shared or run.script == script]
        return any(value != values[0] for value in values)

    groups: dict[str, list[Run]] = {}
    for run in runs:
        words = [run.script] if len(scripts) > 1 else []
        for key, value in run.args.items():
            if key not in ("seed", "run_dir", "eval_episodes") and varies(key, run.script):
                words.append(f"{key}={value}")
        groups.setdefault(", ".join(words) or run.script, []).append(run)
    return groups
