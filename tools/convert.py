"""Read other projects' demonstrations. Nothing here unpickles."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from . import RunError
from .demos import Episode, write_demos
from .files import whole_file

Reader = Callable[[str], np.ndarray]


def numbers(read: Reader, name: str, rows: int | None = None) -> np.ndarray:
    """One numeric array of the source, with `rows` rows if that is given."""
    try:
        array = np.atleast_1d(read(name))
    except KeyError:
        raise RunError(f"there is no array {name}") from None
    except ValueError as error:
        raise RunError(f"cannot read the array {name}: {error}") from None
    if array.dtype.kind not in "biuf":
        raise RunError(f"{name} must hold numbers, not {array.dtype}")
    if rows is not None and len(array) != rows:
        raise RunError(f"{name} must have {rows} rows, not {len(array)}")
    return array


def spans(cuts: np.ndarray, name: str, steps: int) -> list[tuple[int, int]]:
    """Each episode's first row and the row after its last, given where they are cut."""
    edges = np.concatenate([[0], cuts.ravel(), [steps]])
    if not ((np.diff(edges) >= 0).all() and (edges % 1 == 0).all()):
        raise RunError(f"{name} must be whole numbers that rise from 0 to at most {steps}")
    return list(zip(edges[:-1].astype(int), edges[1:].astype(int)))


def from_imitation(file: Any) -> Iterator[Episode]:
    """`obs` has one row more per episode than `acts`, which `indices` splits."""
    read = file.__getitem__
    actions = numbers(read, "acts")
    episodes = spans(numbers(read, "indices"), "indices", len(actions))
    obs = numbers(read, "obs", len(actions) + len(episodes))
    terminal = numbers(read, "terminal", len(episodes)).ravel()
    rewards = numbers(read, "rews", len(actions)).ravel() if "rews" in file else None
    for i, (start, end) in enumerate(episodes):
        reward = None if rewards is None else rewards[start:end]
        yield Episode(
            obs[start + i : end + i], actions[start:end], reward, bool(terminal[i]), obs[end + i]
        )


def from_diffusion_policy(read: Reader, obs_key: str) -> Iterator[Episode]:
    """The layout does not say why an episode ended, so each end counts as a time limit."""
    actions = numbers(read, "action")
    obs = numbers(read, obs_key, len(actions))
    for start, end in spans(numbers(read, "episode_ends"), "episode_ends", len(actions)):
        yield Episode(obs[start:end], actions[start:end], None, False, None)


def zarr_reader(source: Path) -> Reader:
    import zarr

    store = source if source.is_dir() else zarr.storage.ZipStore(source, mode="r")
    group = zarr.open_group(store, mode="r")

    def read(name: str) -> np.ndarray:
        array: Any = group[f"meta/{name}" if name == "episode_ends" else f"data/{name}"]
        if "pickle" in repr([array.filters, array.compressors, array.serializer]).lower():
            raise ValueError("it is pickled")
        return array[:]

    return read


def from_minari(source: str) -> Iterator[Episode]:
    import minari
    from gymnasium.spaces import Box, flatten
    from gymnasium.vector.utils import batch_space, iterate
    from minari.storage.datasets_root_dir import get_dataset_path

    folder = Path(source) if Path(source).is_dir() else get_dataset_path(source)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if not (folder / "metadata.json").is_file():
        raise RunError("it is not an .npz file, a zarr store or a Minari data set on this machine")
    # Without the spaces, Minari would find them by calling whatever the file names.
    metadata = json.loads((folder / "metadata.json").read_bytes())
    if "observation_space" not in metadata or "action_space" not in metadata:
        raise RunError("metadata.json must state observation_space and action_space")
    dataset = minari.MinariDataset(folder)
    space = dataset.observation_space
    for episode in dataset.iterate_episodes():
        obs: Any = episode.observations
        if not isinstance(episode.actions, np.ndarray):
            raise RunError(f"actions must be Discrete or a Box, not {dataset.action_space}")
        if not isinstance(space, Box):
            rows = iterate(batch_space(space, len(episode) + 1), obs)
            obs = np.array([flatten(space, row) for row in rows])
        yield Episode(obs[:-1], episode.actions, episode.rewards, episode.terminations[-1], obs[-1])


def read_episodes(source: str, obs_key: str) -> Iterator[Episode]:
    path = Path(source)
    if path.suffix == ".zip" or any((path / name).exists() for name in (".zgroup", "zarr.json")):
        yield from from_diffusion_policy(zarr_reader(path), obs_key)
    elif path.is_file() or path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as file:
            if "acts" in file:
                yield from from_imitation(file)
            elif "action" in file:
                yield from from_diffusion_policy(file.__getitem__, obs_key)
            elif "observations" in file:
                raise RunError("it has observations already: give it to --demos as it is")
            else:
                raise RunError(f"expected an array acts or action, and found {', '.join(file)}")
    else:
        yield from from_minari(source)


def convert(source: tyro.conf.Positional[str], out: Path, obs_key: str = "state") -> None:
    """Turn demonstrations from Minari, imitation or Diffusion Policy into one .npz file.

    Args:
        source: An .npz file, a zarr store, or a Minari data set's folder or local id.
        out: A new .npz file.
        obs_key: The array of observations in Diffusion Policy's layout.
    """
    with whole_file(out, ".npz", overwrite=False) as path:
        try:
            report = write_demos(path, read_episodes(source, obs_key))
        except ImportError:
            raise
        except Exception as error:  # each library has its own ways to reject a file
            raise RunError(f"cannot convert {source}: {error}") from None
    print(f"{report}; saved to {out}")
