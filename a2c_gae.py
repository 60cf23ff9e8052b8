# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.16", "numpy>=2.6", "gymnasium>=1.4", "tyro>=1.0.17"]
# ///
"""Batch actor-critic with generalised advantage estimation (A2C with GAE).

A policy gradient in which a learned critic V stands in for the far future. That gives less
variance than REINFORCE, for a little bias.

The advantage Â says how much better an action turned out than V expected. It is built from the TD
errors δ = r + γ(1−term)V(s′) − V(s), where γ is the discount, s′ the next state, and term is 1 at
a true ending but 0 at a time limit. J is the expected return of π_θ, and α the step size.

    1. Sample a batch with π.
    2. Make the value targets y = Â + V(s), with the Â of step 4.
    3. Fit V to y.
    4. Â_t = Σ_l (γλ)ˡ δ_{t+l}, where λ sets how far Â looks ahead.
    5. ∇J ≈ mean ∇log π(a|s)·Â.
    6. θ ← θ + α∇J.

    python a2c_gae.py
    python a2c_gae.py --advantage nstep --n-step 5
    python a2c_gae.py --env-id Pendulum-v1 --total-timesteps 500000
"""

import contextlib
import copy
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
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple, flatdim
from torch import Tensor, _fused_adam_, nn
from torch.distributions import Categorical, Distribution, Independent, Normal


@dataclass
class Args:
    """Train a policy by batch actor-critic."""

    advantage: Literal["gae", "nstep"] = "gae"  # how the advantage is estimated
    gae_lambda: float = 0.9  # lambda: 0 trusts the critic, 1 trusts the sampled rewards
    n_step: int = 8  # n: rewards before the critic takes over, with --advantage nstep
    norm_adv: bool = True  # centre and scale each batch's advantages
    critic_updates: int = 6  # gradient steps on V per batch
    ent_coef: float = 0.0  # weight of the entropy bonus
    gamma: float = 0.99  # discount
    num_envs: int = 16  # environments that run side by side
    num_steps: int = 16  # steps per environment in a batch
    learning_rate: float = 3e-3  # Adam's first step size; it decays linearly to 0
    total_timesteps: int = 70_000  # most environment steps to take
    hidden: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: Any = "{}"  # keywords for gym.make, as JSON; in Python a dict serves too
    wrappers: tuple[str, ...] = ()  # module:callable names, which wrap each environment in turn
    vectorization: Literal["sync", "async"] = "sync"  # async gives each environment a process
    seed: int = 1  # the same seed gives the same run on the CPU
    eval_episodes: int = 100  # fresh episodes that score the final policy
    device: Literal["cpu", "cuda"] = "cpu"  # where the networks run
    bfloat16: bool = False  # hidden layers in bfloat16: faster if wide, on hardware that has it
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_args(self)


def train(args: Args, envs: Any = None, checkpoint: Callable = lambda **state: 0) -> Reports:
    """Yield the policy and its metrics after each batch."""
    set_up_torch(args)
    with open_envs(args, envs) as envs:
        # Departure: bounded actions pass through tanh, as samples past a clip would all act alike.
        # The tanh counts as part of the environment, so `action` and π describe what goes into it.
        policy = Policy(spaces(args, envs), args, squash=True).to(args.device)
        critic = Critic(policy.normalize.size, args.hidden).to(args.device)
        optimizers = policy_optimizer, critic_optimizer = Adam(policy), Adam(critic)
        # The run starts at step 0, unless a tool restores this state from a checkpoint.
        envs.steps = checkpoint(policy=policy, critic=critic, optimizers=optimizers)
        batch_size = envs.num_envs * args.num_steps

        while envs.steps + batch_size <= args.total_timesteps:
            for optimizer in optimizers:
                optimizer.anneal(args.learning_rate, envs.steps / args.total_timesteps)

            # 1. Sample a batch with π. Gymnasium spends a step on resetting after each episode,
            # and `real` lists the other steps. It repeats a few, so that all batches have one size.
            batch = collect(policy, envs, batch_size)
            obs, action = batch.obs[batch.real], batch.action[batch.real]

            # 2. Make the value targets y = Â + V(s). They need Â, so it is already made here.
            # Departure: V starts at a guess that is made from the first batch's rewards and γ.
            value, next_value = batch_values(policy, critic, batch, args.gamma)
            if args.advantage == "gae":
                advantage = gae(batch, value, next_value, args.gamma, args.gae_lambda)
            else:
                advantage = n_step(batch, value, next_value, args.gamma, args.n_step)
            advantage, value = advantage[batch.real], value[batch.real]
            y = advantage + value

            # 3. Fit V to y, after rescaling its output to the targets seen so far.
            critic.units.update(y)
            features = policy.normalize(obs).detach()  # V's loss does not train the policy.
            for _ in range(args.critic_updates):
                critic_optimizer.descend(value_loss, critic, features, y)

            # 4. Â_t = Σ_l (γλ)ˡ δ_{t+l}. Departure: we reuse the Â of step 2, because a V that was
            # just fitted to this batch has absorbed part of its actions' advantages. By default, we
            # also standardise Â.
            advantage = standardize(advantage) if args.norm_adv else advantage

            # 5. ∇J ≈ mean ∇log π(a|s)·Â, which is minus the gradient of this loss. Departure: it
            # has an optional entropy bonus and, for bounded actions, the `saturation` penalty. With
            # --no-norm-adv, Â grows with the rewards, so the penalty is made to grow with them too.
            weight = 1.0 if args.norm_adv else critic.units.unit
            loss_of_batch = partial(policy_loss, policy, obs, action, advantage, weight, args)

            # 6. θ ← θ + α∇J, where `descend` evaluates the loss and differentiates it. Departure:
            # Adam scales each weight's step, so that one α suits every weight.
            _, entropy = policy_optimizer.descend(loss_of_batch)

            # Departure: the networks see standardised observations, whose mean and spread move
            # only now, so that π above is the policy that acted.
            policy.normalize.update(obs)
            policy_optimizer.check(envs.steps)
            metrics = {"entropy": entropy.item(), "value": value.mean().item()}
            metrics["explained_variance"] = explained_variance(value, y)
            yield policy, envs.report() | metrics


def gae(batch: Batch, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Â_t = Σ_l (γλ)ˡ δ_{t+l}, in one backward pass. Tensors are [T steps, N environments]."""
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
    future = next_value.clone()  # What follows step t is worth this much. Everything is [T, N].
    for _ in range(min(n, len(value))):  # Each pass looks one step further ahead.
        returns = batch.reward + gamma * ~batch.term * future
        future[:-1] = torch.where(ended[:-1], next_value[:-1], returns[1:])
    return returns - value


def value_loss(critic: Critic, features: Tensor, y: Tensor) -> Tensor:
    """mean (V(s) − y)²."""
    # Departure: errors count in `unit`, the targets' deviation, so that any size of reward suits.
    return ((critic(features) - y) / critic.units.unit).square().mean()


def policy_loss(
    policy: Policy, obs: Tensor, action: Tensor, advantage: Tensor, weight: Any, args: Args
) -> tuple[Tensor, Tensor]:
    """−mean log π(a|s)·Â − an entropy bonus + weight·saturation; and the entropy."""
    pi = policy(obs)
    entropy = pi.entropy().mean()
    loss = -(pi.log_prob(action) * advantage).mean() - args.ent_coef * entropy
    if policy.squashed is not None:
        loss = loss + weight * saturation(policy, pi)
    return loss, entropy


def saturation(policy: Policy, pi: Distribution) -> Tensor:
    """mean max(0, |μ| − 2.5)², where μ is the Gaussian's mean before the tanh.

    Past ±2.5, tanh is within 2% of a bound. Samples act nearly alike, so Â cannot bring μ back.
    """
    is_squashed = torch.as_tensor(policy.to_env.bounded.ravel(), device=pi.mean.device)
    return ((pi.mean.abs() - 2.5).relu() * is_squashed).square().mean()


class Policy(nn.Module):
    """π(a|s), or π(a|o) when cloning: categorical over discrete actions, or else Gaussian.

    `normalize` turns observations into features, `allowed` masks forbidden actions, and `to_env`
    turns an action into the environment's units.
    """

    greedy = True  # Whether `actor` takes the likeliest action, unless it is told otherwise.

    def __init__(self, env: Any, args: Args, squash: bool = False) -> None:
        super().__init__()
        self.normalize, self.allowed = Encoder(env.observation_space), Choices(env)
        self.net = mlp(self.normalize.size, args.hidden, flatdim(env.action_space))
        self.to_env = ActionMap(env.action_space)
        if not self.to_env.discrete:
            log_std = -0.8 if squash else -0.5  # A wide σ biases a squashed mean toward the bounds.
            self.log_std = nn.Parameter(torch.full([flatdim(env.action_space)], log_std))
        # Actions are clipped to their bounds or, with `squash`, passed through tanh.
        set_squashing(self, squash and self.to_env.bounded.any())

    def forward(self, obs: Tensor, features: Tensor | None = None) -> Distribution:
        """If you change this distribution, also change `choose`, which samples it to act."""
        out = self.net(self.normalize(obs) if features is None else features)
        if self.to_env.discrete:  # Each part of a MultiDiscrete action is drawn independently.
            pi = Softmax(self.allowed(out, obs))
            return Independent(pi, self.to_env.center.ndim) if self.to_env.center.ndim else pi
        return Independent(Normal(out, self.log_std.exp(), validate_args=False), 1)

    def actor(self, greedy: bool | None = None) -> Act:
        """A function from a batch of observations to the environment's actions."""
        greedy = self.greedy if greedy is None else greedy
        return lambda obs: self.to_env(choose(self, obs, greedy), self.squashed)


class Critic(nn.Module):
    """V(s), from the features that the policy's encoder makes of s."""

    def __init__(self, inputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.net, self.units = mlp(inputs, hidden, 1, spread=0), TargetUnits()

    def forward(self, features: Tensor) -> Tensor:
        return self.units(self.net(features)).squeeze(-1)


# ------------------------- Plumbing: nothing below this line is on a slide ------------------------


def check_args(args: Args) -> None:
    positive = "n_step critic_updates num_envs num_steps learning_rate hidden eval_episodes"
    check_flags(args, positive, fractions="gamma gae_lambda", at_least_0="ent_coef")
    if args.total_timesteps < args.num_envs * args.num_steps:
        raise RunError("--total-timesteps is less than one batch, --num-envs x --num-steps")


type Act = Callable[[Any], np.ndarray]  # From a batch of observations to a batch of actions.


type Reports = Iterator[tuple[Any, dict[str, Any]]]  # `train` yields the policy and its metrics.


def mlp(
    inputs: int, hidden: tuple[int, ...], outputs: int, norm: bool = False, spread: float = 1e-3
) -> nn.Sequential:
    """A ReLU network whose outputs start near zero, as its last weights have a small `spread`."""
    sizes, net = [inputs, *hidden], Layers()
    for fan_in, fan_out in itertools.pairwise(sizes):
        layer_norm = [nn.LayerNorm(fan_out)] if norm else []
        net.extend([nn.Linear(fan_in, fan_out), *layer_norm, nn.ReLU(inplace=True)])
    last = nn.Linear(sizes[-1], outputs)
    nn.init.normal_(last.weight, std=spread)
    nn.init.zeros_(last.bias)
    return net.append(last)


class Layers(nn.Sequential):
    """With --bfloat16, all layers but the last train in bfloat16. The weights stay float32."""

    use_bfloat16 = False

    def forward(self, x: Tensor) -> Tensor:
        if not (Layers.use_bfloat16 and self.training):
            return super().forward(x)
        *inner, last = self
        with torch.autocast(x.device.type, torch.bfloat16):
            for layer in inner:
                x = layer(x)
        return last(x.float())


class Normalizer(nn.Module):
    """Standardises each column by the statistics of all the rows given to `update`."""

    enough = math.inf  # Of more rows than this, a sample serves for the mean and the variance.

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        box: Any = gym.spaces.flatten_space(space)
        precise = box.dtype == np.float64 or box.dtype.kind in "iu" and box.high.max() > 2**24
        zeros = torch.zeros(box.shape, dtype=torch.float64 if precise else torch.float32)
        self.space, self.size, self.count = space, len(zeros), nn.Buffer(torch.tensor(0))
        self.mean, self.std = nn.Buffer(zeros), nn.Buffer(zeros + 1)
        self.var = nn.Buffer(zeros.double() * 0)
        self.low = nn.Buffer(zeros + math.inf, persistent=False)
        self.high = nn.Buffer(zeros - math.inf, persistent=False)

    def tensor(self, obs: Any) -> Tensor:
        return torch.from_numpy(as_rows(self.space, obs)).to(self.mean.device)

    def update(self, rows: Tensor) -> None:
        sample = rows[:: 1 + int(len(rows) / self.enough)].to(self.mean.dtype)
        var, mean = torch.var_mean(sample.double(), dim=0, correction=0)
        self.count.add_(len(sample))
        share, shift = len(sample) / self.count.item(), mean - self.mean
        self.mean.add_(share * shift)
        self.var.add_(share * (var - self.var + (1 - share) * shift**2))
        # A rare value widens the deviation, so that the clip never merges values that were seen.
        self.low.clamp_(max=rows.amin(0).to(sample))
        self.high.clamp_(min=rows.amax(0).to(sample))
        reach = torch.maximum(self.high - self.mean, self.mean - self.low)
        varies = (self.var > 0) | (self.high > self.low)
        self.std.copy_(torch.where(varies, self.var.sqrt().maximum(reach / 10), 1))

    def forward(self, x: Tensor) -> Tensor:
        mean = self.mean
        return (x.to(mean.dtype) - mean).div_(self.std).clamp_(-10, 10).float()


class Encoder(Normalizer):
    """Standardises observations, and passes a picture among them through convolutions.

    A picture is a Box of uint8 or bool, with two neighbouring axes of at least 7. Its other axes
    are channels.
    """

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space)
        self.pixels: Any = None
        for name, part, columns in entries(space):
            shape = part.shape if isinstance(part, Box) and part.dtype in ("uint8", "bool") else ()
            axes = [i for i in range(len(shape) - 1) if min(shape[i : i + 2]) >= 7]
            if axes and name != "action_mask" and not self.pixels:
                # Height and width are the neighbours nearest in size.
                i = min(axes, key=lambda i: abs(shape[i] - shape[i + 1]))
                self.shape = math.prod(shape[:i]), *shape[i : i + 2], math.prod(shape[i + 2 :])
                self.pixels, channels = columns, self.shape[0] * self.shape[3]
                self.conv = Layers(nn.Conv2d(channels, 16, 3), nn.ReLU(inplace=True))
                if min(shape[i : i + 2]) >= 32:
                    self.conv[0] = nn.Conv2d(channels, 16, 8, stride=4)
                    self.conv.extend([nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(inplace=True)])
                self.std[columns], self.enough = max(part.high.max() / 4, 0.25), 64
                self.size = self(torch.zeros(1, self.size)).shape[1]

    def update(self, rows: Tensor) -> None:
        super().update(rows)
        if self.pixels:  # All pixels share a scale, so that a shape looks the same everywhere.
            self.std[self.pixels] = self.high[self.pixels].max().clamp(min=1) / 4

    def forward(self, obs: Tensor) -> Tensor:
        if not self.pixels:
            return super().forward(obs)
        rows = obs.flatten(0, -2)  # A few pictures at a time stay in the CPU's cache.
        parts = rows.split(1 + 2**21 // rows.shape[1]) if rows.is_cpu else [rows]
        return torch.cat([self.convolve(part) for part in parts]).unflatten(0, obs.shape[:-1])

    def convolve(self, rows: Tensor) -> Tensor:
        x = super().forward(rows)
        picture = x[:, self.pixels].unflatten(1, self.shape).movedim(4, 1).flatten(1, 2)
        seen = self.conv(picture).flatten(1)
        return torch.cat([x[:, : self.pixels.start], seen, x[:, self.pixels.stop :]], 1)


def entries(space: Any) -> Iterator[tuple[str, Any, slice]]:
    """The name, space and columns of each entry of a Dict. Any other space is a single entry."""
    start = 0
    for name, part in space.items() if isinstance(space, Dict) else [("", space)]:
        yield name, part, slice(start, start + flatdim(part))
        start += flatdim(part)


def as_rows(space: Any, obs: Any) -> np.ndarray:
    """A batch of observations as rows in their own dtype, laid out as by `gym.spaces.flatten`."""
    if isinstance(obs, np.ndarray) and (
        type(space) is Box or obs.size == len(obs) * flatdim(space)
    ):
        return obs.reshape(len(obs), -1)
    if isinstance(space, Dict | Tuple) and isinstance(obs, dict | tuple):
        keys: Any = space.keys() if isinstance(space, Dict) else range(len(space))
        return np.hstack([as_rows(space[key], obs[key]) for key in keys])
    one_hot = isinstance(space, Discrete | MultiDiscrete)
    return np.array([gym.spaces.flatten(space, o) for o in obs], bool if one_hot else None)


class ActionMap(nn.Module):
    """Turns the network's action, indices or a vector around [-1, 1], into a legal one."""

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.discrete = isinstance(space, Discrete | MultiDiscrete)
        if self.discrete:
            low = self.center = np.array(space.start, np.int64)
            high = np.array(low + (space.n if isinstance(space, Discrete) else space.nvec) - 1)
            self.radius, self.bounded = np.array(1), np.array(False)
        elif isinstance(space, Box) and space.low.dtype.kind == "f":
            low, high = space.low, space.high
            self.bounded = np.maximum(abs(low), abs(high)) < np.float32(1e30)
            self.center = (np.where(self.bounded, high, 1) + np.where(self.bounded, low, -1)) / 2
            self.radius = np.where(self.bounded, high, 1) - self.center
        else:
            kinds = "Discrete, MultiDiscrete or a Box of floats"
            hint = "for MultiBinary, add --wrappers chalkrl.tools.wrappers:BinaryActions"
            raise RunError(f"actions must be {kinds}, not {space} ({hint})")
        self.bounds, self.dtype = (low, high), space.dtype
        self.low, self.high = nn.Buffer(torch.tensor(low)), nn.Buffer(torch.tensor(high))

    def forward(self, action: np.ndarray, squashed: Any = None) -> np.ndarray:
        low, high = self.bounds
        if self.discrete:
            return (action + low).astype(self.dtype)
        action = action.reshape(-1, *low.shape)
        if squashed is not None:
            action = np.where(self.bounded, np.tanh(action), action)
        action = self.center + self.radius * action
        return np.minimum(np.maximum(action, low), high).astype(self.dtype)


class Choices:
    """Gives forbidden actions the lowest score, and each part of a MultiDiscrete its own row."""

    def __init__(self, env: Any) -> None:
        actions, self.mask = env.action_space, None
        self.sizes = actions.nvec if isinstance(actions, MultiDiscrete) else None
        for name, part, columns in entries(env.observation_space):
            if name == "action_mask" and not isinstance(actions, Box):
                self.mask = columns
                if flatdim(part) != flatdim(actions):
                    raise RunError(f"action_mask, {part}, needs one flag per choice of {actions}")

    def __call__(self, scores: Tensor, obs: Tensor) -> Tensor:
        if self.mask:  # A state that allows nothing is the end of an episode, and stays unmasked.
            allowed = obs[..., self.mask] != 0
            forbidden = ~allowed & allowed.any(-1, keepdim=True)
            scores = scores.masked_fill(forbidden, torch.finfo(scores.dtype).min)
        if self.sizes is None:
            return scores
        parts = scores.movedim(-1, 0).split(self.sizes.ravel().tolist())
        # Parts with fewer choices are padded with −∞, which has probability 0.
        rows = nn.utils.rnn.pad_sequence(list(parts), batch_first=True, padding_value=-math.inf)
        return rows.movedim((0, 1), (-2, -1)).unflatten(-2, self.sizes.shape)


class Softmax(Categorical):
    """torch's Categorical, normalised by `log_softmax`, which is faster than its `logsumexp`."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = self._param = logits.log_softmax(-1)
        self._num_events = logits.shape[-1]
        Distribution.__init__(self, logits.shape[:-1], validate_args=False)


def set_squashing(policy: Policy, squash: Any) -> None:
    policy.register_buffer("squashed", torch.tensor(True) if squash else None)
    policy.register_load_state_dict_pre_hook(copy_squashing)


def copy_squashing(policy: Policy, saved: dict[str, Tensor], *_: Any) -> None:
    """A policy that loads weights squashes its actions only if they were trained so."""
    policy.register_buffer("squashed", saved.get("squashed"))


@torch.inference_mode()
def choose(policy: Policy, obs: Any, greedy: bool = False) -> np.ndarray:
    """A sample of π(·|s), or its mode. It is faster than making the distribution first."""
    obs = policy.normalize.tensor(obs)
    out = policy.net(policy.normalize(obs))
    if policy.to_env.discrete:  # The argmax of the logits plus Gumbel noise is a sample.
        out = out if greedy else out - torch.empty_like(out).exponential_().log()
        return policy.allowed(out, obs).argmax(-1).cpu().numpy()
    return (out if greedy else out + policy.log_std.exp() * torch.randn_like(out)).cpu().numpy()


class TargetUnits(nn.Module):
    """Turns a network's output into reward units, by the statistics of its targets so far."""

    def __init__(self) -> None:
        super().__init__()
        self.targets = Normalizer(Box(-np.inf, np.inf, [1], np.float64))
        self.center, self.unit = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(1.0))

    def update(self, y: Tensor) -> None:
        # A ReLU network exaggerates its output in strange states, and a negative one would deter
        # the policy from going there. So the centre is never above the latest targets' mean.
        self.targets.update(y[:, None])
        self.center.copy_(self.targets.mean[0].minimum(y.mean()))
        self.unit.copy_(self.targets.std[0])

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.center, self.unit, x)


def guess_value(mean: float, variance: float, ending: float, gamma: float) -> float:
    """The value of getting the mean reward at every step, given the chance of a true ending.

    Where costs may be escaped by ending, or have not varied yet, the hopeful guess 0 explores more.
    """
    value = mean / (1 - gamma * (1 - ending) or 1)
    return max(value, 0) if ending or not variance else value


class Adam:
    """Adam, through torch's kernel. `torch.optim.Adam` takes a second to import, and is slower."""

    def __init__(self, *models: Any, eps: float = 1e-12, max_norm: float | None = None) -> None:
        self.weights = [w for m in models for w in ([m] if torch.is_tensor(m) else m.parameters())]
        self.means = [torch.zeros_like(w) for w in self.weights]
        self.squares = [torch.zeros_like(w) for w in self.weights]
        self.count, self.rate = self.weights[0].new_zeros(()), self.weights[0].new_zeros(())
        self.options: Any = dict(beta1=0.9, beta2=0.999, eps=eps)
        self.options |= dict(weight_decay=0, amsgrad=False, maximize=False)
        self.max_norm = max_norm

    def anneal(self, first_rate: float, progress: float) -> None:
        """Lower the step size linearly to 0, as the run's progress goes from 0 to 1."""
        self.rate.fill_(first_rate * (1 - progress))

    def descend(self, loss_function: Callable, *inputs: Any) -> Any:
        """Take one step down a loss. Returns what the function does: the loss, and any extras."""
        result = loss_function(*inputs)
        loss = result[0] if isinstance(result, tuple) else result
        grads = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        if self.max_norm:
            norm = torch.cat([g.ravel() for g in grads]).norm()
            grads = torch._foreach_mul(grads, (self.max_norm / norm).clamp(max=1))
        self.step([g.contiguous() for g in grads])
        return result

    @torch.no_grad()
    def step(self, grads: list[Tensor]) -> None:
        state: Any = self.means, self.squares, [], [self.count.add_(1)] * len(grads)
        _fused_adam_(self.weights, grads, *state, lr=self.rate, **self.options)

    def check(self, step: int) -> None:
        check_finite(step, network=nn.utils.parameters_to_vector(self.weights).sum().item())


class Batch(NamedTuple):
    """T steps of N environments. Each field but the last is [T, N, ...]."""

    obs: Tensor  # It has one more row, as s′ is always the next row.
    action: Tensor
    reward: Tensor
    term: Tensor  # A true ending: nothing follows s′.
    trunc: Tensor  # A time limit: s′ still has a value.
    real: tuple[Tensor, ...]  # The indices (t, n) of the transitions. Other steps only reset.


def collect(policy: Policy, envs: Monitor, size: int) -> Batch:
    """Run the policy for `size` transitions. If the last few do not fit, some are listed twice."""
    steps, observations, end = [], [envs.obs], envs.steps + size
    while envs.steps + np.count_nonzero(envs.running) <= end:
        action = choose(policy, envs.obs)
        obs, reward, term, trunc, _ = envs.step(policy.to_env(action, policy.squashed))
        steps.append((action, reward, term, trunc, envs.real))
        observations.append(obs)
    *fields, real = map(np.array, [observations, *zip(*steps)])
    fields.append(np.resize(np.argwhere(real), (size, 2)))
    *tensors, pairs = (torch.as_tensor(x, device=policy.normalize.mean.device) for x in fields)
    return Batch._make([*tensors, pairs.unbind(1)])


@torch.no_grad()
def batch_values(policy: Policy, critic: Critic, batch: Batch, gamma: float) -> tuple[Tensor, ...]:
    """V(s) and V(s′), each [T, N]. The first batch's rewards also tell V where to start."""
    if critic.units.targets.count == 0:
        reward, term = batch.reward[batch.real].double(), batch.term[batch.real].double()
        mean, variance = reward.mean().item(), reward.var(correction=0).item()
        critic.units.center.fill_(guess_value(mean, variance, term.mean().item(), gamma))
    values = critic(policy.normalize(batch.obs))
    return values[:-1], values[1:]


def standardize(x: Tensor) -> Tensor:
    """Mean 0 and deviation 1. One sample has no spread to measure, and keeps only its sign."""
    return (x - x.mean()) / (x.std() + 1e-20) if x.numel() > 1 else x.sign()


def explained_variance(value: Tensor, y: Tensor) -> float:
    """1 for a critic that predicts its targets, and 0 for one that is no better than their mean."""
    return 1 - ((y - value).var(correction=0) / y.var(correction=0)).item()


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


def check_finite(step: int, **values: Any) -> None:
    for name, value in values.items():
        if np.count_nonzero(finite := np.isfinite(value)) < finite.size:
            cause = "training diverged: " if name in ("network", "action") else ""
            raise RunError(f"{cause}the {name} is NaN or infinite at step {step}")


def seed_globals(args: Args, purpose: str) -> int:
    """Seed the global generators, which some environments use. Each purpose has its own seed."""
    random.seed(f"{purpose} {args.seed}")
    seed = random.getrandbits(30)  # Simulators may take no more than a signed 32-bit integer.
    np.random.seed(seed)
    return seed


def set_up_torch(args: Args) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise RunError("--device cuda: this torch finds no CUDA device")
    torch.manual_seed(seed_globals(args, "weights"))
    torch.set_num_threads(getattr(args, "threads", 1))  # Small networks lose time to threads.
    torch.empty(8_000_000)  # Once Linux's allocator has freed this much, it reuses large blocks.
    Layers.use_bfloat16 = args.bfloat16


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


class Monitor(gym.vector.VectorWrapper):
    """Flattens a vector environment's observations, and counts its transitions and returns.

    The step after an ending only resets, so it is not `real`. For `whole` episodes, no later
    step is real either, until the next `reset`.
    """

    def __init__(self, envs: Any, args: Args, whole: bool) -> None:
        super().__init__(envs)
        self.args, self.whole, self.steps = args, whole, 0
        self.guard = max(100_000, self.metadata.get("max_episode_steps") or 0)  # Steps an episode.
        self.finished: list[float] = []
        self.reseed("training")
        if not whole:
            self.reset()

    def reseed(self, purpose: str) -> None:
        self.seed = seed_globals(self.args, purpose)
        torch.manual_seed(self.seed)

    def reset(self, **_: Any) -> Any:
        obs, info = self.env.reset(seed=self.seed)
        self.seed += self.num_envs
        self.obs, self.returns = (
            as_rows(self.single_observation_space, obs).copy(),
            np.zeros(self.num_envs),
        )
        self.running, self.ended = np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool)
        check_finite(self.steps, observation=self.obs)
        return self.obs, info

    def step(self, action: Any) -> Any:
        check_finite(self.steps, action=action)
        obs, reward, term, trunc, info = self.env.step(action)
        self.obs, self.real = as_rows(self.single_observation_space, obs).copy(), self.running
        reward, term, trunc = (
            reward.ravel() * self.real,
            np.array(term, bool),
            np.array(trunc, bool),
        )
        self.steps += int(np.count_nonzero(self.real))
        check_finite(self.steps, observation=self.obs, reward=reward)
        self.term, self.ended = term, term | trunc
        self.running = self.real & ~self.ended if self.whole else ~self.ended
        self.returns += reward
        if np.count_nonzero(self.ended):
            self.finished += self.returns[self.ended & self.real].tolist()
            self.returns *= self.whole | self.running
        return self.obs, reward.astype(np.float32), term, trunc, info

    def report(self) -> dict[str, float]:
        """The step, and the number and mean return of the episodes since the last report."""
        returns, self.finished = self.finished, []
        mean = sum(returns) / len(returns) if returns else math.nan
        return {"step": self.steps, "episodes": len(returns), "return": mean}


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


@contextlib.contextmanager
def open_envs(args: Args, given: Any = None, episodes: int | None = None) -> Iterator[Monitor]:
    """Environments that run on and on or, if `episodes` are asked for, play them in rounds."""
    with open_vector(args, given, waits=bool(episodes), most=episodes) as vector:
        yield Monitor(vector, args, whole=bool(episodes))


def play(act: Act, envs: Monitor) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield s, a and r through one episode in each environment, or until the guard cuts it."""
    obs, _ = envs.reset()
    for _ in range(envs.guard):
        action = act(obs)
        next_obs, reward, *_ = envs.step(action.copy())
        yield obs, action, reward
        if not np.count_nonzero(envs.running):
            return
        obs = next_obs


def returns_of(policy: Any, envs: Monitor, greedy: Any, count: int, purpose: str) -> np.ndarray:
    """Up to `count` returns, as an endless episode stops the play. `purpose` fixes the starts."""
    envs.reseed(purpose)
    returns: list[float] = []
    while len(returns) < count and not (returns and envs.running.any()):
        deque(play(policy.actor(greedy), envs), maxlen=0)
        returns += envs.returns.tolist()
    return np.array(returns[:count])


@contextlib.contextmanager
def keeping_generators(args: Args) -> Iterator[None]:
    """Put the global random generators back as they were, so that training is not disturbed."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[0] if args.device == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def evaluate(policy: Any, args: Args, greedy: bool | None = None, envs: Any = None) -> np.ndarray:
    """The returns of fresh episodes."""
    with keeping_generators(args), open_envs(args, envs, args.eval_episodes) as envs:
        return returns_of(policy, envs, greedy, args.eval_episodes, "evaluation")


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


def judge(policy: Any, envs: Monitor, episodes: int) -> np.ndarray:
    """The final returns. The policy samples from now on if a trial finds that clearly better."""
    trial = partial(returns_of, policy, envs, purpose="trial")
    policy.greedy = greedy_is_enough(trial, envs, episodes)
    return returns_of(policy, envs, policy.greedy, episodes, "evaluation")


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


def probe(act: Act, obs: Tensor) -> list[Tensor]:
    """The actions for some observations, and the last layer's outputs, which identify a network."""
    outputs: list[Tensor] = []
    watching = nn.modules.module.register_module_forward_hook(
        lambda layer, _, out: outputs.append(out.clone()) if isinstance(layer, nn.Linear) else None
    )
    with watching, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [torch.tensor(act(obs.numpy())), *(torch.tensor(x.tolist()) for x in outputs[-1:])]


def save_policy(folder: Path, policy: Any) -> None:
    """Save the weights with a probe, by which a reader can check that it has the same network."""
    policy = copy.deepcopy(policy).cpu().eval()
    noise = torch.randn(8, len(policy.normalize.mean), generator=torch.Generator().manual_seed(0))
    obs, saved = policy.normalize.mean + policy.normalize.std * noise, policy.state_dict()
    saved.probe = [obs, *probe(policy.actor(greedy=True), obs)]
    torch.save(saved, content := io.BytesIO())
    write_whole(folder / "policy.pt", content.getvalue())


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


def run(script: str, args: Args, reports: Reports, total: int, judge: Callable) -> None:
    """Train into a run folder, and then `judge` the final policy on fresh episodes."""
    policy, folder, summary = follow(script, args, reports, total, save_policy)
    with open_envs(args, episodes=args.eval_episodes) as envs:
        returns = judge(policy.eval(), envs, args.eval_episodes)
    finish(folder, summary, returns, policy.greedy, envs)


def finish(folder: Path, summary: Any, returns: np.ndarray, greedy: bool, envs: Any) -> None:
    """Write the summary, which marks the run as finished, and print the last line."""
    score = returns.mean()
    save_json(folder / "summary.json", {"eval_return": score, **summary, "greedy": greedy})
    notes = "" if greedy else ", with sampled actions"
    if np.any(envs.running):
        notes += f", cut at {envs.guard:,} steps for want of max_episode_steps"
    print(f"return {score:.5g} over {len(returns)} fresh episodes{notes}; saved to {folder}")


def main(args: Args) -> None:
    run("a2c_gae", args, train(args), args.total_timesteps, judge)


if __name__ == "__main__":
    sys.path.append("")  # This lets module:name find a module in the current folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` then saves as Ctrl-C does.
    gc.freeze()  # The garbage collector need not go through the imports again and again.
    try:
        main(tyro.cli(Args))
    except (RunError, gym.error.Error, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
