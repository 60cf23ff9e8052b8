"""Start training from another run's policy, gently enough not to lose what it knows."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import RunError
from .policies import load_weights, policy_class
from .runs import Run

if TYPE_CHECKING:
    from torch import Tensor

GENTLE_RATE = 3e-4
GENTLE_PPO = dict(num_steps=1024, num_minibatches=8, clip_coef=0.1, early_ent_coef=0.0)
LOG_STDS = (-2.0, -2.5, -3.0, -3.5, -4.0, -4.5)  # A clone's Gaussian is too narrow to learn from.
CRITIC_STEPS = 10_000  # The policy waits this long, but at most a fifth of the run.
SHAPE = ("hidden", "layer_norm", "value_scale", "chunk_size")  # The weights need the same ones.


def gentle_defaults(defaults: Any, folder: Path) -> dict[str, Any]:
    """Changes to the defaults: the run's network and, for learning from rewards, a low rate."""
    saved = Run.open(folder).args
    changes = {key: saved[key] for key in SHAPE if key in saved and hasattr(defaults, key)}
    changes = {key: tuple(x) if isinstance(x, list) else x for key, x in changes.items()}
    if hasattr(defaults, "total_timesteps"):
        changes["learning_rate"] = GENTLE_RATE
    if hasattr(defaults, "clip_coef"):
        changes |= {key: x for key, x in GENTLE_PPO.items() if hasattr(defaults, key)}
    return changes


class WarmStart:
    """Loads the weights, and holds the policy still while a new critic catches up with it."""

    def __init__(self, folder: Path, script: Any, args: Any) -> None:
        self.script, self.args, self.step, self.waits, self.pace = script, args, 0, 0, 1.0
        run = Run.open(folder)
        script.set_up_torch(args)
        self.source = policy_class(run, script)(script.spaces(args), args)
        load_weights(run, script, self.source, args.env_id)
        if not hasattr(args, "total_timesteps"):
            if getattr(self.source, "squashed", None) is not None:
                raise RunError(f"{folder} squashes its actions, and cloning does not")
        elif hasattr(self.source, "log_std") and self.source.log_std.min() < LOG_STDS[0]:
            self.widen()

    def widen(self) -> None:
        """Take the widest Gaussian that costs under a tenth of the return, and a pace to match."""
        args = dataclasses.replace(self.args, eval_episodes=8, seed=self.args.seed ^ 2**41)
        greedy = self.script.evaluate(self.source, args, greedy=True).mean()
        log_std = self.source.log_std.detach()
        own = log_std.clone()
        for least in LOG_STDS:
            log_std.copy_(own.clamp(min=least))
            sampled = self.script.evaluate(self.source, args, greedy=False).mean()
            if sampled >= greedy - abs(greedy) / 10:
                break
        # A step of the mean changes a narrow policy more, in proportion to 1/σ.
        self.pace = math.exp(least - LOG_STDS[0])

    def choices(self) -> dict[str, Any]:
        """What it does beyond the flags, for the run's config."""
        log_std = self.source.log_std.tolist() if hasattr(self.source, "log_std") else None
        return dict(critic_steps=self.waits, log_std=log_std, rate_factor=self.pace)

    def apply(self, state: dict[str, Any]) -> None:
        policy = state["policy"]
        for network in (policy, state.get("q_bar", policy)):
            network.load_state_dict(self.source.state_dict())
        policy.normalize.update = lambda rows: None  # New statistics would change what it sees.
        if {"critic", "critics"} & state.keys():
            self.waits = min(CRITIC_STEPS, self.args.total_timesteps // 5)
            import torch  # It takes seconds, which commands such as `convert` should not wait for.

            moves = torch.zeros((), device=self.args.device)  # A tensor, so that --compile sees it.
            self.hold_still({*policy.parameters(), state.get("log_alpha")}, moves)
            anneal = self.script.Adam.anneal

            def anneal_gently(optimizer: Any, rate: float, progress: float) -> None:
                moves.fill_(self.step >= self.waits)
                moves_policy = optimizer.weights[0] is next(policy.parameters())
                pace = self.pace if moves_policy and self.step >= self.waits else 1
                anneal(optimizer, rate * pace, progress)

            self.script.Adam.anneal = anneal_gently

    def hold_still(self, held: set[Any], moves: Tensor) -> None:
        """The gradients of these weights count as 0 for as long as `moves` is 0."""
        step = self.script.Adam.step

        def step_some(optimizer: Any, grads: list[Tensor]) -> None:
            step(
                optimizer, [g * moves if w in held else g for w, g in zip(optimizer.weights, grads)]
            )

        self.script.Adam.step = step_some
