"""LeRobot's parquet files, with a row for each step.

Version 2 has a file for each episode, and version 3 has several episodes in a file. `next.done` is
true at a time limit too, so it is not read.
"""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from .. import RunError
from ..demos import Episode
from .common import Options, from_arrow, joined, listed, one_each, require, spans

CAMERAS = ("image", "video")
NOT_OBSERVED = ("action", "episode_index", "frame_index", "index", "timestamp")


def pieces(files: list[Path], columns: list[str]) -> Iterator[dict[str, np.ndarray]]:
    """The columns of the files, in runs of rows that each belong to one episode."""
    import pyarrow.parquet as pq

    for path in files:
        with pq.ParquetFile(path) as file:
            require(file.schema_arrow.names, *columns)
            for batch in file.iter_batches(4096, columns=columns, use_threads=False):
                arrays = {name: from_arrow(name, batch[name]) for name in columns}
                cuts = np.flatnonzero(np.diff(arrays["episode_index"].ravel())) + 1
                for start, end in spans("episode_index", cuts, len(batch)):
                    yield {name: array[start:end] for name, array in arrays.items()}


def read(folder: Path, options: Options) -> Iterator[Episode]:
    info = json.loads((folder / "meta/info.json").read_bytes())
    version = str(info.get("codebase_version"))
    if not version.startswith(("v2.", "v3.")):
        raise RunError(f"its LeRobot version is {version}; turn it into v2 or v3 with LeRobot")
    features = info["features"]
    states = [
        name
        for name, feature in features.items()
        if feature["dtype"] not in (*CAMERAS, "string")
        and name not in NOT_OBSERVED
        and not name.startswith("next.")
    ]
    for key in options.obs_keys:
        if key in features and features[key]["dtype"] in CAMERAS:
            raise RunError(f"cameras such as {key} are not read; choose from {listed(states)}")
    observed = [name for name in states if name.startswith("observation.")]
    keys = options.choose(states, observed if len(observed) == 1 else [])
    rewarded = ["next.reward"] if "next.reward" in features else []
    columns = list(dict.fromkeys([*keys, "action", "episode_index", "frame_index", *rewarded]))

    files = list(folder.glob("data/*/*.parquet"))
    files.sort(
        key=lambda path: list(map(int, re.findall(r"\d+", f"{path.parent.name}/{path.stem}")))
    )
    seen, frames = set(), 0
    for index, group in groupby(pieces(files, columns), lambda p: p["episode_index"][0].item()):
        parts = list(group)
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in columns}
        if index in seen or (np.diff(arrays["frame_index"].ravel()) != 1).any():
            raise RunError(f"episode {index} has frames missing or out of order; mend or remove it")
        seen.add(index)
        steps = len(arrays["action"])
        frames += steps
        rewards = one_each("next.reward", arrays["next.reward"], steps) if rewarded else None
        obs = joined([arrays[key] for key in keys])
        yield Episode(obs, arrays["action"], rewards, options.ended_early(steps), None)
    if frames < info["total_frames"] and not options.allow_missing:
        raise RunError(
            f"it has {frames:,} of its {info['total_frames']:,} frames; download the rest, or pass "
            "--allow-missing to convert this part"
        )
