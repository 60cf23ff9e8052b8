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


def driver(picture: np.ndarray) -> np.ndarray:
    """Steers CarRacing toward the road ahead, and slows down where that road is short."""
    road = (np.ptp(picture[:66], axis=2) < 10) & (picture[:66, :, 0] > 80)  # The road is grey.
    near = np.nonzero(road[52:, 24:72])[1] if road[52:, 24:72].any() else np.nonzero(road)[1] - 24
    steer = np.clip((near.mean() - 23.5) / 20, -1, 1) if len(near) else 0.0
    speed = picture[84:, 13, 0].sum() / 255  # The height of the white bar under the picture.
    wanted = 1.7 + 2.6 * road[20:52, 46:50].mean()  # It grows with the road straight ahead.
    gas = np.clip(wanted - speed, 0, 0.4) * max(
        0.1, 1 - 3 * abs(steer)
    )  # Gas in a bend spins the car.
    return np.array([steer, gas, np.clip((speed - wanted) / 3, 0, 0.6)], np.float32)
