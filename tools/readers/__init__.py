"""Tell layouts apart by their content, and read each as episodes. No file can make code run."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .. import RunError
from ..demos import Episode
from . import d4rl, diffusion_policy, imitation, lerobot, minari, robomimic, zarr_store
from .common import Options, listed

__all__ = ["Options", "read_episodes"]


def unknown(what: str) -> RunError:
    advice = "give a source that `convert --help` lists, or save arrays named observations, actions"
    return RunError(f"{what}; {advice}, terminals and timeouts with numpy.savez for --demos")


def read_npz(path: Path, options: Options) -> Iterator[Episode]:
    with np.load(path, allow_pickle=False) as file:

        def read(name: str) -> np.ndarray:
            try:
                return np.atleast_1d(file[name])
            except ValueError:
                problem = f"{name} is damaged or holds Python objects, which are never loaded"
                raise RunError(f"{problem}; save it again as plain numbers") from None

        if "acts" in file:
            yield from imitation.read_npz(file.files, read, options)
        elif "action" in file:
            yield from diffusion_policy.read(file.files, read, options)
        elif "observations" in file and "actions" in file:
            raise RunError("it has observations and actions already; give it to --demos as it is")
        else:
            raise unknown(f"expected an array acts or action, and found {listed(file)}")


def read_hdf5(path: Path, options: Options) -> Iterator[Episode]:
    import h5py

    with h5py.File(path, "r") as file:
        if isinstance(file.get("data"), h5py.Group):
            yield from robomimic.read(file["data"], options)
        elif "actions" in file:
            yield from d4rl.read(file, options)
        elif "episode_0" in file:
            raise RunError("it looks like a part of a Minari data set; give the data set's folder")
        else:
            raise unknown(f"expected actions or a group data, and found {listed(file)}")


def read_file(path: Path, options: Options) -> Iterator[Episode]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"\x89HDF":
        return read_hdf5(path, options)
    if path.suffix in (".arrow", ".parquet"):
        raise RunError("it is at most a part of a data set; give the data set's whole folder")
    if not magic.startswith(b"PK"):
        raise unknown("it is not an .npz, HDF5 or zip file")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if zarr_store.roots(names):
        return zarr_store.read(path, set(names), options)
    if any(name.endswith(".npy") and "/" not in name for name in names):
        return read_npz(path, options)
    raise RunError(
        "it is a zip without Diffusion Policy's zarr store; unpack it, and give its data"
    )


def read_folder(path: Path, options: Options) -> Iterator[Episode]:
    if (path / ".zgroup").is_file() or (path / "zarr.json").is_file():
        return zarr_store.read(path, zarr_store.files_in(path), options)
    if (path / "state.json").is_file():
        return imitation.read_arrow(path, options)
    if (path / "meta/info.json").is_file():
        return lerobot.read(path, options)
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return minari.read(folder, options)
    raise unknown(
        f"it is not a data set's folder, and holds {listed(p.name for p in path.iterdir())}"
    )


def read_episodes(source: str, options: Options) -> Iterator[Episode]:
    path = Path(source)
    if not path.exists() and re.fullmatch(r"[\w/-]+-v\d+", source):
        path = minari.folder_of(source)
    if not path.exists():
        raise RunError("there is no such file or folder; check the path")
    return read_folder(path, options) if path.is_dir() else read_file(path, options)
