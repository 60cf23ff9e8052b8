"""A zarr store in Diffusion Policy's layout, as a folder or at any depth in a zip."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import RunError
from ..demos import Episode
from . import diffusion_policy
from .common import Options, listed

ARRAY = r"/(?:\.zarray|zarr\.json)"  # Zarr's versions 2 and 3 describe an array in these files.


def matches(pattern: str, files: Iterable[str]) -> list[str]:
    return sorted({match[1] for file in files if (match := re.fullmatch(pattern, file))})


def roots(files: Iterable[str]) -> list[str]:
    """The prefix of each store among the files."""
    return matches(rf"(.*/|)meta/episode_ends{ARRAY}", files)


def files_in(folder: Path) -> set[str]:
    walk = os.walk(folder, followlinks=True)
    paths = (Path(parent, name) for parent, _, names in walk for name in names)
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def check_chunks(name: str, array: Any, files: set[str], options: Options) -> None:
    """Zarr would read an absent chunk as the fill value, without a word."""
    grid = [math.ceil(n / size) for n, size in zip(array.shape, array.shards or array.chunks)]
    keys = (f"{array.path}/{array.metadata.encode_chunk_key(at)}" for at in np.ndindex(*grid))
    absent = sum(key not in files for key in keys)
    problem = f"{name} lacks {absent:,} of its {math.prod(grid):,} chunks; download it again"
    if absent and name == "episode_ends":  # Ends rise, so none of their chunks is left out.
        raise RunError(problem)
    if absent and not options.allow_missing:
        reason = f"zarr left them out for being all {array.fill_value or 0}"
        raise RunError(f"{problem}, or pass --allow-missing if {reason}")


def read(path: Path, files: set[str], options: Options) -> Iterator[Episode]:
    import zarr

    found = roots(files)
    if not found:
        raise RunError("a zarr store must have meta/episode_ends, as Diffusion Policy's do")
    if len(found) > 1:
        raise RunError(f"it has several zarr stores, {listed(found)}; unpack it and give one")
    # The names come from the files, since opening an array fails if its codec is not installed.
    names = matches(rf"{re.escape(found[0])}data/([^/]+){ARRAY}", files)
    kind = zarr.storage.LocalStore if path.is_dir() else zarr.storage.ZipStore
    with kind(path, read_only=True) as store:

        def opened(name: str) -> Any:
            inside = f"{found[0]}{'meta' if name == 'episode_ends' else 'data'}/{name}"
            try:
                array = zarr.open_array(store, path=inside, mode="r")
            except ValueError as error:
                advice = "save it as plain numbers, with a codec that zarr has"
                raise RunError(f"zarr cannot open {name} ({error}); {advice}") from None
            if "pickle" in repr([array.filters, array.compressors, array.serializer]).lower():
                raise RunError(f"{name} has a codec that can run code; save it as plain numbers")
            check_chunks(name, array, files, options)
            return array

        yield from diffusion_policy.read([*names, "episode_ends"], opened, options)
