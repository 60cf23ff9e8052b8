"""Experts for the imitation benchmarks, as `--expert benchmarks.experts:NAME`."""

import functools
import os
from pathlib import Path

import numpy as np


@functools.cache
def weights(task: str) -> dict[str, np.ndarray]:
    """They lie in the folder that the variable BENCHMARK_DATA names."""
    with np.load(Path(os.environ["BENCHMARK_DATA"], f"{task}_expert.npz")) as file:
        return dict(file)


def tanh_network(task: str, obs: np.ndarray) -> np.ndarray:
    w = weights(task)
    x = np.tanh((obs - w["mean"]) / w["std"] @ w["w0"] + w["b0"])
    return np.ravel(np.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"])


hopper = functools.partial(tanh_network, "hopper")
halfcheetah = functools.partial(tanh_network, "halfcheetah")


def balance(obs: np.ndarray) -> int:
    """A linear rule for CartPole, for timings."""
    return int(obs @ [0.1, 0.3, 5, 1] > 0)


def wiggle(obs: np.ndarray) -> np.ndarray:
    """Arbitrary HalfCheetah actions that cost next to nothing, for timings."""
    return np.tanh(obs[2:8])
