"""Our scripts as learners for `trial`, through `train`."""

from collections.abc import Callable

import numpy as np

from tools.scripts import load_script

from .trial import Act, Job, Report


def learner(job: Job) -> Callable[[int, Report], Act]:
    script = load_script(job["algorithm"])

    def learn(seed: int, report: Report) -> Act:
        args = script.Args(env_id=job["env_id"], seed=seed, **job["settings"])

        def act(obs: np.ndarray) -> np.ndarray:
            return policy.actor()(obs)

        for policy, metrics in script.train(args):  # noqa: B007  (act reads the policy)
            report(metrics["step"], act)
        return act

    return learn
