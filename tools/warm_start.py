"""Start training from another run's policy, gently enough not to lose what it knows."""

import copy
from pathlib import Path
from typing import Any

from . import RunError
from .policies import load_weights
from .runs import Run

GENTLE_RATE = 3e-4
LEAST_LOG_STD = -2.0  # A clone's Gaussian is too narrow to learn from.
CRITIC_STEPS = 10_000  # The policy waits this long, but at most a fifth of the run.
SHAPE = ("hidden", "layer_norm", "value_scale", "chunk_size")  # The weights need the same ones.


def gentle_defaults(defaults: Any, folder: Path) -> dict[str, Any]:
    """Changes to the defaults: the run's network and, for learning from rewards, a low rate."""
    saved = Run.open(folder).args
    changes = {key: saved[key] for key in SHAPE if key in saved and hasattr(defaults, key)}
    changes = {key: tuple(x) if isinstance(x, list) else x for key, x in changes.items()}
    if hasattr(defaults, "total_timesteps"):
        changes["learning_rate"] = GENTLE_RATE
    return changes


class WarmStart:
    """Loads the weights, and holds the policy still while a new critic catches up with it."""

    def __init__(self, folder: Path, script: Any, args: Any) -> None:
        self.run, self.script, self.args, self.step = Run.open(folder), script, args, 0
        self.from_rewards = hasattr(args, "total_timesteps")
        self.waits = min(CRITIC_STEPS, args.total_timesteps // 5) if self.from_rewards else 0

    def choices(self) -> dict[str, Any]:
        """What it does beyond the flags, for the run's config."""
        return dict(frozen_statistics=True, least_log_std=LEAST_LOG_STD, critic_steps=self.waits)

    def apply(self, state: dict[str, Any]) -> None:
        policy = state["policy"]
        checked = copy.deepcopy(policy).cpu()
        load_weights(self.run, self.script, checked, self.args.env_id)
        policy.load_state_dict(checked.state_dict())
        if not self.from_rewards and getattr(policy, "squashed", None) is not None:
            raise RunError(f"{self.run.folder} squashes its actions, and cloning does not")
        if "q_bar" in state:
            state["q_bar"].load_state_dict(policy.state_dict())
        if hasattr(policy, "log_std"):
            policy.log_std.detach().clamp_(min=LEAST_LOG_STD)
        policy.normalize.update = lambda rows: None  # New statistics would change what it sees.
        if {"critic", "critics"} & state.keys():
            for weight in policy.parameters():
                weight.register_hook(lambda grad: grad * (self.step >= self.waits))
