"""Read run folders."""

import functools
import hashlib
import io
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import RunError

if TYPE_CHECKING:
    import pandas as pd

FORMATS = (1, 2)
INCIDENTAL = ("seed", "run_dir", "eval_episodes", "eval_every", "curve_episodes")


@dataclass
class Run:
    folder: Path
    script: str  # The script of ours that it was trained by, or by a copy of.
    args: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: str | Path) -> Run:
        path = Path(folder, "config.json")
        try:
            config = json.loads(path.read_bytes())
            run = cls(Path(folder), str(config["script"]), {**config["args"]}, config)
            version = config["format"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise RunError(f"{folder} is not a run folder: config.json: {error}") from None
        if version not in FORMATS:
            raise RunError(f"{folder} has format {version}, and this version reads {FORMATS}")
        return run

    @property
    def name(self) -> str:
        """The name of the file that trained it."""
        return str(self.config.get("file", self.script)).removesuffix(".py")

    @functools.cached_property
    def source(self) -> str:
        """The digest of that file's text. Format 1 did not keep it."""
        path = self.folder / "script.txt"
        return source_digest(path) if path.is_file() else ""

    @property
    def settings(self) -> dict[str, Any]:
        """The script's flags, and those that `chalkrl` adds."""
        return {**self.args, **self.config.get("tools", {})}

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").exists()

    def summary(self) -> dict[str, Any]:
        """The final score and what goes with it. An unfinished run has none."""
        path = self.folder / "summary.json"
        try:
            return {**json.loads(path.read_bytes())} if self.finished else {}
        except (OSError, ValueError, TypeError) as error:
            raise RunError(f"cannot read {path}: {error}") from None

    def metrics(self) -> pd.DataFrame:
        """The rows so far. Half a row at the end of a live or killed run is left out."""
        import pandas as pd

        path = self.folder / "metrics.csv"
        try:
            data = path.read_bytes()
            data = data if self.finished else data[: data.rfind(b"\n") + 1]
            table = pd.read_csv(io.BytesIO(data.strip() or b"step,seconds"))
            if not all(dtype.kind in "bif" for dtype in table.dtypes):  # A metric may be text.
                table = table.apply(pd.to_numeric, errors="coerce")
            table = table.astype(float)
            return table.dropna(subset=["step", "seconds"])
        except (OSError, ValueError, KeyError) as error:
            raise RunError(f"cannot read {path}: {error}") from None


def source_digest(path: Path) -> str:
    """It is the same for a file with Windows's line endings."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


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
    sources: dict[str, set[str]] = {}
    for run in runs:
        sources.setdefault(run.name, set()).add(run.source)

    @functools.cache
    def varies(key: str, name: str) -> bool:
        shared = key in ("env_id", "env_kwargs", "wrappers")  # These are compared across scripts.
        values = [run.settings.get(key) or None for run in runs if shared or run.name == name]
        return any(value != values[0] for value in values)

    groups: dict[str, list[Run]] = {}
    for run in runs:
        version = f" ({run.source[:6] or 'format 1'})" if len(sources[run.name]) > 1 else ""
        words = [run.name + version] if len(sources) > 1 or version else []
        for key, value in run.settings.items():
            if key not in INCIDENTAL and varies(key, run.name):
                words.append(f"{key}={value}")
        groups.setdefault(", ".join(words) or run.name, []).append(run)
    return groups
