"""Our scripts as learners for `trial`, through `train`."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium.spaces import flatten

from tools.scripts import load_script

from .trial import Act, Job, Report


def learner(job: Job) -> Callable[[int, Report], Act]:
    script = load_script(job["algorithm"])
    space = script.make_env(script.Args(env_id=job["env_id"])).observation_space
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser's imports are not training

    def learn(seed: int, report: Report) -> Act:
        args = script.Args(env_id=job["env_id"], seed=seed, **job["settings"])
        given = [script.get_demos(args)] if job["algorithm"] in ("bc", "dagger") else []
        given += [script.load_expert(args)] if job["algorithm"] == "dagger" else []

        def act(obs: np.ndarray) -> np.ndarray:
            return policy.actor()(np.array([flatten(space, o) for o in obs], np.float32))

        for policy, metrics in script.train(args, *given):  # noqa: B007  (act reads the policy)
            report(metrics["step"], act)
        return act

    return learn
