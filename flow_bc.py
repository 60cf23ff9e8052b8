# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "numpy>=2", "gymnasium>=1.4", "tyro>=1"]
# ///
"""Behavioural cloning by flow matching.

Learn a velocity field that carries noise to the expert's actions. Where the expert
may go left or right, a sample goes one way; a regression goes down the middle.

    Training:
    1. x₀ ~ N(0, I).
    2. Draw (o, x₁) from D, where x₁ is a chunk of the next k actions.
    3. t ~ U(0, 1).
    4. x_t = t·x₁ + (1−t)·x₀.
    5. Descend ‖v(o, x_t, t) − (x₁ − x₀)‖².

    Acting:
    1. x₀ ~ N(0, I).
    2. For t = 0, Δt, …, 1−Δt: x ← x + v(o, x, t)·Δt.
    3. Return x₁.

    python flow_bc.py
    python flow_bc.py --objective regression
    python flow_bc.py --chunk-size 8 --execute 4
"""

from __future__ import annotations

import csv
import importlib
import itertools
import json
import math
import re
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete, flatdim
from torch import Tensor, nn


@dataclass
class Args:
    """Train a policy by flow matching."""

    demos: str | None = None  # an .npz file of demonstrations
    expert: str | None = None  # a run folder or module:function; by default a scripted expert
    demo_episodes: int = 100  # trajectories to collect from the expert, without --demos
    objective: Literal["flow", "regression"] = "flow"  # regression is the control
    chunk_size: int = 1  # k: actions predicted at once
    execute: int | None = None  # how many of them to take before predicting again; by default all
    euler_steps: int = 10  # steps from noise to action
    num_updates: int = 2500  # gradient steps
    batch_size: int = 256  # chunks per gradient step
    learning_rate: float = 5e-3  # Adam's first step size; it decays linearly to 0
    hidden: tuple[int, ...] = (64, 64, 64)  # widths of the hidden layers
    env_id: str = "Pendulum-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: str = "{}"  # keywords for gym.make, as JSON
    seed: int = 1  # the same seed gives the same run on the CPU
    eval_episodes: int = 100  # fresh episodes that score the final policy
    device: Literal["cpu", "cuda"] = "cpu"  # where the networks run
    bfloat16: bool = False  # coarser matrix products: faster for wide networks on a recent CPU
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_flags(
            self,
            positive="demo_episodes chunk_size execute euler_steps num_updates batch_size"
            " learning_rate hidden eval_episodes",
        )
        if self.execute and self.execute > self.chunk_size:
            raise RunError("--execute must be at most --chunk-size")
        if self.demos and self.expert:
            raise RunError("give --demos or --expert, not both")


def mlp(
    inputs: int, hidden: tuple[int, ...], outputs: int, layer_norm: bool = False
) -> nn.Sequential:
    """A ReLU network whose outputs start near zero."""
    sizes = [inputs, *hidden]
    net = nn.Sequential()
    for fan_in, fan_out in itertools.pairwise(sizes):
        norm = [nn.LayerNorm(fan_out)] if layer_norm else []
        net.extend([nn.Linear(fan_in, fan_out), *norm, nn.ReLU(inplace=True)])
    last = nn.Linear(sizes[-1], outputs)
    nn.init.normal_(last.weight, std=1e-3)
    nn.init.zeros_(last.bias)
    return net.append(last)


class Normalizer(nn.Module):
    """Standardises each column by the mean and deviation of all the rows given to `update`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.tensor(0))
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))

    def update(self, rows: Tensor) -> None:
        var, mean = torch.var_mean(rows, dim=0, correction=0)
        self.count.add_(len(rows))
        share, shift = len(rows) / self.count.item(), mean - self.mean
        self.mean.add_(share * shift)
        self.var.add_(share * (var - self.var + (1 - share) * shift**2))
        self.std.copy_(torch.where(self.var > 1e-12, self.var.sqrt(), 1))  # 1 if constant

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)


class FlowPolicy(nn.Module):
    """v(o, x, t). Departures: the slides' v sees no observation, and x is standardised."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        if not isinstance(env.action_space, Box):
            raise RunError(f"flow matching needs a Box of actions, not {env.action_space}")
        self.args, self.size = args, args.chunk_size * flatdim(env.action_space)
        self.normalize = Normalizer(flatdim(env.observation_space))
        self.scale = Normalizer(flatdim(env.action_space))
        self.to_env = ActionMap(env.action_space)
        self.velocity = mlp(flatdim(env.observation_space) + self.size + 1, args.hidden, self.size)

    def forward(self, obs: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return self.velocity(torch.cat([self.normalize(obs), x, t], dim=1))

    @torch.no_grad()
    def plan(self, obs: np.ndarray) -> np.ndarray:
        """A sampled chunk [k, N, actions] for each observation."""
        o = torch.as_tensor(obs, device=self.scale.mean.device)
        if self.args.objective == "flow":
            x0 = torch.randn(len(o), self.size, device=o.device)
            x = integrate(self, o, x0, self.args.euler_steps)
        else:
            x = predict(self, o)
        x = x.view(len(o), self.args.chunk_size, -1).transpose(0, 1)
        return (self.scale.mean + self.scale.std * x).cpu().numpy()

    def actor(self, greedy: bool = True) -> Callable[[np.ndarray], np.ndarray]:
        """A function from observations to sampled actions. Take a new one at each reset."""
        queue: list[np.ndarray] = []

        def act(obs: np.ndarray) -> np.ndarray:
            if not queue:
                queue.extend(self.plan(obs)[: self.args.execute])
            return self.to_env(queue.pop(0))

        return act


class Demos(NamedTuple):
    """Episodes laid end to end. A row is an observation and the action taken on seeing it."""

    obs: np.ndarray  # [M, size], flat float32
    action: np.ndarray  # [M, ...], in the environment's units
    end: np.ndarray | None = None  # [M], true on an episode's last row


def chunk_rows(first: Tensor, last_rows: Tensor, k: int) -> Tensor:
    """The rows [B, k] of the chunks that begin at `first`. An episode's last action repeats."""
    last = last_rows[torch.searchsorted(last_rows, first)]
    return torch.minimum(first[:, None] + torch.arange(k, device=first.device), last[:, None])


def flow_loss(v: Callable[..., Tensor], obs: Tensor, x1: Tensor) -> Tensor:
    """Training steps 1 and 3 to 5, for chunks x₁ [B, size]."""
    x0 = torch.randn_like(x1)  # 1.
    t = torch.rand(len(x1), 1, device=x1.device)  # 3. One per sample.
    xt = t * x1 + (1 - t) * x0  # 4.
    return nn.functional.mse_loss(v(obs, xt, t), x1 - x0)  # 5.


def integrate(v: Callable[..., Tensor], obs: Tensor, x: Tensor, steps: int) -> Tensor:
    """Acting: Euler's method, from the noise x₀ at t = 0 to the chunk x₁."""
    for i in range(steps):
        x = x + v(obs, x, x.new_full([len(x), 1], i / steps)) / steps
    return x


def predict(policy: FlowPolicy, obs: Tensor) -> Tensor:
    """The control: the same network, with neither noise nor time, outputs the chunk itself."""
    return policy(obs, obs.new_zeros(len(obs), policy.size), obs.new_zeros(len(obs), 1))


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step, on the optimiser's own parameters only."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def train(args: Args, demos: Demos) -> Iterator[tuple[FlowPolicy, dict[str, float]]]:
    """Yield the policy and its loss every 100 gradient steps."""
    set_up_torch(args)
    policy = FlowPolicy(make_env(args), args).to(args.device)
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    last_rows = torch.as_tensor(episode_ends(demos, needed=args.chunk_size > 1), device=args.device)
    obs = torch.as_tensor(demos.obs, device=args.device)
    action = torch.as_tensor(from_env(policy.to_env, demos.action), device=args.device)
    policy.normalize.update(obs)
    policy.scale.update(action)
    action = (action - policy.scale.mean) / policy.scale.std

    for step in range(1, args.num_updates + 1):
        anneal(optimizer, args.learning_rate, done=(step - 1) / args.num_updates)

        # 2. Draw (o, x₁) from D.
        i = torch.randint(len(obs), [args.batch_size], device=args.device)
        o, x1 = obs[i], action[chunk_rows(i, last_rows, args.chunk_size)].flatten(1)

        # 1, 3, 4, 5. Descend the error of the velocity at a random point between noise and x₁.
        if args.objective == "flow":
            loss = flow_loss(policy, o, x1)
        else:
            loss = nn.functional.mse_loss(predict(policy, o), x1)
        descend(optimizer, loss)

        if step % 100 == 0 or step == args.num_updates:
            check_finite(step, loss=loss.item())
            yield policy, {"step": step, "loss": loss.item()}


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


def check_finite(step: int, **values: Any) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            cause = "training diverged: " if name in ("loss", "action") else ""
            raise RunError(f"{cause}the {name} is NaN or infinite at step {step}")


def set_up_torch(args: Args) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise RunError("--device cuda: this torch finds no CUDA device")
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # networks this small lose time to threads
    torch.set_float32_matmul_precision("medium" if args.bfloat16 else "highest")


def anneal(optimizer: torch.optim.Optimizer, rate: float, done: float) -> None:
    """Decay the learning rate linearly, as the share of the run that is `done` goes to 1."""
    optimizer.param_groups[0]["lr"] = rate * (1 - done)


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


class ActionMap(nn.Module):
    """Turns the network's action, an index or a vector around [-1, 1], into a legal one."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        if isinstance(space, Discrete):
            low, high = np.array(space.start), np.array(space.start + space.n - 1)
            self.center, self.radius = low, np.array(1)
        elif isinstance(space, Box) and space.low.dtype.kind == "f":
            low, high = space.low, space.high
            bounded = np.maximum(abs(low), abs(high)) < np.float32(1e30)
            self.center = (np.where(bounded, high, 1) + np.where(bounded, low, -1)) / 2
            self.radius = np.where(bounded, high, 1) - self.center
        else:
            raise RunError(f"actions must be Discrete or a Box of floats, not {space}")
        self.bounds = low, high  # for speed; the buffers below put them into policy.pt
        self.low, self.high = nn.Buffer(torch.tensor(low)), nn.Buffer(torch.tensor(high))

    def forward(self, action: np.ndarray) -> np.ndarray:
        low, high = self.bounds
        action = self.center + self.radius * action.reshape(-1, *low.shape)
        return np.minimum(np.maximum(action, low), high).astype(low.dtype)


def from_env(to_env: ActionMap, action: np.ndarray) -> np.ndarray:
    """The inverse of `to_env`. An action beyond the bounds counts as the bound."""
    action = action.clip(*to_env.bounds) - to_env.center
    if to_env.center.dtype.kind != "f":
        return action.astype(np.int64)
    action = action / np.where(to_env.radius > 0, to_env.radius, 1)
    return action.reshape(len(action), -1).astype(np.float32)


class Envs:
    """Copies of the environment, stepped together. A copy that ends waits for `restart`."""

    def __init__(self, args: Args, count: int, stream: int = 0) -> None:
        self.copies = [make_env(args) for _ in range(count)]
        space = self.copies[0].observation_space
        if not (isinstance(space, Box) and len(space.shape) == 1):
            self.copies = [gym.wrappers.FlattenObservation(env) for env in self.copies]
        seeds = np.random.SeedSequence([args.seed, stream]).generate_state(count)
        self.seeds = dict(enumerate(seeds.tolist()))  # each serves its copy's first reset
        self.obs = np.zeros((count, flatdim(space)), np.float32)
        self.running = [False] * count
        self.returns = np.zeros(count)  # of each copy's latest episode
        self.finished: list[float] = []  # returns since the last report
        self.steps = 0

    def restart(self) -> np.ndarray:
        """Reset the copies that have ended, and return every copy's observation."""
        if not all(self.running):
            for i, env in enumerate(self.copies):
                if not self.running[i]:
                    self.obs[i], _ = env.reset(seed=self.seeds.pop(i, None))
                    self.running[i], self.returns[i] = True, 0
            check_finite(self.steps, observation=self.obs)
        return self.obs.copy()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Step the running copies, and return s′, r, term and trunc. The others get r = 0."""
        check_finite(self.steps, action=action)
        self.steps += sum(self.running)
        reward = np.zeros(len(action), np.float32)
        term, trunc = np.zeros(len(action), bool), np.zeros(len(action), bool)
        for i, env in enumerate(self.copies):
            if self.running[i]:
                self.obs[i], reward[i], term[i], trunc[i], _ = env.step(action[i])
                if term[i] or trunc[i]:
                    self.running[i] = False
                    self.finished.append(float(self.returns[i] + reward[i]))
        self.returns += reward
        check_finite(self.steps, observation=self.obs, reward=reward)
        return self.obs.copy(), reward, term, trunc

    def report(self) -> dict[str, float]:
        """The number and the mean return of the episodes that ended since the last report."""
        returns, self.finished = self.finished, []
        mean = sum(returns) / len(returns) if returns else math.nan
        return {"episodes": len(returns), "return": mean}


def play(act: Callable[[np.ndarray], np.ndarray], envs: Envs) -> Demos:
    """One whole episode from each copy."""
    steps, obs = [], envs.restart()
    while any(envs.running):
        action, alive = act(obs), envs.running.copy()
        next_obs, _, term, trunc = envs.step(action.copy())
        steps.append((obs, action, term | trunc, alive))
        obs = next_obs
    *fields, real = (np.array(field).swapaxes(0, 1) for field in zip(*steps))
    return Demos(*(field[real] for field in fields))


def as_actions(values: Any, count: int, space: Any, source: str) -> np.ndarray:
    """`count` actions in the space's own shape, or an error that names their source."""
    array = np.atleast_1d(values)
    if array.dtype.kind in "biuf" and len(array) == count == array.size / math.prod(space.shape):
        array = array.reshape(count, *space.shape).astype(np.float64)
        legal = np.isfinite(array)
        if isinstance(space, Discrete):
            legal = np.isin(array - space.start, range(space.n))
        if legal.all():
            return array.astype(space.dtype)
    raise RunError(f"{source}: the actions, of shape {array.shape}, are not {count} from {space}")


def load_demos(path: str, env: gym.Env) -> Demos:
    try:
        with np.load(path, allow_pickle=False) as file:
            obs, action = np.asarray(file["observations"], np.float32, order="C"), file["actions"]
            flags = [file[key].ravel() for key in ("terminals", "timeouts") if key in file]
        obs = obs.reshape(len(obs), obs[0].size)
    except Exception as error:  # numpy has many ways to reject a file
        reason = "it is empty" if isinstance(error, IndexError) else error
        raise RunError(f"cannot read observations and actions from {path}: {reason}") from None
    if any(len(flag) != len(obs) or (flag != flag.astype(bool)).any() for flag in flags):
        raise RunError(f"{path}: terminals and timeouts must each be {len(obs)} zeros and ones")
    space = env.observation_space
    if obs.shape[1] != flatdim(space) and isinstance(space, Discrete):  # indices, not one-hot rows
        one_hot = obs[:, :1] == np.arange(space.start, space.start + space.n)
        obs = one_hot.astype(np.float32) if one_hot.sum() == obs.size else obs
    if obs.shape[1] != flatdim(space) or not np.isfinite(obs).all():
        wanted = f"finite rows of {flatdim(space)} numbers"
        raise RunError(f"{path}: the observations, of shape {obs.shape}, are not {wanted}")
    action = as_actions(action, len(obs), env.action_space, path)
    return Demos(obs, action, np.any(flags, axis=0) if len(flags) == 2 else None)


def episode_ends(demos: Demos, needed: bool = True) -> np.ndarray:
    """The last row of each episode. The data's own last row counts, in case it was cut short."""
    if demos.end is None and needed:
        raise RunError("the demonstrations need both terminals and timeouts, one flag per step")
    ends = [] if demos.end is None else np.flatnonzero(demos.end[:-1]).tolist()
    return np.array([*ends, len(demos.obs) - 1])


def load_run(folder: Path, env: gym.Env) -> Callable[[np.ndarray], np.ndarray]:
    """The greedy policy of a run folder. The feed-forward scripts all save the same layout."""
    to_env, normalize = ActionMap(env.action_space), Normalizer(flatdim(env.observation_space))
    try:
        saved = torch.load(folder / "policy.pt", weights_only=True)
        *hidden, outputs = (len(w) for k, w in saved.items() if "weight" in k and w.dim() == 2)
        net = mlp(len(normalize.mean), tuple(hidden), outputs, layer_norm="net.1.weight" in saved)
        policy = nn.ModuleDict({"normalize": normalize, "net": net})
        policy.load_state_dict({key: saved[key] for key in policy.state_dict()})
        assert saved["to_env.low"].equal(to_env.low) and saved["to_env.high"].equal(to_env.high)
    except Exception as error:  # torch has many ways to reject a file
        wanted = "a feed-forward policy for this environment's spaces"
        raise RunError(f"{folder / 'policy.pt'} is not {wanted} ({type(error).__name__})") from None

    @torch.no_grad()
    def act(obs: np.ndarray) -> np.ndarray:
        out = net(normalize(torch.as_tensor(obs)))[:, : flatdim(env.action_space)]
        if isinstance(env.action_space, Discrete):
            return to_env(out.argmax(-1).numpy())
        return to_env((out.tanh() if "squashed" in saved else out).numpy())

    return act


def cartpole_expert(obs: np.ndarray) -> int:
    """Push the cart under the pole, leaning it gently toward the middle."""
    position, velocity, angle, spin = obs.tolist()
    return int(0.1 * position + 0.3 * velocity + 5 * angle + spin > 0)


def pendulum_expert(obs: np.ndarray) -> float:
    """Pump in the energy that it takes to stand upright, and balance once near the top."""
    cos, sin, spin = obs.tolist()
    if cos > 0.85:
        return -10 * sin - 2 * spin
    return (15 * (1 - cos) - spin**2 / 2) * spin


def load_expert(args: Args) -> Callable[[np.ndarray], np.ndarray]:
    """--expert, as a function from flat observations [N, size] to legal actions."""
    env = make_env(args)
    name, bounds = args.expert or "the scripted expert", ActionMap(env.action_space).bounds
    scripted = {"CartPole-v1": cartpole_expert, "Pendulum-v1": pendulum_expert}
    function: Any = scripted.get(args.env_id)
    if args.expert and Path(args.expert).is_dir():
        return load_run(Path(args.expert), env)
    if args.expert:
        module, _, attribute = args.expert.rpartition(":")
        try:
            function = getattr(importlib.import_module(module), attribute, None) if module else None
        except ModuleNotFoundError as error:
            raise RunError(f"cannot import --expert {name}: {error}") from None
    if not callable(function):
        raise RunError(
            f"{args.env_id} needs --expert, a run folder or module:function, not {args.expert}"
        )

    def act(obs: np.ndarray) -> np.ndarray:
        raw = (gym.spaces.unflatten(env.observation_space, row) for row in obs.copy())
        actions = [np.array(function(o)) for o in raw]
        return as_actions(actions, len(obs), env.action_space, name).clip(*bounds)

    return act


def get_demos(args: Args) -> Demos:
    """The --demos file or, without one, fresh episodes of the expert."""
    if args.demos:
        return load_demos(args.demos, make_env(args))
    return play(load_expert(args), Envs(args, args.demo_episodes, stream=2))


def evaluate(policy: Any, args: Args, greedy: bool = True) -> np.ndarray:
    """The returns of fresh episodes. Training's environments and random numbers are untouched."""
    envs, act = Envs(args, args.eval_episodes, stream=1), policy.actor(greedy)
    obs = envs.restart()
    with torch.random.fork_rng(devices=[0] if args.device == "cuda" else []):
        while any(envs.running):
            obs, *_ = envs.step(act(obs))
    return envs.returns


def save(path: Path, content: dict[str, Any]) -> None:
    """Write JSON or tensors under another name and then rename, so a file is never half there."""
    partial = path.with_suffix(".partial")
    if path.suffix == ".json":
        partial.write_text(json.dumps(content, indent=2))
    else:
        torch.save({name: tensor.cpu() for name, tensor in content.items()}, partial)
    partial.replace(path)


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


def run(script: str, args: Args, reports: Iterator[Any], total: int, judge: Callable) -> None:
    """Follow `train` to its end, printing and saving, and then `judge` the final policy."""
    limit = getattr(make_env(args).spec, "max_episode_steps", None)
    print(f"{script} on {args.env_id}, seed {args.seed}, episodes of at most {limit} steps")
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports a lot: keep it off the clock
    start, shown, score = time.perf_counter(), -math.inf, ""
    policy, metrics = first = next(reports)  # bad input fails here, before there is a folder
    folder = new_run_folder(script, args)
    save(folder / "config.json", {"script": script, "format": 1, "args": asdict(args)})
    try:
        with open(folder / "metrics.csv", "w", newline="", buffering=1) as file:
            table = csv.DictWriter(file, [*metrics, "seconds"])
            table.writeheader()
            for policy, metrics in itertools.chain([first], reports):
                step, seconds = metrics["step"], time.perf_counter() - start
                table.writerow({**metrics, "seconds": round(seconds, 3)})
                key = "return" if "return" in metrics else "loss"
                score = score if math.isnan(metrics[key]) else f"{key} {metrics[key]:.4g}"
                if seconds > shown + min(1 + seconds / 10, 30):
                    shown, left = seconds, seconds * (total - step) / step
                    save(folder / "policy.pt", policy.state_dict())
                    pace = f"{step / seconds:,.0f} steps/s  {left:.0f} s left"
                    print(f"{step / total:4.0%}  {pace}  {score}", flush=True)
    except KeyboardInterrupt:
        sys.exit(f"interrupted at step {metrics['step']}; saved to {folder}")
    finally:
        if not isinstance(sys.exception(), RunError):  # after a NaN, keep the last good policy
            save(folder / "policy.pt", policy.state_dict())
    result = float(judge(policy, args).mean())
    save(folder / "summary.json", {"eval_return": result, "steps": step, "train_seconds": seconds})
    print(f"return {result:.5g} over {args.eval_episodes} fresh episodes; saved to {folder}")


def main(args: Args) -> None:
    run("flow_bc", args, train(args, get_demos(args)), args.num_updates, evaluate)


if __name__ == "__main__":
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` saves as Ctrl-C does
    try:
        main(tyro.cli(Args))
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
