# /// script
# requires-python = ">=3.14"
# dependencies = ["numpy>=2.6", "gymnasium>=1.4", "tyro>=1.0.17"]
# ///
"""Tabular Q-learning and SARSA.

Move Q(s, a) toward the reward plus the value of what comes next. Q-learning values the best next
action, and SARSA the action a′ that is really taken, slips of exploration included. Below, γ is the
discount, α the step size, Φ a potential of your choice, and term is 1 only at a true ending.

    1. Choose a ε-greedily, breaking ties at random.
    2. Act, and get r and s′. Shaping adds γΦ(s′) − Φ(s) to r.
    3. y = r + γ(1−term)·max Q(s′, ·), or for SARSA y = r + γ(1−term)·Q(s′, a′).
    4. Q(s, a) ← Q(s, a) + α(y − Q(s, a)).

    python extras/q_learning.py
    python extras/q_learning.py --algorithm sarsa
    python extras/q_learning.py --env-id Taxi-v4
"""

import contextlib
import csv
import gc
import importlib
import io
import itertools
import json
import math
import multiprocessing
import random
import re
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import tyro
from gymnasium.spaces import Discrete, Tuple


@dataclass
class Args:
    """Learn a table of action values."""

    algorithm: Literal["q-learning", "sarsa"] = "q-learning"  # which target of step 3
    epsilon: float = 0.1  # the chance of a random action
    potential: str | None = None  # module:function of a state; shapes the reward safely
    bonus: str | None = None  # module:function of (s, a, next s); an agent may loop to collect it
    gamma: float = 0.99  # discount
    learning_rate: float = 0.2  # alpha at first; it decays linearly to 0
    total_timesteps: int = 200_000  # most environment steps to take
    num_envs: int = 16  # environments that run side by side and share the table
    env_id: str = "CliffWalking-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: Any = "{}"  # keywords for gym.make, as JSON; in Python a dict serves too
    wrappers: tuple[str, ...] = ()  # module:callable names, which wrap each environment in turn
    vectorization: Literal["sync", "async"] = "sync"  # async gives each environment a process
    seed: int = 1  # the same seed gives the same run
    eval_episodes: int = 100  # fresh episodes that score the final policy
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_args(self)


def train(args: Args, envs: Any = None) -> Reports:
    """Yield the table Q [states, actions] and the unshaped return every 500 steps."""
    rng = random.Random(args.seed)
    potential, bonus = (name and load_function(name) for name in (args.potential, args.bonus))
    with open_vector(args, envs) as vector:
        states, row_of, first_action = table_layout(spaces(args, vector))
        q, envs = np.zeros((states, vector.single_action_space.n)), TableEnvs(vector, args)
        log, planned = Log(), dict[int, int]()

        while envs.steps + envs.count <= args.total_timesteps:
            alpha = args.learning_rate * (1 - envs.steps / args.total_timesteps)

            # 1. Choose a ε-greedily in each environment i, unless SARSA already has.
            actions = [
                planned.pop(i)
                if i in planned
                else epsilon_greedy(q[row_of(obs)], args.epsilon, rng)
                for i, obs in enumerate(envs.obs)
            ]

            # 2. Act, and get r and s′. Shaping adds γΦ(s′) − Φ(s) to r.
            for i, obs, action, r, next_obs, term, trunc in envs.step(
                [first_action + a for a in actions]
            ):
                s, a, next_s = row_of(obs), actions[i], row_of(next_obs)
                log.add(i, r, term, trunc)
                r += shaping(potential, obs, next_obs, term, args.gamma) if potential else 0
                r += bonus(obs, action, next_obs) if bonus else 0
                if not math.isfinite(r):
                    raise RunError(f"the shaped reward is NaN or infinite at step {envs.steps}")

                # 3. y = r + γ(1−term)·max Q(s′, ·), or for SARSA y = r + γ(1−term)·Q(s′, a′).
                if args.algorithm == "sarsa":
                    planned[i] = epsilon_greedy(q[next_s], args.epsilon, rng)
                    y = r + args.gamma * (1 - term) * q.item(next_s, planned[i])
                else:
                    y = r + args.gamma * (1 - term) * max(q[next_s].tolist())

                # 4. Q(s, a) ← Q(s, a) + α(y − Q(s, a)).
                q[s, a] += alpha * (y - q.item(s, a))

                # Departure: if nothing has truly ended after 500 steps and 0 is an unlikely value,
                # Q starts again from a better guess, so that a shift of all rewards does no harm.
                if envs.steps == 500 and (guess := first_guess(log.first_rewards, args.gamma)):
                    q.fill(guess)
                if envs.steps % 500 == 0:
                    yield q, log.report(envs.steps)
        if envs.steps % 500:
            yield q, log.report(envs.steps)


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


# ------------------------- Plumbing: nothing below this line is on a slide ------------------------


def check_args(args: Args) -> None:
    check_flags(args, "learning_rate num_envs eval_episodes", "epsilon gamma learning_rate")
    if args.total_timesteps < args.num_envs:
        raise RunError("--total-timesteps is less than one step of each of --num-envs")


class Log:
    """Counts the unshaped returns. It also keeps the first rewards, unless something truly ends."""

    def __init__(self) -> None:
        self.totals, self.finished = dict[int, float](), list[float]()
        self.first_rewards: list[float] | None = []

    def add(self, i: int, reward: float, term: bool, trunc: bool) -> None:
        self.totals[i] = self.totals.get(i, 0) + reward
        if term or trunc:
            self.finished.append(self.totals.pop(i))
        if self.first_rewards is not None:
            self.first_rewards = None if term else [*self.first_rewards, reward]

    def report(self, step: int) -> dict[str, float]:
        returns, self.finished, self.first_rewards = self.finished, [], None
        mean = sum(returns) / len(returns) if returns else math.nan
        return {"step": step, "episodes": len(returns), "return": mean}


def first_guess(rewards: list[float] | None, gamma: float) -> float:
    """The value nearest to 0 that lies between the mean reward's and a hopeful one."""
    if not rewards or gamma == 1:
        return 0
    mean, spread = np.mean(rewards), np.std(rewards)
    return np.clip(0, mean, mean + 2 * (spread or abs(mean))) / (1 - gamma)


def table_layout(env: Any) -> tuple[int, Callable[[Any], int], int]:
    """The number of states, a function from an observation to its row, and the first action."""
    space, actions = env.observation_space, env.action_space
    parts: list[Any] = list(space) if isinstance(space, Tuple) else [space]
    if not (isinstance(actions, Discrete) and all(isinstance(part, Discrete) for part in parts)):
        wanted = "Discrete spaces or a Tuple of them"
        raise RunError(f"a table needs {wanted}, not {space} and {actions}")
    ranges = [range(part.start, part.start + part.n) for part in parts]
    if math.prod(map(len, ranges)) * int(actions.n) > 10**8:
        raise RunError(f"a table for {space} would have more than 100 million entries")

    def row_of(obs: Any) -> int:
        row = 0
        for value, values in zip(obs, ranges):
            row = row * len(values) + values.index(int(value))
        return row

    lookup = row_of if isinstance(space, Tuple) else lambda obs: ranges[0].index(int(obs))
    return math.prod(map(len, ranges)), lookup, int(actions.start)


def play_table(q: np.ndarray, envs: TableEnvs, epsilon: float) -> Iterator[tuple[Any, ...]]:
    """The transitions of one episode in each environment, or as many as the guard allows."""
    _, row_of, first_action = table_layout(spaces(envs.args, envs.vector))
    rng, playing = random.Random(envs.seed), [True] * envs.count
    envs.reset()
    for _ in range(envs.guard):
        actions = [first_action + epsilon_greedy(q[row_of(obs)], epsilon, rng) for obs in envs.obs]
        yield from (step for step in envs.step(actions) if playing[step[0]])
        playing = [a and b for a, b in zip(playing, envs.running)]
        if not any(playing):
            break
    envs.running = playing


def table_returns(q: np.ndarray, envs: TableEnvs, greedy: bool, count: int, purpose: str) -> Any:
    """Up to `count` returns, as an endless episode stops the play. `purpose` fixes the starts."""
    envs.seed, returns = seed_globals(envs.args, purpose), list[float]()
    while len(returns) < count and not (returns and any(envs.running)):
        totals = [0.0] * envs.count
        for i, _, _, reward, *_ in play_table(q, envs, 0 if greedy else envs.args.epsilon):
            totals[i] += reward
        returns += totals
    return np.array(returns[:count])


def greedy_return(q: np.ndarray, args: Args, envs: Any = None) -> dict[str, float]:
    """The mean return of the greedy policy over fresh episodes."""
    with open_vector(args, envs, waits=True, most=args.eval_episodes) as vector:
        returns = table_returns(q, TableEnvs(vector, args), True, args.eval_episodes, "evaluation")
    return {"eval_return": returns.mean()}


type Reports = Iterator[tuple[Any, dict[str, Any]]]  # `train` yields the policy and its metrics.


class RunError(Exception):
    """A fault that one line explains. The command line prints it without a traceback."""


def check_flags(args: Args, positive: str, fractions: str = "", at_least_0: str = "") -> None:
    """Refuse a flag that is not among its choices, or is outside the range named for it."""
    ranges = [
        (positive, "above 0 and finite", lambda x: 0 < x <= sys.maxsize),
        (fractions, "from 0 to 1", lambda x: 0 <= x <= 1),
        (f"seed {at_least_0}", "at least 0 and finite", lambda x: 0 <= x <= sys.maxsize),
    ]
    for name, kind in get_type_hints(type(args)).items():
        flag, value = "--" + name.replace("_", "-"), getattr(args, name)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise RunError(f"{flag} must be one of {get_args(kind)}, not {value!r}")
        for names, wanted, holds in ranges:
            if name in names.split() and value is not None and not all(map(holds, np.ravel(value))):
                raise RunError(f"{flag} must be {wanted}, not {value}")


def seed_globals(args: Args, purpose: str) -> int:
    """Seed the global generators, which some environments use. Each purpose has its own seed."""
    random.seed(f"{purpose} {args.seed}")
    seed = random.getrandbits(30)  # Simulators may take no more than a signed 32-bit integer.
    np.random.seed(seed)
    return seed


def load_function(name: str) -> Callable:
    module, _, attribute = name.rpartition(":")
    try:
        is_name = module.partition(".")[0].isidentifier()
        function = getattr(importlib.import_module(module), attribute, None) if is_name else None
    except ModuleNotFoundError as error:
        raise RunError(f"cannot import {name}: {error}") from None
    if not callable(function):
        raise RunError(f"{name} does not name a function, as module:function would")
    return function


def make_env(args: Args) -> gym.Env:
    """One environment, inside its --wrappers."""
    try:
        given = json.loads(args.env_kwargs) if isinstance(args.env_kwargs, str) else args.env_kwargs
        kwargs = {"disable_env_checker": True, **given}
    except ValueError, TypeError:
        raise RunError(f"--env-kwargs must be a JSON object, not {args.env_kwargs}") from None
    wrappers = [load_function(name) for name in args.wrappers]
    try:
        env = gym.make(args.env_id, **kwargs)
    except Exception as error:
        bad_id = isinstance(error, gym.error.Error | ModuleNotFoundError)
        if not (
            bad_id or re.search("keyword argument|`max_episode_steps`|relative import", str(error))
        ):
            raise  # A bug in the environment keeps its traceback.
        raise RunError(f"cannot make {args.env_id}: {error}") from None
    for wrapper in wrappers:
        env = wrapper(env)
    with contextlib.suppress(NotImplementedError):
        if env.observation_space.is_np_flattenable:
            return env
    env.close()
    raise RunError(
        f"observations need a fixed size, unlike {env.observation_space}; see --wrappers"
    )


def spaces(args: Args, envs: Any = None) -> Any:
    """The spaces of one of these environments, or else of one that is made and closed again."""
    if envs is None:
        with make_env(args) as env:
            return env
    observations, actions = envs.single_observation_space, envs.single_action_space
    return SimpleNamespace(observation_space=observations, action_space=actions)


class Member(gym.Wrapper):
    """One environment of a vector. If it `waits`, it idles after an episode until given a seed."""

    def __init__(self, args: Args, index: int, waits: bool) -> None:
        if args.vectorization == "async" and multiprocessing.current_process().daemon:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process.
        seed_globals(args, f"environment {index}")
        super().__init__(make_env(args))
        limit = self.spec and self.spec.max_episode_steps
        self.waits, self.metadata = waits, {**self.metadata, "max_episode_steps": limit}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self.idle = self.waits and seed is None
        if not self.idle:
            self.first, _ = self.env.reset(seed=seed, options=options)
        return self.first, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self.idle:
            return self.first, 0.0, False, False, {}
        obs, reward, term, trunc, _ = self.env.step(action)
        return obs, np.asarray(reward).item(), term, trunc, {}  # A vector is slow to merge infos.


@contextlib.contextmanager
def open_vector(args: Args, given: Any, waits: bool = False, most: Any = None) -> Iterator[Any]:
    """The caller's vector environment, which stays open, or a new one, which is closed again."""
    if given is not None:
        replace(args, num_envs=given.num_envs)  # This checks the other flags against their number.
        mode = gym.vector.AutoresetMode(given.metadata.get("autoreset_mode", "NextStep"))
        if mode != gym.vector.AutoresetMode.NEXT_STEP:
            raise RunError(f"envs must have Gymnasium's default autoreset_mode, not {mode.name}")
        yield given
        return
    kind = gym.vector.AsyncVectorEnv if args.vectorization == "async" else gym.vector.SyncVectorEnv
    members: Any = [partial(Member, args, i, waits) for i in range(args.num_envs)[:most]]
    vector = kind(members, copy=False)
    warnings.filterwarnings("ignore", ".*`close` while waiting")  # Ctrl-C may interrupt a step.
    try:
        yield vector
    finally:
        vector.close(timeout=2)


class TableEnvs:
    """Steps a vector environment, and hands its transitions to a table one at a time."""

    def __init__(self, vector: Any, args: Args) -> None:
        self.vector, self.args, self.count, self.steps = vector, args, vector.num_envs, 0
        self.guard = max(
            100_000, vector.metadata.get("max_episode_steps") or 0
        )  # Steps an episode.
        self.seed = seed_globals(args, "training")
        self.reset()

    def reset(self) -> None:
        self.obs = self.listed(self.vector.reset(seed=self.seed)[0])
        self.seed, self.running = self.seed + self.count, [True] * self.count

    def listed(self, obs: Any) -> list[Any]:
        return list(zip(*(x.tolist() for x in obs))) if isinstance(obs, tuple) else obs.tolist()

    def step(self, actions: list[int]) -> Iterator[tuple[Any, ...]]:
        """Yield (i, s, a, r, s′, term, trunc) for each environment i that did not merely reset."""
        obs, *outcome, _ = self.vector.step(np.array(actions, self.vector.action_space.dtype))
        reward, term, trunc = (x.ravel().tolist() for x in outcome)
        before, real, self.obs = self.obs, self.running, self.listed(obs)
        self.running = [not (a or b) for a, b in zip(term, trunc)]
        for i in itertools.compress(range(self.count), real):
            self.steps += 1
            if not math.isfinite(reward[i]):
                raise RunError(f"the reward is NaN or infinite at step {self.steps}")
            yield i, before[i], actions[i], reward[i], self.obs[i], term[i], trunc[i]


def greedy_is_enough(trial: Callable[[bool, int], np.ndarray], envs: Any, episodes: int) -> bool:
    """Try both ways to act, from the same starts.

    Over a few episodes, sampling must win by two standard errors. Short episodes are cheap, so we
    play many and take the better mean, as a greedy policy may loop from a few rare starts.
    """
    for count in (8, 32):  # The 32 are played only if the first 8 leave a doubt.
        greedy_returns = trial(True, count)
        start = envs.steps  # We measure only the sampled episodes, as a loop would look long.
        gain = np.array([s - g for g, s in zip(greedy_returns, trial(False, count))])
        played = math.ceil(count / len(envs.running)) * len(envs.running)
        if (envs.steps - start) / played < 25:
            many = max(32, 5 * episodes)
            return bool(trial(True, many).mean() >= trial(False, many).mean())
        if not 0 < gain.mean() <= 2 * gain.std() / len(gain) ** 0.5:
            return bool(gain.mean() <= 0)
    return True


def write_whole(path: Path, content: bytes) -> None:
    """Write under another name and then rename, so that a file is never half there."""
    scratch = path.with_suffix(".partial")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    except OSError as error:
        scratch.unlink(missing_ok=True)
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def save_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2, default=str).encode())


def save_table(folder: Path, table: np.ndarray) -> None:
    np.save(content := io.BytesIO(), table)
    write_whole(folder / "table.npy", content.getvalue())


def save_row(file: Any, columns: list[str], metrics: dict[str, Any]) -> None:
    """Add a row to a CSV file. A metric that comes for the first time gets a new column."""
    rows = [{name: x.item() if hasattr(x, "item") else x for name, x in metrics.items()}]
    if not metrics.keys() <= set(columns):
        file.seek(0)
        earlier = csv.DictReader(io.StringIO(file.read().decode()))
        columns[:] = dict.fromkeys([*(earlier.fieldnames or []), *metrics])
        rows = [dict(zip(columns, columns)), *earlier, *rows]
        file.seek(0)
    csv.DictWriter(text := io.StringIO(), columns).writerows(rows)
    try:
        file.write(text.getvalue().encode())
    except OSError as error:
        raise RunError(f"cannot write {file.name}: {error.strerror}") from None


def new_run_folder(script: str, args: Args) -> Path:
    name = "".join(c if c.isalnum() else "-" for c in args.env_id)
    folder = Path(args.run_dir or f"runs/{script}_{name}_{args.seed}_{uuid.uuid4().hex[:8]}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError("it is not empty")
        (folder / "metrics.csv").touch(exist_ok=False)  # Of two runs at once, one gets here first.
    except OSError as error:
        raise RunError(f"cannot use the run folder {folder}: {error}") from None
    write_whole(folder / "script.txt", Path(__file__).read_bytes())
    origin = {"script": script, "file": Path(__file__).name, "stamp": stamp(folder, args)}
    save_json(folder / "config.json", {**origin, "format": 2, "args": vars(args)})
    return folder


def stamp(folder: Path, args: Args) -> str:
    """A mark that no copy of the folder keeps, by which the tools know a run as the user's own."""
    made = (folder / "script.txt").stat()
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{made.st_ino, made.st_ctime_ns, args.env_id}").hex


def follow(script: str, args: Args, reports: Any, total: int, save: Callable) -> tuple[Any, ...]:
    """Run `train` to its end, printing and saving. Returns the policy, its folder and a summary."""
    print(f"{script} on {args.env_id}, seed {args.seed}")
    start, shown, score = time.perf_counter(), -math.inf, ""
    with contextlib.closing(reports), contextlib.ExitStack() as stack:
        policy, metrics = first = next(reports)  # Bad input fails here, before there is a folder.
        folder, columns = new_run_folder(script, args), list[str]()
        file = stack.enter_context(open(folder / "metrics.csv", "r+b", buffering=0))
        try:
            for policy, metrics in itertools.chain([first], reports):
                step, seconds = metrics["step"], metrics.get("seconds", time.perf_counter() - start)
                save_row(file, columns, {**metrics, "seconds": round(seconds, 3)})
                key = next((k for k in ("return", "rms_error", "loss") if k in metrics), "step")
                score = score if metrics[key] != metrics[key] else f"{key} {metrics[key]:.4g}"
                if seconds > shown + min(1 + seconds / 10, 30):
                    shown, left = seconds, seconds * (total - step) / step
                    save(folder, policy)
                    pace = f"{step / seconds:,.0f} steps/s  {left:.0f} s left"
                    print(f"{step / total:4.0%}  {pace}  {score}", flush=True)
        except KeyboardInterrupt:
            sys.exit(f"interrupted at step {metrics['step']}; saved to {folder}")
        finally:
            if not isinstance(sys.exception(), RunError):  # After a NaN, keep the last good one.
                save(folder, policy)
    return policy, folder, {"steps": step, "train_seconds": seconds}


def finish(folder: Path, summary: Any, returns: np.ndarray, greedy: bool, envs: Any) -> None:
    """Write the summary, which marks the run as finished, and print the last line."""
    score = returns.mean()
    save_json(folder / "summary.json", {"eval_return": score, **summary, "greedy": greedy})
    notes = "" if greedy else ", with sampled actions"
    if np.any(envs.running):
        notes += f", cut at {envs.guard:,} steps for want of max_episode_steps"
    print(f"return {score:.5g} over {len(returns)} fresh episodes{notes}; saved to {folder}")


def main(args: Args) -> None:
    q, folder, summary = follow("q_learning", args, train(args), args.total_timesteps, save_table)
    with open_vector(args, None, waits=True, most=args.eval_episodes) as vector:
        envs = TableEnvs(vector, args)
        trial = partial(table_returns, q, envs, purpose="trial")
        greedy = greedy_is_enough(trial, envs, args.eval_episodes)
        returns = table_returns(q, envs, greedy, args.eval_episodes, "evaluation")
    finish(folder, summary, returns, greedy, envs)


if __name__ == "__main__":
    sys.path.append("")  # This lets module:name find a module in the current folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` then saves as Ctrl-C does.
    gc.freeze()  # The garbage collector need not go through the imports again and again.
    try:
        main(tyro.cli(Args))
    except (RunError, gym.error.Error, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
