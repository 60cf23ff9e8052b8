# /// script
# requires-python = ">=3.11"
# dependencies = ["numpy>=2", "gymnasium>=1.4", "tyro>=1"]
# ///
"""Tabular Q-learning and SARSA.

Move Q(s, a) toward the reward plus the value of what comes next: the best next action
(Q-learning), or the one really taken, slips of exploration included (SARSA).

    1. Choose a ε-greedily, breaking ties at random.
    2. Act, and get r and s′. Shaping adds γΦ(s′) − Φ(s) to r.
    3. y = r + γ(1−term)·max Q(s′, ·), or for SARSA y = r + γ(1−term)·Q(s′, a′).
    4. Q(s, a) ← Q(s, a) + α(y − Q(s, a)).

    python extras/q_learning.py
    python extras/q_learning.py --algorithm sarsa
    python extras/q_learning.py --env-id Taxi-v4
"""

from __future__ import annotations

import copy
import csv
import importlib
import itertools
import json
import math
import random
import re
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.spaces import Discrete, flatdim


@dataclass
class Args:
    """Learn a table of action values."""

    algorithm: Literal["q-learning", "sarsa"] = "q-learning"  # which target of step 3
    epsilon: float = 0.1  # the chance of a random action
    potential: str | None = None  # module:function of a state; shapes the reward safely
    bonus: str | None = None  # module:function of (s, a, next s); the control, which can be farmed
    gamma: float = 0.99  # discount
    learning_rate: float = 0.2  # alpha at first; it decays linearly to 0
    total_timesteps: int = 300_000  # environment steps to take
    env_id: str = "CliffWalking-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: str = "{}"  # keywords for gym.make, as JSON
    seed: int = 1  # the same seed gives the same run
    eval_episodes: int = 100  # fresh episodes that score the final policy
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_flags(
            self,
            fractions="epsilon gamma learning_rate",
            positive="learning_rate total_timesteps eval_episodes",
        )


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: random.Random) -> int:
    """Random ties matter: with argmax, a table of zeros would only ever try action 0."""
    if rng.random() < epsilon:
        return rng.randrange(len(values))
    row = values.tolist()
    best = max(row)
    return rng.choice([a for a, value in enumerate(row) if value == best])


def shaping(potential: Callable, obs: Any, next_obs: Any, term: bool, gamma: float) -> float:
    """γΦ(s′) − Φ(s), with Φ = 0 after a true ending. It telescopes, so the optimum stays."""
    return (0 if term else gamma * potential(next_obs)) - potential(obs)


def train(args: Args) -> Iterator[tuple[np.ndarray, dict[str, float]]]:
    """Yield the table Q [states, actions] and the unshaped return every 500 steps."""
    env, rng = make_env(args), random.Random(args.seed)
    states, row_of, first_action = table_layout(env)
    potential, bonus = load_function(args.potential), load_function(args.bonus)
    q = np.zeros((states, flatdim(env.action_space)))
    obs, _ = env.reset(seed=rng.getrandbits(32))
    a, total, returns = None, 0.0, []

    for step in range(1, args.total_timesteps + 1):
        # 1. Choose a, unless SARSA already has.
        s, obs = row_of(obs), copy.copy(obs)
        a = epsilon_greedy(q[s], args.epsilon, rng) if a is None else a

        # 2. Act, and get r and s′.
        next_obs, raw_reward, term, trunc, _ = env.step(first_action + a)
        next_s, reward = row_of(next_obs), float(raw_reward)
        total += reward
        if potential:
            reward += shaping(potential, obs, next_obs, term, args.gamma)
        if bonus:
            reward += bonus(obs, first_action + a, next_obs)
        if not math.isfinite(reward):
            raise RunError(f"the reward is NaN or infinite at step {step}")

        # 3. The target. A time limit still bootstraps.
        next_a = epsilon_greedy(q[next_s], args.epsilon, rng) if args.algorithm == "sarsa" else None
        future = max(q[next_s].tolist()) if next_a is None else q[next_s, next_a]
        target = reward + args.gamma * (not term) * future

        # 4. Move Q(s, a) toward it.
        alpha = args.learning_rate * (1 - (step - 1) / args.total_timesteps)
        q[s, a] += alpha * (target - q[s, a])

        obs, a = next_obs, next_a
        if term or trunc:
            returns.append(total)
            obs, a, total = env.reset()[0], None, 0.0
        if step % 500 == 0 or step == args.total_timesteps:
            mean = sum(returns) / len(returns) if returns else math.nan
            yield q, {"step": step, "episodes": len(returns), "return": mean}
            returns.clear()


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


def table_layout(env: gym.Env) -> tuple[int, Callable[[Any], int], int]:
    """The number of states, a function from an observation to its row, and the first action."""
    space, actions = env.observation_space, env.action_space
    parts: list[Any] = list(space) if isinstance(space, gym.spaces.Tuple) else [space]
    if not (isinstance(actions, Discrete) and all(isinstance(part, Discrete) for part in parts)):
        raise RunError(
            f"a table needs Discrete spaces or a Tuple of them, not {space} and {actions}"
        )
    ranges = [range(part.start, part.start + part.n) for part in parts]
    if math.prod(map(len, ranges)) * int(actions.n) > 10**8:
        raise RunError(f"a table for {space} would have more than 100 million entries")

    def row_of(obs: Any) -> int:
        row = 0
        for value, values in zip([obs] if space is parts[0] else obs, ranges):
            row = row * len(values) + values.index(int(value))
        return row

    return math.prod(map(len, ranges)), row_of, int(actions.start)


def load_function(name: str | None) -> Callable | None:
    if name is None:
        return None
    module, _, attribute = name.rpartition(":")
    try:
        function = getattr(importlib.import_module(module), attribute, None) if module else None
    except ModuleNotFoundError as error:
        raise RunError(f"cannot import {name}: {error}") from None
    if not callable(function):
        raise RunError(f"{name} must be module:function")
    return function


def greedy_return(q: np.ndarray, args: Args) -> dict[str, float]:
    """The mean return of the greedy policy over fresh episodes."""
    env, rng = make_env(args), random.Random(f"evaluation {args.seed}")
    _, row_of, first_action = table_layout(env)
    total = 0.0
    for _ in range(args.eval_episodes):
        obs, term, trunc = env.reset(seed=rng.getrandbits(32))[0], False, False
        while not (term or trunc):
            action = first_action + epsilon_greedy(q[row_of(obs)], 0, rng)
            obs, reward, term, trunc, _ = env.step(action)
            total += float(reward)
    return {"eval_return": total / args.eval_episodes}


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


def main(args: Args) -> None:
    run_tabular("q_learning", args, train(args), greedy_return)


if __name__ == "__main__":
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` saves as Ctrl-C does
    try:
        main(tyro.cli(Args))
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
