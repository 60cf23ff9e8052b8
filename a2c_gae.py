# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "numpy>=2", "gymnasium>=1.4", "tyro>=1"]
# ///
"""Batch actor-critic with generalised advantage estimation (A2C with GAE).

A policy gradient in which a learned critic stands in for the far future:
less variance than REINFORCE, for a little bias.

    1. Sample a batch with π.
    2. Value targets y = Â + V(s).
    3. Fit V to y.
    4. Â_t = Σ_l (γλ)ˡ δ_{t+l}, with δ = r + γ(1−term)V(s′) − V(s).
    5. ∇J ≈ mean ∇log π(a|s)·Â.
    6. θ ← θ + α∇J.

    python a2c_gae.py
    python a2c_gae.py --advantage nstep --n-step 5
    python a2c_gae.py --env-id Pendulum-v1 --total-timesteps 500000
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
from torch.distributions import Categorical, Distribution, Independent, Normal


@dataclass
class Args:
    """Train a policy by batch actor-critic."""

    advantage: Literal["gae", "nstep"] = "gae"  # how the advantage is estimated
    gae_lambda: float = 0.95  # 0 trusts the critic, 1 trusts the sampled rewards
    n_step: int = 8  # rewards before the critic takes over, with --advantage nstep
    norm_adv: bool = True  # centre and scale each batch's advantages
    critic_updates: int = 4  # gradient steps on V per batch
    ent_coef: float = 0.0  # weight of the entropy bonus
    gamma: float = 0.99  # discount
    num_envs: int = 16  # copies of the environment
    num_steps: int = 32  # steps per copy in a batch
    learning_rate: float = 3e-3  # Adam's first step size; it decays linearly to 0
    total_timesteps: int = 100_000  # most environment steps to take
    hidden: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: str = "{}"  # keywords for gym.make, as JSON
    seed: int = 1  # the same seed gives the same run on the CPU
    eval_episodes: int = 100  # fresh episodes that score the final policy
    device: Literal["cpu", "cuda"] = "cpu"  # where the networks run
    bfloat16: bool = False  # coarser matrix products: faster for wide networks on a recent CPU
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_flags(
            self,
            fractions="gamma gae_lambda",
            positive="n_step critic_updates num_envs num_steps learning_rate hidden eval_episodes",
        )
        if self.total_timesteps < self.num_envs * self.num_steps:
            raise RunError("--total-timesteps is less than one batch, --num-envs x --num-steps")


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


class Policy(nn.Module):
    """π(a|s): categorical over discrete actions, Gaussian over continuous ones."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.normalize = Normalizer(flatdim(env.observation_space))
        self.to_env = ActionMap(env.action_space)
        self.net = mlp(flatdim(env.observation_space), args.hidden, flatdim(env.action_space))
        self.discrete = isinstance(env.action_space, Discrete)
        if not self.discrete:
            self.log_std = nn.Parameter(torch.full([flatdim(env.action_space)], -0.5))

    def forward(self, obs: Tensor) -> Distribution:
        out = self.net(self.normalize(obs))
        if self.discrete:
            return Categorical(logits=out, validate_args=False)
        return Independent(Normal(out, self.log_std.exp(), validate_args=False), 1)

    @torch.inference_mode()
    def choose(self, obs: np.ndarray, greedy: bool = False) -> np.ndarray:
        """A sample of π, or its mode. Several times faster than going through `forward`."""
        out = self.net(self.normalize(torch.as_tensor(obs, device=self.normalize.mean.device)))
        if not greedy and self.discrete:  # the argmax of logits plus Gumbel noise is a sample
            out -= torch.empty_like(out).exponential_().log()
        elif not greedy:
            out += self.log_std.exp() * torch.randn_like(out)
        return (out.argmax(-1) if self.discrete else out).cpu().numpy()

    def actor(self, greedy: bool = True) -> Callable[[np.ndarray], np.ndarray]:
        """A function from flat float32 observations [N, size] to the environment's actions."""
        return lambda obs: self.to_env(self.choose(obs, greedy))


class Critic(nn.Module):
    """V(s) in reward units. The network's own output is standardised, so any scale suits it."""

    def __init__(self, normalize: Normalizer, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.normalize = normalize
        self.net = mlp(len(normalize.mean), hidden, 1)
        self.targets, self.mean, self.std = Normalizer(1), 0.0, 1.0

    def forward(self, obs: Tensor) -> Tensor:
        return self.mean + self.std * self.net(self.normalize(obs)).squeeze(-1)

    def rescale(self, target: Tensor) -> None:
        """Standardise by all the targets so far, but never centre above the latest ones.

        In strange states a ReLU network exaggerates its output. A negative one deters exploring.
        """
        self.targets.update(target[:, None])
        self.mean = min(self.targets.mean.item(), target.mean().item())
        self.std = self.targets.std.item()

    def loss(self, obs: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(self(obs), target) / self.std**2


class Batch(NamedTuple):
    """Transitions, each field [T, N, ...]: T steps of N copies of the environment."""

    obs: Tensor
    action: Tensor
    next_obs: Tensor  # s′, before any reset
    reward: Tensor
    term: Tensor  # a true ending: nothing follows s′
    trunc: Tensor  # a time limit: s′ still has a value


def collect(policy: Policy, envs: Envs, num_steps: int) -> Batch:
    """Run the policy for `num_steps` more steps in every copy."""
    steps = []
    for _ in range(num_steps):
        obs = envs.restart()
        action = policy.choose(obs)
        steps.append((obs, action, *envs.step(policy.to_env(action))))
    device = policy.normalize.mean.device
    return Batch(*(torch.as_tensor(np.array(field), device=device) for field in zip(*steps)))


def gae(batch: Batch, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Â_t = Σ_l (γλ)ˡ δ_{t+l}, in one backward pass. Everything is [T, N]."""
    # Only a true ending stops the bootstrap, but either kind of ending stops the sum.
    delta = batch.reward + gamma * ~batch.term * next_value - value
    decay = gamma * lam * ~(batch.term | batch.trunc)
    advantage = delta.clone()
    for t in reversed(range(len(delta) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return advantage


def n_step(batch: Batch, value: Tensor, next_value: Tensor, gamma: float, n: int) -> Tensor:
    """Â_t = Σ_{k<n} γᵏ r_{t+k} + γⁿV(s_{t+n}) − V(s_t), cut where the episode or the batch ends."""
    ended = batch.term | batch.trunc
    future = next_value.clone()  # [T, N]: what follows step t is worth this much
    for _ in range(min(n, len(value))):  # each pass looks one step further ahead
        returns = batch.reward + gamma * ~batch.term * future
        future[:-1] = torch.where(ended[:-1], next_value[:-1], returns[1:])
    return returns - value


def standardize(x: Tensor) -> Tensor:
    """Mean 0 and deviation 1. One sample has no spread to measure, and is left as it is."""
    return (x - x.mean()) / (x.std() + 1e-8) if x.numel() > 1 else x


def explained_variance(value: Tensor, target: Tensor) -> float:
    """1 for a critic that predicts its targets, 0 for one that is no better than their mean."""
    return 1 - ((target - value).var(correction=0) / target.var(correction=0)).item()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step, on the optimiser's own parameters only."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def train(args: Args) -> Iterator[tuple[Policy, dict[str, float]]]:
    """Yield the policy and its metrics after each batch."""
    set_up_torch(args)
    envs = Envs(args, args.num_envs)
    policy = Policy(envs.copies[0], args).to(args.device)
    critic = Critic(policy.normalize, args.hidden).to(args.device)
    policy_optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), fused=True)
    batch_size = args.num_envs * args.num_steps

    for step in range(batch_size, args.total_timesteps + 1, batch_size):
        for optimizer in (policy_optimizer, critic_optimizer):
            anneal(optimizer, args.learning_rate, done=(step - batch_size) / args.total_timesteps)

        # 1. Sample a batch with π.
        batch = collect(policy, envs, args.num_steps)
        obs, action = batch.obs.flatten(0, 1), batch.action.flatten(0, 1)

        # 4, 2. Advantages, and value targets. Departure: Â is computed before V is fitted.
        with torch.no_grad():
            value, next_value = critic(batch.obs), critic(batch.next_obs)
        if args.advantage == "gae":
            advantage = gae(batch, value, next_value, args.gamma, args.gae_lambda).flatten()
        else:
            advantage = n_step(batch, value, next_value, args.gamma, args.n_step).flatten()
        target = advantage + value.flatten()
        if args.norm_adv:
            advantage = standardize(advantage)

        # 3. Fit V to y.
        critic.rescale(target)
        for _ in range(args.critic_updates):
            critic_loss = critic.loss(obs, target)
            descend(critic_optimizer, critic_loss)

        # 5, 6. The gradient of this objective is ∇J: ascend it once.
        pi = policy(obs)
        entropy = pi.entropy().mean()
        objective = (pi.log_prob(action) * advantage).mean() + args.ent_coef * entropy
        descend(policy_optimizer, -objective)
        check_finite(step, loss=critic_loss.item() - objective.item())

        policy.normalize.update(obs)  # only now, so that π above is the policy that acted
        metrics = {
            "entropy": entropy.item(),
            "value": value.mean().item(),
            "explained_variance": explained_variance(value.flatten(), target),
        }
        yield policy, {"step": step, **envs.report(), **metrics}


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
    run("a2c_gae", args, train(args), args.total_timesteps, evaluate)


if __name__ == "__main__":
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` saves as Ctrl-C does
    try:
        main(tyro.cli(Args))
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
