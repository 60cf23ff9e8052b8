"""Experts for the imitation benchmarks, as `--expert benchmarks.experts:NAME`."""

import functools
import os

import numpy as np


@functools.cache
def weights() -> dict[str, np.ndarray]:
    with np.load(os.environ["EXPERT_WEIGHTS"], allow_pickle=False) as file:
        return dict(file)


def mujoco(obs: np.ndarray) -> np.ndarray:
    """The tanh network in the .npz file that the variable EXPERT_WEIGHTS names."""
    w = weights()
    x = np.tanh((obs - w["mean"]) / w["std"] @ w["w0"] + w["b0"])
    return np.ravel(np.tanh(x @ w["w1"] + w["b1"]) @ w["w2"] + w["b2"])


def balance(obs: np.ndarray) -> int:
    """A linear rule for CartPole, for timings."""
    return int(obs @ [0.1, 0.3, 5, 1] > 0)


def wiggle(obs: np.ndarray) -> np.ndarray:
    """Arbitrary HalfCheetah actions that cost next to nothing, for timings."""
    return np.tanh(obs[2:8])
