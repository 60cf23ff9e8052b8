"""Diffusion Policy's layout: named arrays of steps, which `episode_ends` cuts into episodes."""

from collections.abc import Callable, Iterator
from typing import Any

from ..demos import Episode
from .common import Options, Rows, joined, require, spans


def read(names: list[str], array: Callable[[str], Any], options: Options) -> Iterator[Episode]:
    require(names, "action", "episode_ends")
    others = [name for name in names if name not in ("action", "episode_ends")]
    keys = options.choose(others, ["state"] if "state" in others else [])
    actions = Rows("action", array("action"))
    parts = [Rows(key, array(key), len(actions)) for key in keys]
    for start, end in spans("episode_ends", array("episode_ends")[:], len(actions)):
        obs = joined([part.read(start, end) for part in parts])
        yield Episode(obs, actions.read(start, end), None, options.ended_early(end - start), None)
