"""Write episodes in the demonstration format that the cloning scripts read."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import RunError


class Episode(NamedTuple):
    observations: np.ndarray  # [T, ...], each before its action
    actions: np.ndarray  # [T, ...]
    rewards: np.ndarray | None  # [T]
    terminated: bool  # a true ending, not a time limit or a recording cut short
    final_observation: np.ndarray | None  # after the last action

    @property
    def total(self) -> float:
        return math.nan if self.rewards is None else float(self.rewards.sum(dtype=float))


def write_demos(path: Path, episodes: Iterable[Episode]) -> str:
    """Write the episodes end to end, and describe them in a line."""
    kept = [episode for episode in episodes if len(episode.actions)]
    if not kept:
        raise RunError("there are no steps to write")
    observations, actions, rewards, terminated, finals = zip(*kept)
    last = np.cumsum([len(a) for a in actions]) - 1
    arrays: dict[str, Any] = {
        "observations": np.concatenate(observations, dtype=np.float32),
        "actions": np.concatenate(actions),
    }
    if rewards[0] is not None:
        arrays["rewards"] = np.concatenate(rewards)
    if finals[0] is not None:
        arrays["final_observations"] = np.array(finals, np.float32)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise RunError(f"the {name} hold NaN or infinite values")
    terminals, timeouts = np.zeros((2, last[-1] + 1), bool)
    terminals[last], timeouts[last] = terminated, np.logical_not(terminated)
    np.savez(path, terminals=terminals, timeouts=timeouts, **arrays)
    mean = np.mean([episode.total for episode in kept])
    score = "no rewards" if math.isnan(mean) else f"mean return {mean:.5g}"
    return f"{len(kept):,} episodes, {last[-1] + 1:,} steps, {score}"
