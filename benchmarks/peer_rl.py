"""Stable-Baselines3 and SBX as learners for `trial`. They share an interface."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from .trial import Act, Job, Report


def keywords(job: Job) -> dict[str, Any]:
    """The model's keywords. JSON holds no functions, so schedules and ReLU arrive by name."""
    settings = dict(job["settings"])
    for name in settings.pop("decay", []):
        settings[name] = lambda left, first=settings[name]: first * left
    if "hidden" in settings:
        relu = torch.nn.ReLU if job["library"] == "sb3" else importlib.import_module("jax.nn").relu
        settings["policy_kwargs"] = {"net_arch": settings.pop("hidden"), "activation_fn": relu}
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
        envs = make_vec_env(job["env_id"], settings.pop("n_envs", 1), seed=1000 * seed)
        envs = VecNormalize(envs, gamma=settings["gamma"]) if normalize else envs
        model = algorithm("MlpPolicy", envs, seed=1000 * seed, device="cpu", **settings)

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
