"""Our scripts as learners for `trial`, through `train`."""

from collections.abc import Callable

import torch

from tools.scripts import load_script

from .trial import Act, Job, Report


def learner(job: Job) -> Callable[[int, Report], Act]:
    script = load_script(job["algorithm"])
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser's imports are not training

    def learn(seed: int, report: Report) -> Act:
        args = script.Args(env_id=job["env_id"], seed=seed, **job["settings"])
        given = [script.get_demos(args)] if job["algorithm"] in ("bc", "dagger") else []
        given += [script.load_expert(args)] if job["algorithm"] == "dagger" else []
        for policy, metrics in script.train(args, *given):
            report(metrics["step"], policy.actor())
        return policy.actor()

    return learn
