"""One library on one case, in a process of its own. The clock and the judge are the same for all.

This file also runs in the peers' environments, so it imports only numpy and gymnasium.
"""

import importlib
import json
import math
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

type Job = dict[str, Any]  # library, algorithm, env_id, settings, measure, seeds
type Act = Callable[[np.ndarray], np.ndarray]  # greedy actions for a batch of observations
type Report = Callable[[int, Act], None]  # a learner calls it between updates, with its steps

PONG = "ale_py:PongNoFrameskip-v4"
MARK = "pace "  # It starts the lines that `race` reads, as a library may print others.
SOLVED = {"CartPole-v1": 475, "Pendulum-v1": -200}


class Measured(Exception):
    """Carries a result out of a library's training loop."""


def judge(act: Act, env_id: str, episodes: int) -> float:
    """The mean return from start states that are the same for every library."""
    envs = [gym.make(env_id, disable_env_checker=True) for _ in range(episodes)]
    if env_id == PONG:
        from tools.wrappers import Atari  # imitation's Gymnasium is too old to import it.

        envs = [Atari(env) for env in envs]
    obs = np.array([env.reset(seed=10**6 + i)[0] for i, env in enumerate(envs)])
    running, total = set(range(episodes)), 0.0
    while running:
        action = act(obs)
        for i in list(running):
            obs[i], reward, term, trunc, _ = envs[i].step(action[i])
            total += float(reward)
            if term or trunc:
                running.remove(i)
    return total / episodes


def time_to_threshold(job: Job) -> Report:
    """Judge 20 episodes now and then, off the clock, and stop when the task is solved."""
    every = 250 if job["algorithm"] == "sac" else 1000
    start, due = time.perf_counter(), every

    def report(step: int, act: Act) -> None:
        nonlocal start, due
        if step >= due:
            paused, due = time.perf_counter(), step - step % every + every
            if judge(act, job["env_id"], 20) >= SOLVED[job["env_id"]]:
                raise Measured(paused - start)
            start += time.perf_counter() - paused

    return report


def steps_per_second(job: Job) -> Report:
    """Once learning is under way, train only for the seconds that `race` hands out."""
    warm = job["settings"].get("learning_starts", 1000) + 100
    first, startup, spent, allowed, resumed = 0, 0.0, 0.0, 0.0, time.perf_counter()

    def report(step: int, act: Act) -> None:
        nonlocal first, startup, spent, allowed, resumed
        if step < warm:
            return
        if first:
            spent += time.perf_counter() - resumed
        else:
            first, startup = step, time.perf_counter() - resumed
        while spent >= allowed:
            print(f"\n{MARK}{json.dumps([spent and (step - first) / spent, startup])}", flush=True)
            allowed += float(input())
        resumed = time.perf_counter()

    return report


def return_at_deadline(job: Job) -> Report:
    """The steps and the return that a number of minutes on the CPU buy."""
    end = time.process_time() + 60 * job["minutes"]

    def report(step: int, act: Act) -> None:
        if time.process_time() > end:
            raise Measured((step, judge(act, job["env_id"], 16)))

    return report


def measure(job: Job, seed: int) -> float | tuple[float, float]:
    module = {"chalkrl": "ours", "imitation": "peer_imitation"}.get(job["library"], "peer_rl")
    learn = importlib.import_module(f"benchmarks.{module}").learner(job)
    watches = dict(threshold=time_to_threshold, rate=steps_per_second, deadline=return_at_deadline)
    watch = watches.get(job["measure"])
    start = time.perf_counter()
    try:
        act = learn(seed, watch(job) if watch else lambda step, act: None)
    except Measured as result:
        return result.args[0]
    if job["measure"] == "cost":
        mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return time.perf_counter() - start, mebibytes
    return judge(act, job["env_id"], 100) if job["measure"] == "return" else math.inf


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    print(json.dumps([measure(job, seed) for seed in job["seeds"]]))
