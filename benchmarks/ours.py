"""Our scripts as learners for `trial`, through `train`."""

from collections.abc import Callable

import numpy as np

from tools.scripts import load_file, script_path

from .trial import Act, Job, Report


def learner(job: Job) -> Callable[[int, Report], Act]:
    script, settings = load_file(script_path(job["algorithm"])), dict(job["settings"])
    wants_compiling = settings.pop("compile", False)

    def learn(seed: int, report: Report) -> Act:
        args = script.Args(env_id=job["env_id"], seed=seed, **settings)
        if wants_compiling:
            from tools.compiling import compile_script  # Its imports count as compiling.

            compile_script(script, args)

        def act(obs: np.ndarray) -> np.ndarray:
            return policy.actor()(obs)

        for policy, metrics in script.train(args):  # noqa: B007  (act reads the policy)
            report(metrics["step"], act)
        return act

    return learn
