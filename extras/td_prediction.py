# /// script
# requires-python = ">=3.11"
# dependencies = ["numpy>=2", "gymnasium>=1.4", "tyro>=1"]
# ///
"""Temporal-difference prediction: the value of the uniformly random policy.

Move V(s) toward n real rewards plus its own guess of the rest. n = 1 is TD(0),
and an n beyond the episode's length is Monte Carlo.

    1. Act, and get r and s′.
    2. For the state n steps back, G⁽ⁿ⁾ = Σ_{k<n} γᵏ r_{t+k} + γⁿ(1−term)V(s_{t+n}).
    3. V(s_t) ← V(s_t) + α(G⁽ⁿ⁾ − V(s_t)).

It is compared with the exact solution of the Bellman equations.

    python extras/td_prediction.py
    python extras/td_prediction.py --n-step 1000
"""

from __future__ import annotations

import csv
import itertools
import json
import math
import random
import re
import signal
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Reversible
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.spaces import flatdim


@dataclass
class Args:
    """Estimate the random policy's values by n-step TD, on a task with a transition table."""

    n_step: int = 1  # rewards in the target before it bootstraps
    gamma: float = 0.99  # discount
    learning_rate: float = 0.02  # alpha at first
    anneal_lr: bool = True  # decay alpha linearly to 0
    total_timesteps: int = 200_000  # environment steps to take
    env_id: str = "FrozenLake-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: str = "{}"  # keywords for gym.make, as JSON
    seed: int = 1  # the same seed gives the same run
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_flags(
            self, fractions="gamma learning_rate", positive="n_step learning_rate total_timesteps"
        )


def n_step_return(rewards: Reversible[float], bootstrap: float, gamma: float) -> float:
    """Σ_k γᵏ r_k + γⁿ·bootstrap, where n is the number of rewards."""
    for reward in reversed(rewards):
        bootstrap = reward + gamma * bootstrap
    return bootstrap


def exact_values(env: gym.Env, gamma: float) -> np.ndarray:
    """Solve V = r + γPV for the random policy. States that no episode acts in get NaN."""
    task: Any = env.unwrapped
    if not (hasattr(task, "P") and hasattr(task, "initial_state_distrib")):
        raise RunError(f"the exact values need a transition table, P, and {task} has none")
    size = len(task.P)
    p, r = np.zeros((size, size)), np.zeros(size)
    for s, actions in task.P.items():
        for chance, next_s, reward, term in itertools.chain(*actions.values()):
            r[s] += chance / len(actions) * reward
            p[s, next_s] += chance / len(actions) * (not term)
    reached = task.initial_state_distrib > 0
    while (more := p[reached].any(0) & ~reached).any():
        reached |= more
    system = np.eye(reached.sum()) - gamma * p[reached][:, reached]
    if np.linalg.cond(system) > 1e12:
        raise RunError("some episodes never end, so --gamma must be below 1")
    values = np.full(size, np.nan)
    values[reached] = np.linalg.solve(system, r[reached])
    return values


def rms_error(values: np.ndarray, exact: np.ndarray) -> float:
    return math.sqrt(np.nanmean((values - exact) ** 2))


def train(args: Args) -> Iterator[tuple[np.ndarray, dict[str, float]]]:
    """Yield the table V [states] and its error: after an episode, and at most every 0.1%."""
    env, rng = make_env(args), random.Random(args.seed)
    exact = exact_values(env, args.gamma)
    values, num_actions = np.zeros(len(exact)), flatdim(env.action_space)
    s, _ = env.reset(seed=rng.getrandbits(32))
    states: deque[int] = deque()  # those that still wait for their update
    rewards: deque[float] = deque()  # and the reward that followed each
    episodes = reported = 0

    for step in range(1, args.total_timesteps + 1):
        alpha = args.learning_rate * (1 - args.anneal_lr * (step - 1) / args.total_timesteps)

        # 1. Act, and get r and s′.
        states.append(int(s))
        s, reward, term, trunc, _ = env.step(rng.randrange(num_actions))
        rewards.append(float(reward))
        if not math.isfinite(rewards[-1]):
            raise RunError(f"the reward is NaN or infinite at step {step}")

        # Update the state n steps back or, when the episode ends, all that are waiting.
        while len(states) == args.n_step or states and (term or trunc):
            # 2. The n-step return. A time limit still bootstraps.
            target = n_step_return(rewards, 0 if term else values.item(s), args.gamma)
            rewards.popleft()

            # 3. Move V toward it.
            state = states.popleft()
            values[state] += alpha * (target - values[state])

        if term or trunc:
            s, episodes = env.reset()[0], episodes + 1
        due = (term or trunc) and step - reported >= args.total_timesteps / 1000
        if due or step == args.total_timesteps:
            error = rms_error(values, exact)
            yield values, {"step": step, "episodes": episodes, "rms_error": error}
            episodes, reported = 0, step


# ---------------------------------- Plumbing: no algorithm below ----------------------------------


class RunError(Exception):
    """A fault that one line explains. The command line prints it without a traceback."""


def check_flags(args: Args, positive: str, fractions: str = "") -> None:
    """No number may be negative, the `positive` flags 0, or the `fractions` above 1."""
    for name, value in vars(args).items():
        low = "above" if name in positive.split() else "at least"
        high, limit = ("at most 1", 1) if name in fractions.split() else ("finite", sys.maxsize)
        for x in value if isinstance(value, tuple) else [value]:
            if isinstance(x, int | float) and (not 0 <= x <= limit or x == 0 and low == "above"):
                raise RunError(f"--{name.replace('_', '-')} must be {low} 0 and {high}, not {x}")


def make_env(args: Args) -> gym.Env:
    """One environment. If it has no time limit, it gets one of 1,000 steps."""
    try:
        kwargs = {"disable_env_checker": True, **json.loads(args.env_kwargs)}
    except (ValueError, TypeError):
        raise RunError(f"--env-kwargs must be a JSON object, not {args.env_kwargs}") from None
    try:
        env = gym.make(args.env_id, **kwargs)
    except Exception as error:
        bad_id = isinstance(error, gym.error.Error | ModuleNotFoundError)
        if not (bad_id or re.search("keyword argument|`max_episode_steps`", str(error))):
            raise  # a bug in the environment keeps its traceback
        raise RunError(f"cannot make {args.env_id}: {error}") from None
    if not env.observation_space.is_np_flattenable:
        raise RunError(f"observations must have a fixed size, unlike {env.observation_space}")
    return env if env.spec and env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 1000)


def store(path: Path, content: dict[str, Any] | np.ndarray) -> None:
    """Write JSON or a table under another name and then rename, so a file is never half there."""
    with open(path.with_suffix(".partial"), "wb") as file:
        if isinstance(content, dict):
            file.write(json.dumps(content, indent=2).encode())
        else:
            np.save(file, content)
    path.with_suffix(".partial").replace(path)


def new_run_folder(script: str, args: Args) -> Path:
    name = "".join(c if c.isalnum() else "-" for c in args.env_id)
    folder = Path(args.run_dir or f"runs/{script}_{name}_{args.seed}_{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError("it is not empty")
        (folder / "metrics.csv").touch(exist_ok=False)  # of two runs at once, one gets here first
    except OSError as error:
        raise RunError(f"cannot use the run folder {folder}: {error}") from None
    return folder


def run_tabular(script: str, args: Args, reports: Iterator[Any], judge: Callable) -> None:
    """Follow `train` to its end, printing and saving, and then `judge` the final table."""
    limit = getattr(make_env(args).spec, "max_episode_steps", None)
    print(f"{script} on {args.env_id}, seed {args.seed}, episodes of at most {limit} steps")
    start, shown, total = time.perf_counter(), -math.inf, args.total_timesteps
    table, metrics = first = next(reports)  # bad input fails here, before there is a folder
    folder = new_run_folder(script, args)
    store(folder / "config.json", {"script": script, "format": 1, "args": asdict(args)})
    try:
        with open(folder / "metrics.csv", "w", newline="", buffering=1) as file:
            rows = csv.DictWriter(file, [*metrics, "seconds"])
            rows.writeheader()
            for table, metrics in itertools.chain([first], reports):
                step, seconds = metrics["step"], time.perf_counter() - start
                rows.writerow({**metrics, "seconds": round(seconds, 3)})
                key, score = list(metrics.items())[-1]
                if seconds > shown + min(1 + seconds / 10, 30) and not math.isnan(score):
                    shown, left = seconds, seconds * (total - step) / step
                    store(folder / "table.npy", table)
                    pace = f"{step / seconds:,.0f} steps/s  {left:.0f} s left"
                    print(f"{step / total:4.0%}  {pace}  {key} {score:.4g}", flush=True)
    except KeyboardInterrupt:
        sys.exit(f"interrupted at step {metrics['step']}; saved to {folder}")
    finally:
        store(folder / "table.npy", table)
    result = judge(table, args)
    store(folder / "summary.json", {**result, "steps": step, "train_seconds": seconds})
    print(*(f"{key} {value:.4g};" for key, value in result.items()), f"saved to {folder}")


def final_error(values: np.ndarray, args: Args) -> dict[str, float]:
    """The error, and for scale that of the all-zero table which training starts from."""
    exact = exact_values(make_env(args), args.gamma)
    return {"rms_error": rms_error(values, exact), "initial_error": rms_error(0 * values, exact)}


def main(args: Args) -> None:
    run_tabular("td_prediction", args, train(args), final_error)


if __name__ == "__main__":
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` saves as Ctrl-C does
    try:
        main(tyro.cli(Args))
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
