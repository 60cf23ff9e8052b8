"""Write episodes in the demonstration format that the cloning scripts read."""

import math
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from . import RunError

BLOCK_BYTES = 2**23


class Episode(NamedTuple):
    observations: np.ndarray  # [T, ...], each before its action
    actions: np.ndarray  # [T, ...]
    rewards: np.ndarray | None  # [T]
    terminated: bool  # a true ending, not a time limit or a recording cut short
    final_observation: np.ndarray | None  # after the last action

    @property
    def total(self) -> float:
        return math.nan if self.rewards is None else float(self.rewards.sum(dtype=float))


def block_rows(array: Any) -> int:
    """How many of an array's rows to handle at a time."""
    return max(1, BLOCK_BYTES // max(1, math.prod(array.shape[1:]) * array.dtype.itemsize))


def check_numbers(name: str, array: Any, rows: int | None = None) -> None:
    """Refuse anything but an array of numbers, with `rows` rows if that is given."""
    if not getattr(array, "shape", None) or array.dtype.kind not in "biuf":
        raise RunError(f"{name} must be an array of numbers")
    if rows is not None and array.shape[0] != rows:
        raise RunError(f"{name} must have {rows:,} rows, not {array.shape[0]:,}")


class Spool:
    """An array that grows in a scratch file, since an .npy header must know the final length."""

    def __init__(self, name: str, file: IO[bytes], row_shape: tuple[int, ...]) -> None:
        self.name, self.file, self.row_shape = name, file, row_shape
        self.rows = 0
        self.blocks: list[tuple[np.dtype, int]] = []  # each block's type and bytes

    def append(self, array: np.ndarray) -> None:
        if array.shape[1:] != self.row_shape:
            raise RunError(f"{self.name} change shape from {self.row_shape} to {array.shape[1:]}")
        step = block_rows(array)
        for start in range(0, len(array), step):
            block = array[start : start + step]
            if block.dtype.kind == "f" and not np.isfinite(block).all():
                raise RunError(f"{self.name} hold NaN or infinite values")
            self.blocks.append((block.dtype, self.file.write(block.tobytes())))
        self.rows += len(array)

    def save(self, archive: zipfile.ZipFile) -> None:
        dtype = np.result_type(*{dtype for dtype, _ in self.blocks})
        shape = (self.rows, *self.row_shape)
        self.file.seek(0)
        with archive.open(f"{self.name}.npy", "w", force_zip64=True) as member:
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            for stored, size in self.blocks:
                block = np.frombuffer(self.file.read(size), stored)
                member.write(block.astype(dtype, copy=False).data)


def arrays_of(episode: Episode) -> dict[str, np.ndarray]:
    """The rows that one episode adds to each of the file's arrays."""
    steps = len(episode.actions)
    arrays = {"observations": episode.observations, "actions": episode.actions}
    if episode.rewards is not None:
        arrays["rewards"] = episode.rewards
    for name, array in arrays.items():
        check_numbers(name, array, steps)
    if episode.final_observation is not None:
        arrays["final_observations"] = np.asarray(episode.final_observation)[None]
    arrays["terminals"], arrays["timeouts"] = np.zeros((2, steps), bool)
    arrays["terminals" if episode.terminated else "timeouts"][-1] = True
    return arrays


def write_demos(path: Path, episodes: Iterable[Episode]) -> str:
    """Write the episodes end to end, holding one at a time, and describe them in a line."""
    spools: dict[str, Spool] = {}
    totals = []
    with ExitStack() as stack:
        for index, episode in enumerate(episodes):
            if not len(episode.actions):
                continue
            try:
                arrays = arrays_of(episode)
                if not spools:
                    for name, array in arrays.items():
                        file = stack.enter_context(tempfile.TemporaryFile(dir=Path(path).parent))
                        spools[name] = Spool(name, file, array.shape[1:])
                if odd := arrays.keys() ^ spools.keys():
                    raise RunError(f"{' and '.join(sorted(odd))} must be in all episodes or none")
                for name, array in arrays.items():
                    spools[name].append(array)
            except RunError as error:
                raise RunError(f"in episode {index}, {error}; mend or remove it") from None
            totals.append(episode.total)
        if not spools:
            raise RunError("there are no steps to write")
        with zipfile.ZipFile(path, "w") as archive:
            for spool in spools.values():
                spool.save(archive)
    mean = np.mean(totals)
    score = "no rewards" if math.isnan(mean) else f"mean return {mean:.5g}"
    return f"{len(totals):,} episodes, {spools['actions'].rows:,} steps, {score}"
