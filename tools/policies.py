"""Rebuild the policy of a run, with the class of the script that trained it."""

import dataclasses
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from . import RunError
from .runs import Run
from .scripts import SCRIPTS, load_script


class TablePolicy:
    """Gives a table of action values the interface of the networks."""

    def __init__(self, path: Path, env: Any, args: Any) -> None:
        self.script, self.space, self.args = load_script("q_learning"), env.observation_space, args
        states, self.row_of, self.first_action = self.script.table_layout(env)
        self.rng = random.Random(args.seed)
        try:
            self.q = np.load(path, allow_pickle=False).astype(float)
        except Exception as error:  # numpy has many ways to reject a file
            raise RunError(f"cannot read {path}: {error}") from None
        if self.q.shape != (states, env.action_space.n):
            raise RunError(f"{path}, of shape {self.q.shape}, does not fit {args.env_id}")

    def actor(self, greedy: bool = True) -> Callable[[np.ndarray], np.ndarray]:
        from gymnasium.spaces import unflatten

        epsilon = 0 if greedy else self.args.epsilon

        def act(obs: np.ndarray) -> np.ndarray:
            rows = (self.q[self.row_of(unflatten(self.space, o))] for o in obs)
            actions = [self.script.epsilon_greedy(row, epsilon, self.rng) for row in rows]
            return self.first_action + np.array(actions)

        return act


def load_policy(folder: str | Path, **overrides: Any) -> tuple[Any, Any]:
    """A run's policy on the CPU, and its `Args` with any fields replaced by `overrides`."""
    import torch

    run = Run.open(folder)
    script = load_script(run.script)
    if run.script == "td_prediction":
        raise RunError(f"{folder} holds values, not a policy")
    module, colon, _ = str(run.args.get("env_id")).partition(":")
    location = Path(*module.split(".")).resolve()
    if colon and "env_id" not in overrides and location.is_relative_to(run.folder.resolve()):
        raise RunError(f"{folder} would run its own code, {module}; to allow that, give --env-id")

    saved = {**run.args, "device": "cpu", **overrides}
    names = {field.name for field in dataclasses.fields(script.Args)}
    args = script.Args(**{key: value for key, value in saved.items() if key in names})
    env, path = script.make_env(args), run.folder / "policy.pt"
    if run.script == "q_learning":
        return TablePolicy(run.folder / "table.npy", env, args), args

    with torch.random.fork_rng(devices=[]):  # making a network draws random numbers
        policy = getattr(script, SCRIPTS[run.script][1])(env, args)
    bounds = policy.to_env.low.clone(), policy.to_env.high.clone()
    try:
        weights = torch.load(path, weights_only=True)
    except Exception as error:  # torch has many ways to reject a file
        raise RunError(f"{path} is missing or damaged ({type(error).__name__})") from None
    try:
        policy.load_state_dict(weights)
    except (RuntimeError, TypeError):
        raise RunError(f"{path} does not fit {run.script}'s network for {args.env_id}") from None
    if not (policy.to_env.low.equal(bounds[0]) and policy.to_env.high.equal(bounds[1])):
        raise RunError(f"{path} was trained for other actions than {env.action_space}")
    return policy, args
