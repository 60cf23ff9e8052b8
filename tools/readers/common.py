"""What the readers share: choosing observations, cutting episodes and reading in blocks."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .. import RunError
from ..demos import block_rows, check_numbers


class Options(NamedTuple):
    """The flags of `convert`."""

    obs_keys: tuple[str, ...]
    time_limit: int | None
    allow_missing: bool

    def choose(self, names: Collection[str], usual: Sequence[str] = ()) -> Sequence[str]:
        """The observations that the user named, or else the usual ones, or else the only one."""
        keys = self.obs_keys or usual or (list(names) if len(names) == 1 else [])
        absent = [key for key in keys if key not in names]
        if absent or not keys:
            problem = f"it has no observations {listed(absent)}; " if absent else ""
            raise RunError(f"{problem}give --obs-key one or more of: {' '.join(names) or '(none)'}")
        return keys

    def ended_early(self, steps: int) -> bool:
        """Whether an episode is known to have stopped before the time limit."""
        return self.time_limit is not None and steps < self.time_limit


def listed(names: Iterable[str]) -> str:
    """A few of the names, for an error."""
    ordered = sorted(names)
    return (", ".join(ordered[:8]) or "nothing") + (" and more" if len(ordered) > 8 else "")


def require(names: Collection[str], *wanted: str) -> None:
    if absent := [name for name in wanted if name not in names]:
        raise RunError(f"it must have {listed(absent)}, and has only {listed(names)}")


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One array as it is, or several side by side in flat rows."""
    if len(parts) == 1:
        return parts[0]
    return np.hstack([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts])


def spans(name: str, cuts: np.ndarray, steps: int) -> list[tuple[int, int]]:
    """Each episode's first row and the row after its last, given where they are cut."""
    check_numbers(name, cuts)
    edges = np.concatenate([[0], cuts.ravel(), [steps]])
    if not ((np.diff(edges) >= 0).all() and (edges % 1 == 0).all()):
        raise RunError(f"{name} must be whole numbers that rise from 0 to at most {steps:,}")
    return list(pairwise(edges.astype(int).tolist()))


def one_each(name: str, array: Any, rows: int) -> np.ndarray:
    """Rewards or flags, which some sources store as a column."""
    check_numbers(name, array, rows)
    if math.prod(array.shape) != rows:
        raise RunError(f"{name} must have one number in each row, not shape {array.shape}")
    return np.asarray(array).ravel()


class Rows:
    """A stored array that is read ahead in whole chunks, as each episode alone would be slow."""

    def __init__(self, name: str, array: Any, rows: int | None = None) -> None:
        check_numbers(name, array, rows)
        self.array, self.start, self.block = array, 0, array[:0]
        self.ahead, self.chunk = block_rows(array), (getattr(array, "chunks", None) or [1])[0]

    def __len__(self) -> int:
        return self.array.shape[0]

    def read(self, start: int, end: int) -> np.ndarray:
        if start < self.start or end > self.start + len(self.block):
            stop = math.ceil(max(end, start + self.ahead) / self.chunk) * self.chunk
            self.start, self.block = start, self.array[start:stop]
        return self.block[start - self.start : end - self.start]


def from_arrow(name: str, column: Any) -> np.ndarray:
    """An Arrow array of numbers, or of nested lists of them, as a numpy array."""
    import pyarrow as pa
    import pyarrow.compute as pc

    shape = [len(column)]
    lists = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
    while True:
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        if column.null_count:
            raise RunError(f"{name} has empty entries; mend or remove their episode")
        if not isinstance(column, lists):
            break
        lengths = pc.unique(pc.list_value_length(column)).to_pylist() or [0]
        if len(lengths) > 1:
            raise RunError(f"{name} has rows of different lengths; mend or remove their episode")
        shape += lengths
        column = column.flatten()
    array = column.to_numpy(zero_copy_only=False).reshape(shape)
    check_numbers(name, array)
    return array
