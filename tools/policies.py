"""Rebuild the policy of a run, with the script that trained it."""

import dataclasses
import random
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import RunError, format1
from .imports import allow, saved_env_id, saved_wrapper
from .runs import Run, source_digest
from .scripts import SCRIPTS, load_file, load_script, script_of


class TablePolicy:
    """Gives a table of action values the interface of the networks."""

    greedy = True

    def __init__(self, path: Path, env: Any, args: Any) -> None:
        self.script, self.space, self.args = script_of(args), env.observation_space, args
        states, self.row_of, self.first_action = self.script.table_layout(env)
        self.rng = random.Random(args.seed)
        try:
            self.q = np.load(path, allow_pickle=False).astype(float)
        except Exception:  # numpy has many ways to reject a file.
            raise RunError(f"{path} is missing or damaged") from None
        if self.q.shape != (states, env.action_space.n):
            raise RunError(f"{path}, of shape {self.q.shape}, does not fit {args.env_id}")

    def actor(self, greedy: bool | None = None) -> Callable[[Any], np.ndarray]:
        from gymnasium.spaces import flatdim, unflatten

        epsilon = 0 if (self.greedy if greedy is None else greedy) else self.args.epsilon

        def act(obs: Any) -> np.ndarray:
            if isinstance(obs, tuple):
                obs = zip(*obs)
            elif np.shape(obs)[1:] == (flatdim(self.space),):
                obs = [unflatten(self.space, row) for row in obs]
            rows = (self.q[self.row_of(o)] for o in obs)
            actions = [self.script.epsilon_greedy(row, epsilon, self.rng) for row in rows]
            return self.first_action + np.array(actions)

        return act


def load_policy(
    folder: str | Path, script: str | Path | None = None, **overrides: Any
) -> tuple[Any, Any]:
    """A run's policy on the CPU, and its `Args` with any fields replaced by `overrides`.

    `script` is the file of an edited copy that trained the run.
    """
    run = Run.open(folder)
    module = load_file(script) if script else load_script(run.script)
    if run.script == "td_prediction":
        raise RunError(f"{folder} holds values, not a policy")
    args = saved_args(run, module, overrides)
    env = module.spaces(args)
    if run.config["format"] == 1:
        format1.keep_step_limit(args, env)
    return rebuild(run, module, env, args), args


def saved_args(run: Run, module: Any, overrides: dict[str, Any]) -> Any:
    """The run's flags. Those that name code are checked, unless the user has given them again."""
    allow(overrides)
    saved = {**run.args, "device": "cpu", **overrides}
    is_own = bool(run.source) and run.config.get("stamp") == module.stamp(
        run.folder, SimpleNamespace(env_id=run.args.get("env_id"))
    )
    if "env_id" in run.args and "env_id" not in overrides:
        saved["env_id"] = saved_env_id(saved["env_id"], run.folder, is_own)
    if "wrappers" not in overrides:
        wrappers = np.ravel(saved.get("wrappers", []))
        saved["wrappers"] = tuple(saved_wrapper(each, run.folder, is_own) for each in wrappers)
    names = {field.name for field in dataclasses.fields(module.Args)}
    try:
        return module.Args(**{key: value for key, value in saved.items() if key in names})
    except (TypeError, ValueError) as error:
        raise RunError(f"{run.folder}: config.json has a bad setting: {error}") from None


def rebuild(run: Run, module: Any, env: Any, args: Any, flag: str = "--script") -> Any:
    """The run's policy for the spaces of `env`, which acts greedily or samples as the run did."""
    if run.script == "q_learning":
        policy: Any = TablePolicy(run.folder / "table.npy", env, args)
    else:
        import torch

        kind = policy_class(run, module)
        with torch.random.fork_rng(devices=[]):  # Making a network draws random numbers.
            is_old = run.config["format"] == 1
            policy = format1.make_policy(kind, env, args) if is_old else kind(env, args)
        load_weights(run, module, policy, args.env_id, flag)
    policy.greedy = bool(run.summary().get("greedy", policy.greedy))
    return policy


def policy_class(run: Run, module: Any) -> type:
    """The one class of the script that can act. An edited copy may have renamed it."""
    usual = SCRIPTS.get(run.script, ("", ""))[1]
    actors = [x for x in vars(module).values() if isinstance(x, type) and hasattr(x, "actor")]
    kind = actors[0] if len(actors) == 1 else getattr(module, usual, None)
    if kind is None:
        raise RunError(f"{module.__file__} has no class {usual}, nor one other with an `actor`")
    return kind


def load_weights(run: Run, module: Any, policy: Any, task: str, flag: str = "") -> None:
    """Put the run's weights into a policy on the CPU, if that then acts as the run's own did.

    `flag` is the one by which the user could name the right script.
    """
    import torch

    path, is_same = run.folder / "policy.pt", run.source == source_digest(Path(module.__file__))
    can_help = flag and run.source and not is_same
    advice = f"; give {flag} the {run.name}.py that trained it" if can_help else ""
    bounds = policy.to_env.low.clone(), policy.to_env.high.clone()
    try:
        weights = torch.load(path, weights_only=True, map_location="cpu")
    except Exception as error:  # torch has many ways to reject a file.
        raise RunError(f"{path} is missing or damaged ({type(error).__name__})") from None
    try:
        is_old = run.config["format"] == 1
        policy.load_state_dict(format1.complete_weights(weights, policy) if is_old else weights)
    except RuntimeError, TypeError:
        network = f"{Path(module.__file__).name}'s network"
        raise RunError(f"{path} does not fit {network} for {task}{advice}") from None
    policy.eval()  # It acts in float32, even while another network trains with --bfloat16.
    if not (policy.to_env.low.equal(bounds[0]) and policy.to_env.high.equal(bounds[1])):
        raise RunError(f"{path} was trained for other actions than those of {task}")
    if not is_same and hasattr(weights, "probe") and not repeats(module, policy, weights.probe):
        raise RunError(f"{path} acts differently in {Path(module.__file__).name}{advice}")


def repeats(module: Any, policy: Any, saved: list[Any]) -> bool:
    """Whether the policy does what the probe recorded. Rounding may tip one of its choices."""
    obs, *expected = saved
    for old, new in zip(expected, module.probe(policy.actor(greedy=True), obs)):
        if old.shape != new.shape:
            return False
        close = (new - old).abs() <= 1e-3 * old.double().abs().max()
        if close.reshape(len(obs), -1).all(1).sum() < len(obs) - 1:
            return False
    return True
