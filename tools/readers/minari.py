"""A Minari data set in any of its storages, read by Minari itself."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import RunError
from ..demos import Episode
from .common import Options, joined


def folder_of(dataset_id: str) -> Path:
    from minari.storage.datasets_root_dir import get_dataset_path

    folder = get_dataset_path(dataset_id)
    if not folder.is_dir():
        advice = f"check the path, or run `minari download {dataset_id}`"
        raise RunError(f"there is no such folder or local Minari data set; {advice}")
    return folder


def leaves(space: Any, values: Any) -> Iterator[np.ndarray]:
    """The arrays inside an episode's observations, in the order of `gymnasium.spaces.flatten`."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            yield from leaves(inner, values[key])
    elif isinstance(space, spaces.Tuple):
        for inner, part in zip(space, values):
            yield from leaves(inner, part)
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield np.asarray(values)
    else:  # One-hot rows are bool, so that they do not widen the type of a picture beside them.
        dtype = None if isinstance(space, spaces.Text) else bool
        yield np.array([spaces.flatten(space, value) for value in values], dtype)


def read(folder: Path, options: Options) -> Iterator[Episode]:
    import minari
    from gymnasium.spaces import Dict

    # Without the spaces, Minari would find them by calling whatever the file names.
    metadata = json.loads((folder / "metadata.json").read_bytes())
    if "observation_space" not in metadata or "action_space" not in metadata:
        raise RunError(
            "metadata.json must state observation_space and action_space, as Minari's do"
        )
    try:
        dataset = minari.MinariDataset(folder)
    except ValueError as error:
        raise RunError(f"Minari cannot open it ({error}); get a current copy") from None
    space = dataset.observation_space
    named = space.spaces if isinstance(space, Dict) else {"observations": space}
    keys = options.choose(named, list(named))
    for episode in dataset.iterate_episodes():
        if not isinstance(episode.actions, np.ndarray):
            raise RunError(f"actions must be Discrete or a Box, not {dataset.action_space}")
        values = episode.observations
        if not isinstance(space, Dict):
            values = {"observations": values}
        obs = joined([leaf for key in keys for leaf in leaves(named[key], values[key])])
        ended = bool(episode.terminations[-1:].any())
        yield Episode(obs[:-1], episode.actions, episode.rewards, ended, obs[-1])
