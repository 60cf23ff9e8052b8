"""The `imitation` library's trajectories. Their `infos` can hold code, and are never read."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..demos import Episode, check_numbers
from .common import Options, from_arrow, one_each, require, spans


def episode(
    obs: np.ndarray, acts: np.ndarray, rews: np.ndarray | None, terminal: bool, options: Options
) -> Episode:
    """`terminal` is true at a time limit too, so it alone does not show a true ending."""
    check_numbers("obs", obs, len(acts) + 1)
    return Episode(obs[:-1], acts, rews, terminal and options.ended_early(len(acts)), obs[-1])


def read_npz(
    names: list[str], array: Callable[[str], np.ndarray], options: Options
) -> Iterator[Episode]:
    """The older layout, in which `indices` cuts `acts`, and `obs` has a row more per episode."""
    require(names, "obs", "indices", "terminal")
    options.choose(["obs"])
    obs, acts = array("obs"), array("acts")
    episodes = spans("indices", array("indices"), len(acts))
    check_numbers("obs", obs, len(acts) + len(episodes))
    terminal = one_each("terminal", array("terminal"), len(episodes))
    rews = one_each("rews", array("rews"), len(acts)) if "rews" in names else None
    for i, (start, end) in enumerate(episodes):
        rewards = None if rews is None else rews[start:end]
        seen = obs[start + i : end + i + 1]
        yield episode(seen, acts[start:end], rewards, bool(terminal[i]), options)


def read_arrow(folder: Path, options: Options) -> Iterator[Episode]:
    """Today's layout: a Hugging Face data set with one row per episode."""
    import pyarrow as pa

    options.choose(["obs"])
    for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]:
        with pa.memory_map(str(folder / shard["filename"])) as file:
            for batch in pa.ipc.open_stream(file):
                require(batch.schema.names, "obs", "acts", "terminal")
                names = [name for name in ("obs", "acts", "rews") if name in batch.schema.names]
                batch.select([*names, "terminal"]).validate(full=True)
                for i, terminal in enumerate(batch["terminal"].to_pylist()):
                    row = {name: from_arrow(name, batch[name].slice(i, 1))[0] for name in names}
                    yield episode(row["obs"], row["acts"], row.get("rews"), terminal, options)
