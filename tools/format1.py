"""Make a policy of format 1 act as it did when it was saved."""

import json
from types import SimpleNamespace
from typing import Any

from .scripts import env_keywords

STEP_LIMIT = 1000  # It ended every episode of an environment that had no limit of its own.


def keep_step_limit(args: Any, env: Any) -> None:
    if not (env.spec and env.spec.max_episode_steps):
        args.env_kwargs = json.dumps({**env_keywords(args), "max_episode_steps": STEP_LIMIT})


def make_policy(kind: type, env: Any, args: Any) -> Any:
    """Every observation was a row of float32 to it, even a picture or an action mask."""
    import numpy as np
    from gymnasium.spaces import Box, flatdim

    rows = Box(-np.inf, np.inf, [flatdim(env.observation_space)])
    policy = kind(SimpleNamespace(observation_space=rows, action_space=env.action_space), args)
    policy.normalize.space = env.observation_space
    return policy


def complete_weights(weights: dict[str, Any], policy: Any) -> dict[str, Any]:
    """Its Q-network's outputs were rewards already, which is what untouched units make of them."""
    units = {key: x for key, x in policy.state_dict().items() if key.startswith("units.")}
    return {**units, **weights}
