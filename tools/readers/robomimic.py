"""robomimic's HDF5: a group for each episode. Its `dones` mark success or the last step."""

import re
from collections.abc import Iterator
from typing import Any

from .. import RunError
from ..demos import Episode
from .common import Options, Rows, joined, listed, one_each, require


def episode(demo: Any, keys: list[str], options: Options) -> Episode:
    require(demo, "actions", "obs")
    require(demo["obs"], *keys)
    actions = Rows("actions", demo["actions"])
    steps = len(actions)

    def observed(group: str, first: int) -> Any:
        return joined([Rows(key, demo[group][key], steps).read(first, steps) for key in keys])

    has_final = steps and all(f"next_obs/{key}" in demo for key in keys)
    return Episode(
        observed("obs", 0),
        actions.read(0, steps),
        one_each("rewards", demo["rewards"], steps) if "rewards" in demo else None,
        options.ended_early(steps),
        observed("next_obs", steps - 1)[0] if has_final else None,
    )


def read(data: Any, options: Options) -> Iterator[Episode]:
    # HDF5 lists demo_10 before demo_2.
    names = sorted((n for n in data if re.fullmatch(r"demo_\d+", n)), key=lambda n: int(n[5:]))
    if not names:
        raise RunError(f"data must hold demo_0 and so on, as robomimic's does, not {listed(data)}")
    if "obs" not in data[names[0]]:
        raise RunError("it has no observations; add them with robomimic's dataset_states_to_obs.py")
    keys = list(options.choose(list(data[names[0]]["obs"])))
    for name in names:
        try:
            yield episode(data[name], keys, options)
        except RunError as error:
            raise RunError(f"in {name}, {error}; mend or remove it") from None
