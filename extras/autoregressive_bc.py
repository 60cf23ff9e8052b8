# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "numpy>=2", "gymnasium>=1.4", "tyro>=1"]
# ///
"""Behavioural cloning with autoregressive discretisation.

Bins can hold any number of modes. Choosing one dimension after another keeps
the modes apart, without a bin for every combination.

    1. Bin each action dimension.
    2. Maximise Σ_k log p(a_k | s, a_<k), given the expert's earlier bins.
    3. To act, sample each a_k given the bins sampled before it.

    python extras/autoregressive_bc.py
    python extras/autoregressive_bc.py --env-id Hopper-v5 --demos demos.npz --no-autoregressive
"""

from __future__ import annotations

import csv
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
from torch.distributions import Categorical


@dataclass
class Args:
    """Train a policy over binned actions by behavioural cloning."""

    demos: str | None = None  # an .npz file; by default a scripted expert plays Pendulum
    bins: int = 21  # per action dimension, evenly spaced from bound to bound
    autoregressive: bool = True  # the control samples the dimensions independently
    num_updates: int = 4000  # gradient steps
    batch_size: int = 256  # pairs per gradient step
    learning_rate: float = 1e-2  # Adam's first step size; it decays linearly to 0
    hidden: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    env_id: str = "Pendulum-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: str = "{}"  # keywords for gym.make, as JSON
    seed: int = 1  # the same seed gives the same run on the CPU
    eval_episodes: int = 100  # fresh episodes that score the final policy
    device: Literal["cpu", "cuda"] = "cpu"  # where the networks run
    bfloat16: bool = False  # coarser matrix products: faster for wide networks on a recent CPU
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_flags(self, positive="num_updates batch_size learning_rate hidden eval_episodes")
        if self.bins < 2:
            raise RunError("--bins must be 2 or more")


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


class BinnedPolicy(nn.Module):
    """π(a|s) = Π_k p(a_k | s, a_<k), with a network for each factor."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        space, size = env.action_space, flatdim(env.observation_space)
        if not isinstance(space, Box) or np.abs([space.low, space.high]).max() >= np.float32(1e30):
            raise RunError(f"bins need a Box of actions with finite bounds, not {space}")
        self.normalize, self.to_env = Normalizer(size), ActionMap(space)
        self.centers = nn.Buffer(torch.linspace(-1, 1, args.bins))
        self.sees = [k if args.autoregressive else 0 for k in range(flatdim(space))]
        self.factors = nn.ModuleList(mlp(size + k, args.hidden, args.bins) for k in self.sees)

    def forward(self, obs: Tensor, bins: Tensor, k: int) -> Tensor:
        """The logits [B, bins] of dimension k. Of `bins` [B, actions] it sees only earlier ones."""
        earlier = self.centers[bins[:, : self.sees[k]]]
        return self.factors[k](torch.cat([self.normalize(obs), earlier], dim=1))

    @torch.inference_mode()
    def choose(self, obs: np.ndarray) -> np.ndarray:
        """3. Sample each dimension given the ones before it."""
        o = torch.as_tensor(obs, device=self.centers.device)
        bins = o.new_zeros(len(o), len(self.factors), dtype=torch.long)
        for k in range(len(self.factors)):
            bins[:, k] = Categorical(logits=self(o, bins, k)).sample()
        return self.centers[bins].cpu().numpy()

    def actor(self, greedy: bool = True) -> Callable[[np.ndarray], np.ndarray]:
        """A function from observations to actions, which are always sampled."""
        return lambda obs: self.to_env(self.choose(obs))


class Demos(NamedTuple):
    """Episodes laid end to end. A row is an observation and the action taken on seeing it."""

    obs: np.ndarray  # [M, size], flat float32
    action: np.ndarray  # [M, ...], in the environment's units
    end: np.ndarray | None = None  # [M], true on an episode's last row


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step, on the optimiser's own parameters only."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def train(args: Args, demos: Demos) -> Iterator[tuple[BinnedPolicy, dict[str, float]]]:
    """Yield the policy and its loss every 100 gradient steps."""
    set_up_torch(args)
    policy = BinnedPolicy(make_env(args), args).to(args.device)
    optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    obs = torch.as_tensor(demos.obs, device=args.device)
    policy.normalize.update(obs)

    # 1. Bin each action dimension: take the nearest centre.
    action = torch.as_tensor(from_env(policy.to_env, demos.action), device=args.device)
    bins = ((action + 1) / 2 * (args.bins - 1)).round().long()

    for step in range(1, args.num_updates + 1):
        anneal(optimizer, args.learning_rate, done=(step - 1) / args.num_updates)

        # 2. Maximise Σ_k log p(a_k | s, a_<k), given the true earlier bins.
        i = torch.randint(len(obs), [args.batch_size], device=args.device)
        logits = [policy(obs[i], bins[i], k) for k in range(bins.shape[1])]
        loss = nn.functional.cross_entropy(torch.cat(logits), bins[i].T.flatten())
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


def pendulum_expert(obs: np.ndarray) -> float:
    """Pump in the energy that it takes to stand upright, and balance once near the top."""
    cos, sin, spin = obs.tolist()
    if cos > 0.85:
        return -10 * sin - 2 * spin
    return (15 * (1 - cos) - spin**2 / 2) * spin


def pendulum_demos(args: Args) -> Demos:
    if args.env_id != "Pendulum-v1":
        raise RunError(f"{args.env_id} needs --demos: the scripted expert plays Pendulum-v1")
    envs = Envs(args, 100, stream=2)
    return play(lambda obs: np.clip([[pendulum_expert(o)] for o in obs], -2, 2), envs)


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
    demos = load_demos(args.demos, make_env(args)) if args.demos else pendulum_demos(args)
    run("autoregressive_bc", args, train(args, demos), args.num_updates, evaluate)


if __name__ == "__main__":
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` saves as Ctrl-C does
    try:
        main(tyro.cli(Args))
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
