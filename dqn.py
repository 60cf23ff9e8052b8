# /// script
# requires-python = ">=3.14"
# dependencies = ["torch>=2.16", "numpy>=2.6", "gymnasium>=1.4", "tyro>=1.0.17"]
# ///
"""Deep Q-learning (DQN).

Learn Q(s, a), the return to expect from action a in state s, by regression on a target y that
is built from Q itself. Two things keep that stable: training on old transitions from a replay
buffer, and making y with a target network Q̄, a copy of Q that seldom changes. Below, γ is the
discount, s′ the next state, and term is 1 at a true ending but 0 at a time limit. The difference
y − Q(s, a) is called the TD error.

    1. Act ε-greedily: at random with probability ε, which falls over the run.
    2. Store the transition (s, a, r, s′, term) in the replay buffer.
    3. Sample a minibatch uniformly.
    4. y = r + γ(1−term)·max_a′ Q̄(s′, a′).
    5. Descend the Huber or squared loss of y − Q(s, a).
    6. Every C steps, Q̄ ← Q.

Departure: by default, double Q-learning curbs overestimates, n-step targets spread rewards faster,
layer normalisation steadies Q, and the loss is squared. The second command undoes these four.

    python dqn.py
    python dqn.py --no-double-q --n-step 1 --loss huber --no-layer-norm
    python dqn.py --env-id Acrobot-v1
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


@dataclass
class Args:
    """Learn action values by deep Q-learning."""

    loss: Literal["huber", "squared"] = "squared"  # Huber is linear beyond a typical TD error
    double_q: bool = True  # Q picks the next action, and the target network values it
    n_step: int = 5  # n: rewards in the target before it bootstraps
    target_network_frequency: int = 128  # C: environment steps between copies of Q
    end_e: float = 0.05  # epsilon falls from 1 to this
    exploration_fraction: float = 0.2  # the share of the run over which it falls
    gamma: float = 0.995  # discount
    buffer_size: int = 1_000_000  # most steps to keep
    batch_size: int = 128  # transitions per gradient step
    learning_starts: int = 1000  # environment steps before the first gradient step
    train_frequency: int = 16  # environment steps per gradient step
    num_envs: int = 16  # environments that run side by side
    learning_rate: float = 3e-3  # Adam's first step size; it decays linearly to 0
    total_timesteps: int = 30_000  # most environment steps to take
    hidden: tuple[int, ...] = (64, 64)  # widths of the hidden layers
    layer_norm: bool = True  # normalise each hidden layer, which steadies bootstrapping
    value_scale: float = 10.0  # a network output of 1 stands for this many typical TD errors
    env_id: str = "CartPole-v1"  # a Gymnasium id, or module:Name-v0 for your own
    env_kwargs: Any = "{}"  # keywords for gym.make, as JSON; in Python a dict serves too
    wrappers: tuple[str, ...] = ()  # module:callable names, which wrap each environment in turn
    vectorization: Literal["sync", "async"] = "sync"  # async gives each environment a process
    seed: int = 1  # the same seed gives the same run on the CPU
    eval_episodes: int = 100  # fresh episodes that score the final policy
    device: Literal["cpu", "cuda"] = "cpu"  # where the networks run
    threads: int = 1  # CPU threads; more than one helps only with pictures or wide networks
    bfloat16: bool = False  # hidden layers in bfloat16: faster if wide, on hardware that has it
    run_dir: str | None = None  # where the results go; by default a new folder under runs/

    def __post_init__(self) -> None:
        check_args(self)


def train(args: Args, envs: Any = None, checkpoint: Callable = lambda **state: 0) -> Reports:
    """Yield the Q-network and its metrics about every 500 steps, once learning has started."""
    set_up_torch(args)
    with open_envs(args, envs) as envs:
        q = QNetwork(spaces(args, envs), args).to(args.device)
        q_bar = copy.deepcopy(q)
        # Departure: Q and Q̄ are a constant first guess plus a multiple of `unit`, the typical TD
        # error that this guess leaves. So the size of the rewards does not matter.
        q_bar.units = q.units
        optimizer, buffer, loss = Adam(q), ReplayBuffer(args, envs), None
        # The run starts at step 0, unless a tool restores this state from a checkpoint.
        envs.steps = checkpoint(policy=q, q_bar=q_bar, optimizer=optimizer, buffer=buffer)

        while envs.steps + envs.num_envs <= args.total_timesteps:
            progress = envs.steps / args.total_timesteps
            optimizer.anneal(args.learning_rate, progress)
            obs, steps_before = envs.obs, envs.steps

            # 1. Act ε-greedily.
            epsilon = max(args.end_e, 1 - (1 - args.end_e) * progress / args.exploration_fraction)
            action = epsilon_greedy_action(q, obs, epsilon)
            next_obs, reward, term, _, _ = envs.step(q.to_env(action))

            # 2. Store the transition. Gymnasium spends a step on resetting after each episode, and
            # that step is not `real`. Departure: Q sees standardised observations, so we also keep
            # their running mean and spread, as we do for the rewards.
            buffer.add(obs, action, reward, next_obs, term, envs.real)
            buffer.update_statistics(q.normalize, q.units)

            # Each environment took a step, so we check the schedules once for each.
            for step in range(steps_before + 1, envs.steps + 1):
                if step > args.learning_starts and step % args.train_frequency == 0:
                    # 3. Sample a minibatch uniformly.
                    batch = sample_n_steps(buffer, args)

                    # 4. y = r + γ(1−term)·max_a′ Q̄(s′, a′). Over n steps, r stands for the sum
                    # Σ_{k<n} γᵏ r_{t+k}, s′ for s_{t+n}, and γ becomes γⁿ. The later rewards came
                    # from an older policy, which biases y a little.
                    future = next_value(q, q_bar, batch.next_obs, args.double_q)
                    y = batch.reward + args.gamma**batch.n * (1 - batch.term) * future

                    # 5. Descend the loss of y − Q(s, a).
                    loss, value = optimizer.descend(td_loss, q, batch, y, args.loss)

                # 6. Every C steps, Q̄ ← Q.
                if step % args.target_network_frequency == 0:
                    q_bar.load_state_dict(q.state_dict())

            if loss is not None and report_due(envs, every=500):
                optimizer.check(envs.steps)
                metrics = {"loss": (loss * q.units.unit**2).item(), "mean_q": value.mean().item()}
                yield q, envs.report() | metrics | {"epsilon": epsilon}


@torch.inference_mode()
def epsilon_greedy_action(q: QNetwork, obs: Any, epsilon: float) -> np.ndarray:
    """A random action with probability ε, and otherwise the one of highest value."""
    s = q.normalize.tensor(obs)
    values = q(s)  # [N, actions]
    explore = torch.rand(len(s), device=s.device) < epsilon
    # The argmax of random scores is a uniformly random action, among those that are allowed.
    random_action = q.allowed(torch.rand_like(values), s).argmax(1)
    return torch.where(explore, random_action, values.argmax(1)).cpu().numpy()


@torch.no_grad()
def next_value(q: QNetwork, q_bar: QNetwork, next_obs: Tensor, double_q: bool) -> Tensor:
    """max_a′ Q̄(s′, a′), or for double Q-learning Q̄(s′, argmax_a′ Q(s′, a′)).

    A max over noisy values overestimates, unless one network chooses and the other values.
    """
    if not double_q:
        return q_bar(next_obs).amax(1)
    best = q(next_obs).argmax(1, keepdim=True)
    return q_bar(next_obs).gather(1, best).squeeze(1)


def td_loss(q: QNetwork, batch: Transitions, y: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Return the loss ½δ², where δ is y − Q(s, a) over a typical TD error; and Q(s, a).

    Huber's loss is linear beyond |δ| = 1. Departure: it is not the default, because where errors
    are large it fits the median target rather than the mean, and so overlooks rare disasters.
    """
    value = q(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    delta = (y - value) / q.units.unit
    if kind == "huber":
        return nn.functional.huber_loss(delta, torch.zeros_like(delta)), value
    return delta.square().mean() / 2, value


class QNetwork(nn.Module):
    """Q(s, ·), with one output per action. The policy is its argmax."""

    greedy = True  # Whether `actor` takes the best action, unless it is told otherwise.

    def __init__(self, env: Any, args: Args) -> None:
        super().__init__()
        if not isinstance(env.action_space, Discrete):
            raise RunError(f"DQN needs Discrete actions, not {env.action_space}")
        self.normalize, self.allowed = Encoder(env.observation_space), Choices(env)
        self.net = mlp(self.normalize.size, args.hidden, flatdim(env.action_space), args.layer_norm)
        self.to_env, self.end_e = ActionMap(env.action_space), args.end_e
        self.units = RewardUnits(args.gamma, args.value_scale)

    def forward(self, obs: Tensor) -> Tensor:
        values = self.units(self.net(self.normalize(obs)))
        return self.allowed(values, obs)

    def actor(self, greedy: bool | None = None) -> Act:
        """A function from a batch of observations to the environment's actions."""
        greedy = self.greedy if greedy is None else greedy
        return lambda obs: self.to_env(
            epsilon_greedy_action(self, obs, 0 if greedy else self.end_e)
        )


# ------------------------- Plumbing: nothing below this line is on a slide ------------------------


def check_args(args: Args) -> None:
    positive = "n_step target_network_frequency exploration_fraction value_scale buffer_size"
    positive += " batch_size train_frequency num_envs learning_rate hidden eval_episodes threads"
    check_flags(args, positive, "gamma end_e exploration_fraction", at_least_0="learning_starts")
    check_budget(args)


class Transitions(NamedTuple):
    """A minibatch. Each of its transitions spans n steps, or fewer where its episode ends."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # Σ_{k<n} γᵏ r_{t+k}
    next_obs: Tensor  # s_{t+n}
    term: Tensor
    n: Tensor


def sample_n_steps(buffer: ReplayBuffer, args: Args) -> Transitions:
    k = np.arange(args.n_step + 1)[:, None]
    number = buffer.draw(args.batch_size) + k * buffer.stride  # [n + 1, B]
    i = number % buffer.size
    usable = buffer.real[i] & (number < buffer.count) & (k < args.n_step)
    n, each = usable.argmin(0), np.arange(args.batch_size)  # The first step that is not usable.
    reward = np.where(k < n, args.gamma**k * buffer.reward[i], 0).sum(0)
    reward, term, steps = np.array([reward, buffer.term[i[n - 1, each]], n], np.float32)
    obs, next_obs = buffer.observations(i[0]), buffer.observations(i[n, each])
    fields = obs, buffer.action[i[0]], reward, next_obs, term, steps
    return Transitions(*(torch.from_numpy(field).to(args.device) for field in fields))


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


class RewardUnits(nn.Module):
    """Turns a network's output into reward units, by the statistics of the rewards so far."""

    def __init__(self, gamma: float, scale: float = 1) -> None:
        super().__init__()
        self.gamma, self.seen = gamma, Normalizer(Box(-np.inf, np.inf, [2], np.float64))
        self.scale = scale  # An output of 1 stands for this many units.
        self.only_reward: float | None = math.nan  # While all are equal, the unit is a guess.
        self.center, self.unit = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(1.0))

    def update(self, reward: np.ndarray, term: np.ndarray) -> None:
        """Centre on a first guess at all values. The unit is the typical TD error it leaves."""
        self.seen.update(self.seen.tensor(np.stack([reward, term], axis=1)))
        (mean, ending), variance = self.seen.mean.tolist(), self.seen.var[0].item()
        center = guess_value(mean, variance, ending, self.gamma)
        # `ending` is the share of steps that truly end, and each loses the whole guessed value.
        error = mean**2 if center == 0 else ending * center**2
        self.only_reward = None if variance else mean
        self.center.fill_(center)
        self.unit.fill_(math.sqrt(variance + error) or abs(mean) or 1)

    def is_surprised(self, reward: Any) -> bool:
        """Whether a reward is the first to differ from the rest, so that the unit is due now."""
        return self.only_reward is not None and bool((reward != self.only_reward).any())

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.center, self.unit, x, value=self.scale)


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


class ReplayBuffer:
    """The latest steps, in a ring. An environment's next step lies `num_envs` places further on.

    An observation is stored once, and serves as one step's s′ and the next one's s.
    """

    def __init__(self, args: Args, envs: Monitor) -> None:
        self.stride, self.rng = envs.num_envs, np.random.default_rng(args.seed)
        capacity = min(args.buffer_size, 2 * args.total_timesteps)  # Resets take places too.
        self.size = (max(capacity // self.stride, 1) + 1) * self.stride  # The last s′ needs room.
        self.count = self.shown = 0  # The steps ever added, and those that the statistics know.
        space = envs.single_action_space
        action = np.int64 if isinstance(space, Discrete) else (np.float32, [flatdim(space)])
        seen = envs.single_observation_space  # Each entry of a Dict keeps its own dtype.
        parts = seen.values() if isinstance(seen, Dict) else [seen]
        dtypes = [part.dtype if isinstance(part, Box) else envs.obs.dtype for part in parts]
        try:
            self.obs = [np.zeros((self.size, flatdim(p)), dtype) for p, dtype in zip(parts, dtypes)]
            self.action, self.reward = np.zeros(self.size, action), np.zeros(self.size, np.float32)
            self.term, self.real = np.zeros((2, self.size), bool)
        except (MemoryError, ValueError) as error:
            raise RunError(f"lower --buffer-size: {error}") from None

    def add(self, *step: np.ndarray) -> None:
        """Store s, a, r, s′ and term for each environment, and whether they are a transition."""
        here, ahead, start = self.places(self.count), self.places(self.count + self.stride), 0
        obs, self.action[here], self.reward[here], next_obs, self.term[here], self.real[here] = step
        for part in self.obs:
            columns = slice(start, start + part.shape[1])
            part[here], part[ahead], start = obs[:, columns], next_obs[:, columns], columns.stop
        self.count += self.stride

    def places(self, count: int) -> slice:
        """Where the environments' steps lie that arrived after `count` others."""
        return slice(count % self.size, count % self.size + self.stride)

    def observations(self, i: np.ndarray) -> np.ndarray:
        parts = [part.take(i, 0) for part in self.obs]
        return np.concatenate(parts, -1) if len(parts) > 1 else parts[0]

    def update_statistics(self, normalize: Normalizer, units: RewardUnits) -> None:
        """Pass on the new transitions a few hundred at a time, which is cheaper than singly."""
        latest = self.places(self.count - self.stride)
        is_due = self.count - self.shown >= min(256, self.size - self.stride, self.shown)
        if is_due or units.is_surprised(self.reward[latest][self.real[latest]]):
            i = np.arange(self.shown, self.count) % self.size
            i, self.shown = i[self.real[i]], self.count
            if len(i):
                normalize.update(normalize.tensor(self.observations(i)))
                units.update(self.reward[i], self.term[i])

    def draw(self, batch_size: int) -> np.ndarray:
        """Uniform picks among the stored transitions, numbered in the order of their arrival."""
        oldest, picks = max(0, self.count + self.stride - self.size), np.zeros(0, int)
        while len(picks) < batch_size:
            more = oldest + (self.rng.random(2 * batch_size) * (self.count - oldest)).astype(int)
            picks = np.concatenate([picks, more[self.real[more % self.size]]])
        return picks[:batch_size]


def check_budget(args: Args) -> None:
    steps = args.total_timesteps - args.num_envs + 1  # A run takes at least this many.
    if steps - steps % args.train_frequency <= args.learning_starts:
        raise RunError("--total-timesteps leaves no gradient step after --learning-starts")


def report_due(envs: Monitor, every: int) -> bool:
    """Whether the latest step passed a multiple of `every`, or was the run's last."""
    is_last = envs.steps + envs.num_envs > envs.args.total_timesteps
    return is_last or envs.steps % every < int(np.count_nonzero(envs.real))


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
    run("dqn", args, train(args), args.total_timesteps, judge)


if __name__ == "__main__":
    sys.path.append("")  # This lets module:name find a module in the current folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` then saves as Ctrl-C does.
    gc.freeze()  # The garbage collector need not go through the imports again and again.
    try:
        main(tyro.cli(Args))
    except (RunError, gym.error.Error, KeyboardInterrupt) as error:
        sys.exit(" ".join(str(error).split()) or "interrupted")
