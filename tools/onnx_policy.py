"""A policy's `actor` in tensors alone, which is what the ONNX exporter can follow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor, nn
from torch.distributions import Distribution, Independent

from . import RunError


def leaves(space: Any, obs: Any = None, name: str = "observation") -> Iterator[tuple[str, Any]]:
    """The name of each input, in the order of flattening, with its space or its part of `obs`."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from leaves(part, None if obs is None else obs[key], f"{name}.{key}")
    elif isinstance(space, Box | Discrete | MultiBinary | MultiDiscrete):
        yield name, space if obs is None else obs
    else:
        raise RunError(f"ONNX has no input for {space}")


def columns(space: Any, x: Tensor) -> Tensor:
    """One input as `gym.spaces.flatten` lays it out, where each choice gets a column of its own."""
    x = x.reshape(x.shape[0], -1)
    if isinstance(space, Box | MultiBinary):
        return x
    sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
    values = np.hstack([np.arange(n) + start for n, start in zip(sizes, np.ravel(space.start))])
    return x.long()[:, torch.tensor(np.arange(len(sizes)).repeat(sizes))] == torch.tensor(values)


class OnnxPolicy(nn.Module):
    """From a list of raw inputs to the environment's actions."""

    def __init__(self, policy: Any, space: Any, greedy: bool) -> None:
        super().__init__()
        self.policy, self.greedy = policy.requires_grad_(False), greedy
        self.spaces = [part for _, part in leaves(space)]

    def forward(self, inputs: list[Tensor]) -> Tensor:
        dtype, to_env = self.policy.normalize.mean.dtype, self.policy.to_env
        rows = torch.cat([columns(*pair).to(dtype) for pair in zip(self.spaces, inputs)], dim=1)
        action = self.choose(rows).reshape(-1, *to_env.low.shape)
        if getattr(self.policy, "squashed", None) is not None:
            action = torch.where(torch.tensor(to_env.bounded), action.tanh(), action)
        center, radius = torch.tensor(to_env.center), torch.tensor(to_env.radius)
        action = center + radius * action.to(center.dtype)
        if not to_env.discrete:
            action = action.maximum(to_env.low.to(action)).minimum(to_env.high.to(action))
        return action.to(torch.from_numpy(np.zeros(0, to_env.dtype)).dtype)

    def choose(self, rows: Tensor) -> Tensor:
        policy = self.policy
        if hasattr(policy, "choose"):  # SAC's policy gives μ and σ, for standardised rows.
            return self.gaussian(*policy(policy.normalize(rows)))
        out = policy(rows)
        if not isinstance(out, Distribution):  # A Q-network gives values, and samples ε-greedily.
            if self.greedy:
                return out.argmax(-1)
            explore = torch.rand_like(out[:, :1]) < policy.end_e
            return torch.where(explore, policy.allowed(torch.rand_like(out), rows), out).argmax(-1)
        pi: Any = out.base_dist if isinstance(out, Independent) else out
        if not policy.to_env.discrete:
            return self.gaussian(pi.loc, pi.scale)
        gumbel = 0 if self.greedy else -(-torch.rand_like(pi.logits).log()).log()
        return (pi.logits + gumbel).argmax(-1)

    def gaussian(self, mean: Tensor, std: Tensor) -> Tensor:
        return mean if self.greedy else mean + std * torch.randn_like(mean)
