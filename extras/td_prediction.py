# /// script
# requires-python = ">=3.14"
# dependencies = ["numpy>=2.6", "gymnasium>=1.4", "tyro>=1.0.17"]
# ///
"""Temporal-difference prediction: the value V of the uniformly random policy.

Move V(s) toward n real rewards plus its own guess of the rest. n = 1 is TD(0), and an n beyond the
episode's length is Monte Carlo. Below, γ is the discount, α the step size, and term is 1 only at a
true ending. The result is compared with the exact solution of the Bellman equations.

    1. Act, and get r and s′.
    2. For the state n steps back, G⁽ⁿ⁾ = Σ_{k<n} γᵏ r_{t+k} + γⁿ(1−term)V(s_{t+n}).
    3. V(s_t) ← V(s_t) + α(G⁽ⁿ⁾ − V(s_t)).

    python extras/td_prediction.py
    python extras/td_prediction.py --n-step 1000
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
from collections import deque
from collections.abc import Callable, Iterator, Reversible
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import tyro


@dataclass
class Args:
    """Estimate the random policy's values by n-step TD, on a task with a transition table."""

    n_step: int = 1  # n: rewards in the target before it bootstraps
    gamma: float = 0.99  # discount
    learning_rate: float = 0.02  # alpha at first
    anneal_lr: bool = True  # decay alpha linearly to 0
    total_timesteps: int = 120_000  # most environment steps to take
    num_envs: int = 16  # environments that run side by side and share the table
    env_id: str = "FrozenLake-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: Any = "{}"  # keywords for gym.make, as JSON; in Python a dict serves too
    wrappers: tuple[str, ...] = ()  # module:callable names, which wrap each environment in turn
    vectorization: Literal["sync", "async"] = "sync"  # async gives each environment a process
    seed: int = 1  # the same seed gives the same run
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_args(self)


def train(args: Args, envs: Any = None) -> Reports:
    """Yield the table V [states] and its error: after an episode, and at most every 0.1%."""
    rng, exact = random.Random(args.seed), exact_values(args)
    values, episodes, reported = np.zeros(len(exact)), 0, 0
    with open_vector(args, envs) as vector:
        envs, choices = TableEnvs(vector, args), range(vector.single_action_space.n)
        # Each environment has a queue of the states, with their rewards, that await an update.
        queues = [deque[tuple[int, float]]() for _ in range(envs.count)]

        while envs.steps + envs.count <= args.total_timesteps:
            alpha = args.learning_rate * (1 - args.anneal_lr * envs.steps / args.total_timesteps)

            # 1. Act, and get r and s′.
            for i, s, _, r, next_s, term, trunc in envs.step(rng.choices(choices, k=envs.count)):
                queue, episodes = queues[i], episodes + (term or trunc)
                queue.append((s, r))

                # We update the state n steps back or, when the episode ends, all that wait.
                while len(queue) == args.n_step or queue and (term or trunc):
                    # 2. G⁽ⁿ⁾ = Σ_{k<n} γᵏ r_{t+k} + γⁿ(1−term)V(s_{t+n}).
                    G = n_step_return(queue, (1 - term) * values.item(next_s), args.gamma)

                    # 3. V(s_t) ← V(s_t) + α(G⁽ⁿ⁾ − V(s_t)).
                    s, _ = queue.popleft()
                    values[s] += alpha * (G - values.item(s))

            is_due = not all(envs.running) and envs.steps - reported >= args.total_timesteps / 1000
            if is_due or envs.steps + envs.count > args.total_timesteps:
                error = rms_error(values, exact)
                yield values, {"step": envs.steps, "episodes": episodes, "rms_error": error}
                episodes, reported = 0, envs.steps


def n_step_return(steps: Reversible[tuple[int, float]], bootstrap: float, gamma: float) -> float:
    """Σ_k γᵏ r_k + γⁿ·bootstrap, for n steps (s, r)."""
    for _, reward in reversed(steps):
        bootstrap = reward + gamma * bootstrap
    return bootstrap


def exact_values(args: Args) -> np.ndarray:
    """Solve V = r + γPV for the random policy. States that no episode acts in get NaN."""
    task = spaces(args).unwrapped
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
    system = np.eye(reached.sum()) - args.gamma * p[reached][:, reached]
    if np.linalg.cond(system) > 1e12:
        raise RunError("some episodes never end, so --gamma must be below 1")
    values = np.full(size, np.nan)
    values[reached] = np.linalg.solve(system, r[reached])
    return values


# ------------------------- Plumbing: nothing below this line is on a slide ------------------------


def check_args(args: Args) -> None:
    check_flags(args, "n_step learning_rate num_envs", fractions="gamma learning_rate")
    if args.total_timesteps < args.num_envs:
        raise RunError("--total-timesteps is less than one step of each of --num-envs")


def rms_error(values: np.ndarray, exact: np.ndarray) -> float:
    return math.sqrt(np.nanmean((values - exact) ** 2))


def final_error(values: np.ndarray, args: Args) -> dict[str, float]:
    """The error, and for scale that of the all-zero table which training starts from."""
    exact = exact_values(args)
    return {"rms_error": rms_error(values, exact), "initial_error": rms_error(0 * values, exact)}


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


def main(args: Args) -> None:
    v, folder, summary = follow(
        "td_prediction", args, train(args), args.total_timesteps, save_table
    )
    errors = final_error(v, args)
    save_json(folder / "summary.json", errors | summary)
    print(*(f"{key} {value:.4g};" for key, value in errors.items()), f"saved to {folder}")


if __name__ == "__main__":
    sys.path.append("")  # This lets module:name find a module in the current folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` then saves as Ctrl-C does.
    gc.freeze()  # The garbage collector need not go through the imports again and again.
    try:
        main(tyro.cli(Args))
    except (RunError, gym.error.Error, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
