"""Stable-Baselines3 and SBX as learners for `trial`. They share an interface."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from tools.wrappers import Atari

from .trial import PONG, Act, Job, Report


class Convolutions(BaseFeaturesExtractor):
    """The two convolutions that our scripts use for Atari's frames."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, features_dim=32 * 9 * 9)
        first, second = nn.Conv2d(4, 16, 8, stride=4), nn.Conv2d(16, 32, 4, stride=2)
        self.layers = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten())

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return self.layers(pictures)


def open_envs(job: Job, count: int, seed: int) -> Any:
    """Pong comes through our wrapper at equal settings, and otherwise through RL Zoo's."""
    if job["env_id"] == PONG and "hidden" not in job["settings"]:
        return VecFrameStack(make_atari_env(PONG, count, seed=seed), 4)
    wrapper = Atari if job["env_id"] == PONG else None
    return make_vec_env(job["env_id"], count, seed=seed, wrapper_class=wrapper)


def keywords(job: Job) -> dict[str, Any]:
    """The model's keywords. JSON holds no functions, so schedules and ReLU arrive by name."""
    settings = dict(job["settings"])
    for name in settings.pop("decay", []):
        settings[name] = lambda left, first=settings[name]: first * left
    if "hidden" in settings:
        relu = torch.nn.ReLU if job["library"] == "sb3" else importlib.import_module("jax.nn").relu
        settings["policy_kwargs"] = {"net_arch": settings.pop("hidden"), "activation_fn": relu}
        if job["env_id"] == PONG:
            settings["policy_kwargs"]["features_extractor_class"] = Convolutions
    if job["library"] == "sbx":  # it has no gSDE
        settings = {name: x for name, x in settings.items() if "sde" not in name}
    return settings


def learner(job: Job) -> Callable[[int, Report], Act]:
    package = importlib.import_module("sbx" if job["library"] == "sbx" else "stable_baselines3")
    algorithm = getattr(package, job["algorithm"].removesuffix("_gae").upper())
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser's imports are not training

    def learn(seed: int, report: Report) -> Act:
        settings = keywords(job)
        steps, normalize = settings.pop("steps"), settings.pop("normalize", False)
        envs = open_envs(job, settings.pop("n_envs", 1), seed=1000 * seed)
        envs = VecNormalize(envs, gamma=settings["gamma"]) if normalize else envs
        kind = "CnnPolicy" if job["env_id"] == PONG else "MlpPolicy"
        model = algorithm(kind, envs, seed=1000 * seed, device="cpu", **settings)

        def act(obs: np.ndarray) -> np.ndarray:
            obs = envs.normalize_obs(obs) if normalize else obs
            return model.predict(obs, deterministic=True)[0]

        class Reporter(BaseCallback):
            def _on_rollout_start(self) -> None:
                report(model.num_timesteps, act)

            def _on_step(self) -> bool:
                return True

        model.learn(steps, callback=Reporter())
        report(model.num_timesteps, act)
        return act

    return learn
