"""Write a policy as an ONNX model, and check that model against the policy itself."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from . import RunError
from .episodes import Source
from .files import whole_file
from .policies import load_policy
from .runs import Run
from .scripts import script_of

NOT_FEED_FORWARD = ("flow_bc", "autoregressive_bc", "history_bc", "goal_bc", "q_learning")


def trial_observations(policy: Any, space: Any, count: int) -> Any:
    """A batch from the space. Real numbers lie where training saw them, so few are clipped."""
    from gymnasium.spaces import flatdim, flatten, unflatten
    from gymnasium.vector.utils import concatenate, create_empty_array

    from .onnx_policy import leaves

    space.seed(0)
    rows = np.array([flatten(space, space.sample()) for _ in range(count)], np.float64)
    real = [np.full(flatdim(part), part.dtype.kind == "f") for _, part in leaves(space)]
    mean, std = policy.normalize.mean.numpy(), policy.normalize.std.numpy()
    usual = np.random.default_rng(0).normal(mean, std, rows.shape)
    observations = [unflatten(space, row) for row in np.where(np.hstack(real), usual, rows)]
    batch: Any = create_empty_array(space, count)
    return concatenate(space, observations, batch)


def write_model(policy: Any, space: Any, greedy: bool, obs: Any, path: Path) -> dict[str, Any]:
    """Returns the model's inputs for these observations."""
    import torch

    from .onnx_policy import OnnxPolicy, leaves

    inputs = {name: np.ascontiguousarray(x) for name, x in leaves(space, obs)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # They concern the exporter's own insides.
        batch = torch.export.Dim("batch")
        torch.onnx.export(
            OnnxPolicy(policy, space, greedy).eval(),
            ([torch.as_tensor(x) for x in inputs.values()],),
            path,
            input_names=list(inputs),
            output_names=["action"],
            dynamic_shapes=([{0: batch}] * len(inputs),),
            external_data=False,
            verbose=False,
        )
    return inputs


def export(source: tyro.conf.OmitArgPrefixes[Source], out: Path) -> None:
    """Write a feed-forward policy as ONNX, from raw observations to the environment's actions.

    Args:
        out: An .onnx file.
    """
    import onnxruntime
    import onnxscript  # noqa: F401  (So that its absence is reported by name.)

    with whole_file(out, ".onnx") as path:
        if Run.open(source.run).script in NOT_FEED_FORWARD:
            raise RunError(f"{source.run} is not one pass of a network from a state to an action")
        policy, args = load_policy(source.run, source.script, **source.overrides())
        space = script_of(args).spaces(args).observation_space
        obs = trial_observations(policy, space, 256)
        inputs = write_model(policy, space, True, obs, path)
        (theirs,) = onnxruntime.InferenceSession(path).run(None, inputs)
        ours = policy.actor(greedy=True)(obs)
        close = np.isclose(theirs, ours, rtol=0, atol=1e-4 * np.abs(ours).max())
        if close.mean() < 0.99:  # Rounding may tip a rare tie between two choices.
            raise RunError("the ONNX model does not act as the policy's actor() does")
        if not (greedy := policy.greedy if source.greedy is None else source.greedy):
            write_model(policy, space, False, obs, path)
    print(f"saved to {out}; it takes {', '.join(inputs)}" + ("" if greedy else ", and samples"))
