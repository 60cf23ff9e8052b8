"""Let any run be the expert of a cloning script, which by itself reads only dense networks."""

from pathlib import Path
from typing import Any

import numpy as np

from . import RunError
from .policies import rebuild, saved_args
from .runs import Run
from .scripts import load_file, load_script


class RunExpert:
    """A run's policy as a function of observations, for a script's `--expert`."""

    def __init__(self, folder: Path, env: Any, args: Any, script: Path | None) -> None:
        run = Run.open(folder)
        module = load_file(script) if script else load_script(run.script)
        if run.script == "td_prediction":
            raise RunError(f"{folder} holds values, not a policy")
        # The pupil's environment is the one that counts, so nothing in the run's is imported.
        own = saved_args(run, module, {"env_id": args.env_id, "wrappers": ()})
        self.policy, self.latest = rebuild(run, module, env, own, "--expert-script"), None
        self.remembers = run.script == "history_bc"

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """Label observations. A policy with a memory goes through the latest episodes in order."""
        if not self.remembers:
            return self.policy.actor()(obs)
        if self.latest is None or obs is not self.latest.obs:
            raise RunError("an expert with a memory cannot take over in mid-episode: use --beta 0")
        episodes = np.split(obs, np.flatnonzero(self.latest.end[:-1]) + 1)
        actors = ((self.policy.actor(), episode) for episode in episodes)
        return np.array([act(row[None])[0] for act, episode in actors for row in episode])


def accept_any_run(script: Any, args: Any, expert_script: Path | None) -> None:
    """Adapt a cloning script, so that its --expert folder is read by that run's own script."""
    expert = RunExpert(Path(args.expert), script.spaces(args), args, expert_script)
    record = script.record

    def remember(*given: Any, **named: Any) -> Any:
        expert.latest = record(*given, **named)
        return expert.latest

    def demonstrate(_: Any, args: Any, given: Any = None) -> Any:
        """Each round takes a new actor, so that memories and queued actions start empty."""
        with script.open_envs(args, given, args.demo_episodes) as envs:
            envs.reseed("demonstrations")
            lefts = range(args.demo_episodes, 0, -envs.num_envs)
            rounds = [record(expert.policy.actor(), envs, min(n, envs.num_envs)) for n in lefts]
        return script.Demos(*map(np.concatenate, zip(*rounds)))

    script.load_run, script.record, script.demonstrate = lambda *_: expert, remember, demonstrate
