"""D4RL's HDF5: arrays of steps, in which `terminals` and `timeouts` mark the last of an episode."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import RunError
from ..demos import Episode
from .common import Options, Rows, joined, one_each, require, spans


def read(file: Any, options: Options) -> Iterator[Episode]:
    import h5py

    require(file, "observations", "terminals")
    group = file.get("infos")
    infos = [f"infos/{name}" for name in group] if isinstance(group, h5py.Group) else []
    keys = options.choose(["observations", *infos], ["observations"])
    actions = Rows("actions", file["actions"])
    steps = len(actions)
    parts = [Rows(key, file[key], steps) for key in keys]
    terminals = one_each("terminals", file["terminals"], steps)
    timeouts, rewards = (
        one_each(name, file[name], steps) if name in file else None
        for name in ("timeouts", "rewards")
    )
    following = None
    if "next_observations" in file and list(keys) == ["observations"]:
        following = Rows("next_observations", file["next_observations"], steps)

    if timeouts is not None:
        cuts = np.flatnonzero(np.logical_or(terminals, timeouts)) + 1
    elif options.time_limit:  # The oldest files leave the limit to the environment.
        runs = spans("terminals", np.flatnonzero(terminals) + 1, steps)
        cuts = np.concatenate([np.arange(start, end, options.time_limit) for start, end in runs])
    else:
        raise RunError("it has no timeouts; give the environment's limit, as in --time-limit 1000")
    for start, end in spans("timeouts", cuts, steps):
        if start < end:
            yield Episode(
                joined([part.read(start, end) for part in parts]),
                actions.read(start, end),
                None if rewards is None else rewards[start:end],
                bool(terminals[end - 1]),
                None if following is None else following.read(end - 1, end)[0],
            )
