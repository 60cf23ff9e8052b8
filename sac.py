# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "numpy>=2", "gymnasium>=1.4", "tyro>=1"]
# ///
"""Soft actor-critic (SAC).

Learn Q from a replay buffer, and move the policy uphill on Q
by differentiating through the sampled action.

    1. Act, and store the transition.
    2. Sample a batch; y = r + γ(1−term)·Q(s′, a′), with a′ ~ π(·|s′).
    3. Descend (Q(s, a) − y)².
    4. ∇J ≈ mean ∇Q(s, μ(s) + σ(s)·ε), with ε ~ N(0, I).
    5. θ ← θ + α∇J.

SAC adds −α log π to Q in steps 2 and 4, and tunes this temperature α. It takes the smaller
of two critics, averages them over time for the target, and squashes actions with tanh.

    python sac.py
    python sac.py --no-autotune --alpha 0 --num-critics 1 --tau 1
    python sac.py --estimator log-derivative
"""

from __future__ import annotations

import copy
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
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete, flatdim
from torch import Tensor, nn


@dataclass
class Args:
    """Train a policy by soft actor-critic."""

    alpha: float = 0.2  # the temperature, or where its tuning starts
    autotune: bool = True  # tune it toward an entropy of -1 per action dimension
    num_critics: int = 2  # the smallest of their values is used
    tau: float = 0.05  # how far the target critics move toward the critics in each update
    estimator: Literal["reparameterized", "log-derivative"] = "reparameterized"  # of step 4
    value_scale: float = 10.0  # Q is this times a network's output, as returns are seldom near 1
    gamma: float = 0.99  # discount
    buffer_size: int = 1_000_000  # most transitions to keep
    batch_size: int = 128  # transitions per update
    learning_starts: int = 500  # environment steps before the first update
    train_frequency: int = 4  # environment steps per update
    num_envs: int = 8  # copies of the environment
    learning_rate: float = 5e-3  # Adam's first step size; it decays linearly to 0
    total_timesteps: int = 7000  # most environment steps to take
    hidden: tuple[int, ...] = (64, 64)  # widths of the hidden layers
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
            fractions="gamma tau",
            positive="num_critics tau value_scale buffer_size batch_size train_frequency num_envs"
            " learning_rate hidden eval_episodes",
        )
        if self.autotune and self.alpha == 0:
            raise RunError("--alpha 0 cannot be tuned: add --no-autotune")
        steps = self.total_timesteps - self.total_timesteps % self.num_envs
        if steps - steps % self.train_frequency <= self.learning_starts:
            raise RunError("--total-timesteps leaves no update after --learning-starts")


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


class SquashedPolicy(nn.Module):
    """π(a|s): a = tanh(u), with u ~ N(μ(s), σ(s)²)."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        space = env.action_space
        if not isinstance(space, Box) or np.abs([space.low, space.high]).max() >= np.float32(1e30):
            raise RunError(f"SAC needs a Box of actions with finite bounds, not {space}")
        self.normalize = Normalizer(flatdim(env.observation_space))
        self.to_env = ActionMap(space)
        self.net = mlp(flatdim(env.observation_space), args.hidden, 2 * flatdim(space))
        self.squashed = nn.Buffer(torch.tensor(True))  # tells readers of policy.pt about the tanh

    def forward(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ, each [B, actions], for observations that are already normalised."""
        mean, log_std = self.net(s).chunk(2, dim=-1)
        return mean, log_std.clamp(-10, 2).exp()

    @torch.inference_mode()
    def choose(self, obs: np.ndarray, greedy: bool = False) -> np.ndarray:
        mean, std = self(self.normalize(torch.as_tensor(obs, device=self.normalize.mean.device)))
        return (mean if greedy else mean + std * torch.randn_like(mean)).tanh().cpu().numpy()

    def actor(self, greedy: bool = True) -> Callable[[np.ndarray], np.ndarray]:
        """A function from flat float32 observations [N, size] to the environment's actions."""
        return lambda obs: self.to_env(self.choose(obs, greedy))


class Critics(nn.Module):
    """Several ReLU networks Q(s, a), stacked so that one batched product runs a layer of all."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.layers, count, self.scale = [], args.num_critics, args.value_scale
        for i, (fan_in, fan_out) in enumerate(itertools.pairwise([inputs, *args.hidden, 1])):
            bound = fan_in**-0.5  # as in nn.Linear
            weight = nn.Parameter(torch.empty(count, fan_in, fan_out).uniform_(-bound, bound))
            bias = nn.Parameter(torch.empty(count, 1, fan_out).uniform_(-bound, bound))
            self.register_parameter(f"weight{i}", weight)
            self.register_parameter(f"bias{i}", bias)
            self.layers.append((weight, bias))

    def forward(self, s: Tensor, a: Tensor) -> Tensor:
        x = torch.cat([s, a], -1).expand(len(self.layers[0][0]), -1, -1)
        for weight, bias in self.layers[:-1]:
            x = torch.baddbmm(bias, x, weight).relu_()
        weight, bias = self.layers[-1]
        return self.scale * ((x * weight.mT).sum(-1) + bias[:, 0])  # [critics, B]


class ReplayBuffer:
    """The latest transitions, in a ring. A copy's next step lies `num_envs` places further on."""

    def __init__(self, args: Args) -> None:
        capacity = min(args.buffer_size, args.total_timesteps)
        self.size = max(capacity - capacity % args.num_envs, args.num_envs)
        self.fields: list[np.ndarray] = []
        self.count = 0  # transitions ever added
        self.shown = 0  # how many of them are in the observation statistics
        self.rng = np.random.default_rng(args.seed)

    def add(self, *step: np.ndarray) -> None:
        """Store s, a, s′, r, term and trunc, for one step of every copy."""
        if not self.fields:
            self.fields = [np.zeros((self.size, *x.shape[1:]), x.dtype) for x in step]
        start = self.count % self.size
        for field, x in zip(self.fields, step):
            field[start : start + len(x)] = x
        self.count += len(step[0])

    def update_statistics(self, normalize: Normalizer) -> None:
        """Show `normalize` the new observations, a few hundred at a time, which is cheaper."""
        if self.count - self.shown >= min(256, self.size, self.shown):
            obs = self.fields[0][np.arange(self.shown, self.count) % self.size]
            normalize.update(torch.as_tensor(obs, device=normalize.mean.device))
            self.shown = self.count

    def draw(self, batch_size: int) -> np.ndarray:
        """Uniform picks among the stored transitions, numbered in the order of their arrival."""
        return self.rng.integers(max(0, self.count - self.size), self.count, batch_size)


def squashed_log_prob(u: Tensor, noise: Tensor, std: Tensor) -> Tensor:
    """log π(tanh u) [B], for u = μ + σ·noise: the Gaussian's, less the tanh's log-Jacobian."""
    gaussian = -0.5 * noise * noise - std.log()
    # log(1 − tanh²u) = log 4 + 2u − 2·softplus(2u), which stays finite where tanh u rounds to 1.
    jacobian = 2 * (u - nn.functional.softplus(2 * u))
    return (gaussian - jacobian).sum(-1) - u.shape[-1] * math.log(4 * math.sqrt(2 * math.pi))


def sample_action(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(μ + σ·ε) and log π(a|s). Gradients flow through both to μ and σ."""
    noise = torch.randn_like(mean)
    u = mean + std * noise
    return u.tanh(), squashed_log_prob(u, noise, std)


def soft_value(
    policy: SquashedPolicy, critics: Critics, s: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """min Q(s, a) − α log π(a|s) for a fresh a ~ π(·|s), and that log π. Each is [B]."""
    a, log_prob = sample_action(*policy(s))
    return critics(s, a).min(0).values - alpha * log_prob, log_prob


def log_derivative(
    policy: SquashedPolicy, critics: Critics, s: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    """The control: `soft_value`'s expected gradient, as ∇log π·(value − b), without ∇Q."""
    mean, std = policy(s)
    u = (mean + std * torch.randn_like(mean)).detach()
    log_prob = squashed_log_prob(u, (u - mean) / std, std)
    with torch.no_grad():
        baseline = critics(s, mean.tanh()).amin(0)
        weight = critics(s, u.tanh()).amin(0) - alpha * log_prob - baseline
    return log_prob * weight, log_prob


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step, on the optimiser's own parameters only."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def train(args: Args) -> Iterator[tuple[SquashedPolicy, dict[str, float]]]:
    """Yield the policy and its metrics every 250 steps, once learning has started."""
    set_up_torch(args)
    envs = Envs(args, args.num_envs)
    policy = SquashedPolicy(envs.copies[0], args).to(args.device)
    action_size = flatdim(envs.copies[0].action_space)
    inputs = flatdim(envs.copies[0].observation_space) + action_size
    critics = Critics(inputs, args).to(args.device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    pairs = list(zip(targets.parameters(), critics.parameters()))
    policy_optimizer = torch.optim.Adam(policy.parameters(), fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), fused=True)
    estimator = soft_value if args.estimator == "reparameterized" else log_derivative
    buffer = ReplayBuffer(args)
    alpha, loss = args.alpha, None

    for step in range(args.num_envs, args.total_timesteps + 1, args.num_envs):
        for optimizer in (policy_optimizer, critic_optimizer):
            anneal(optimizer, args.learning_rate, done=envs.steps / args.total_timesteps)

        # 1. Act, and store the transition.
        obs = envs.restart()
        action = policy.choose(obs)
        buffer.add(obs, action, *envs.step(policy.to_env(action)))
        buffer.update_statistics(policy.normalize)

        # The copies took `num_envs` steps at once. Count them singly, so no update is skipped.
        for t in range(max(step - args.num_envs, args.learning_starts) + 1, step + 1):
            if t % args.train_frequency:
                continue

            # 2. Sample a batch, and make the target. A time limit still bootstraps.
            i = buffer.draw(args.batch_size) % buffer.size
            s, a, next_s, reward, term = (
                torch.as_tensor(field.take(i, 0), device=args.device) for field in buffer.fields[:5]
            )
            with torch.no_grad():
                s, next_s = policy.normalize(s), policy.normalize(next_s)
                future, _ = soft_value(policy, targets, next_s, alpha)
                target = reward + args.gamma * ~term * future

            # 3. Descend (Q(s, a) − y)².
            q = critics(s, a)
            loss = nn.functional.mse_loss(q, target.expand_as(q))
            descend(critic_optimizer, loss)

            # 4, 5. Ascend the value of fresh actions. Only the actor moves.
            objective, log_prob = estimator(policy, critics, s, alpha)
            descend(policy_optimizer, -objective.mean())

            # log α moves up while the entropy is below its goal, and the targets trail the critics.
            entropy = -log_prob.mean().item()
            if args.autotune:
                alpha *= math.exp(0.01 * math.tanh(-1 - entropy / action_size))
            with torch.no_grad():
                for old, new in pairs:
                    old.lerp_(new, args.tau)

        last = step + args.num_envs > args.total_timesteps
        if loss is not None and (step % 250 < args.num_envs or last):
            check_finite(step, loss=loss.item() + entropy)
            metrics = {
                "loss": loss.item(),
                "mean_q": q.mean().item(),
                "entropy": entropy,
                "alpha": alpha,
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
    run("sac", args, train(args), args.total_timesteps, evaluate)


if __name__ == "__main__":
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` saves as Ctrl-C does
    try:
        main(tyro.cli(Args))
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
