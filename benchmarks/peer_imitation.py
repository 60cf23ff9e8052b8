"""The `imitation` library's BC and DAgger as learners for `trial`. A step is a gradient step."""

import importlib
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from imitation.algorithms import bc, dagger
from imitation.data import rollout
from imitation.policies.base import NonTrainablePolicy
from imitation.util import logger, util
from stable_baselines3.common.policies import ActorCriticPolicy

from .trial import Act, Job, Report


def learner(job: Job) -> Callable[[int, Report], Act]:
    torch.set_num_threads(1)
    settings = job["settings"]
    module, _, name = settings["expert"].partition(":")
    function = getattr(importlib.import_module(module), name)

    class Expert(NonTrainablePolicy):
        def _choose_action(self, obs: Any) -> np.ndarray:
            return np.array(function(obs))

    def learn(seed: int, report: Report) -> Act:
        rng, quiet = np.random.default_rng(seed), logger.configure(format_strs=[])
        env_id = job["env_id"].replace("HalfCheetah-v5", "HalfCheetah-v4")  # its Gymnasium is older
        envs = util.make_vec_env(env_id, n_envs=settings.get("num_envs", 1), rng=rng)
        spaces = dict(observation_space=envs.observation_space, action_space=envs.action_space)
        policy = ActorCriticPolicy(
            **spaces,
            lr_schedule=lambda _: 0,
            net_arch={"pi": settings["hidden"], "vf": []},
            activation_fn=torch.nn.ReLU,
        )
        cloner = bc.BC(
            **spaces, rng=rng, policy=policy, batch_size=settings["batch_size"], custom_logger=quiet
        )
        expert, count = Expert(**spaces), itertools.count(1)

        def act(obs: np.ndarray) -> np.ndarray:
            return policy.predict(obs, deterministic=True)[0]

        if job["algorithm"] == "bc":
            until = rollout.make_min_episodes(settings["demo_episodes"])
            cloner.set_demonstrations(rollout.generate_trajectories(expert, envs, until, rng))
            cloner.train(
                n_batches=settings["num_updates"],
                on_batch_end=lambda: report(next(count), act),
                progress_bar=False,
            )
            return act

        updates = settings["updates_per_round"]
        options = dict(n_batches=updates, progress_bar=False, log_rollouts_venv=None)
        with tempfile.TemporaryDirectory() as folder:
            trainer = dagger.SimpleDAggerTrainer(
                venv=envs,
                scratch_dir=folder,
                expert_policy=expert,
                bc_trainer=cloner,
                rng=rng,
                custom_logger=quiet,
            )
            for done in range(1, settings["rounds"] + 1):
                trainer.train(1, rollout_round_min_episodes=envs.num_envs, bc_train_kwargs=options)
                report(done * updates, act)
        return act

    return learn
