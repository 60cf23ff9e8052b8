"""An exported policy gives the actions of `actor()` in ONNX Runtime."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from support import one_line, saved_run, summary, tool, toy

import ppo
from tools.onnx_policy import leaves
from tools.policies import load_policy


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("a2c_gae", toy("ppo", "Cue", obs="clock", act="matrix")),
        ("sac", toy("sac", "Cue", obs="tuple", act="skewed")),
        ("dqn", toy("dqn", "Cue", obs="picture", act="offset")),
        ("ppo", toy("ppo", "Jobs", act="multi") | {"wrappers": ("tools.wrappers:ActionMask",)}),
    ],
)
def test_raw_observations_give_the_environments_actions(name, task):
    tool("export", saved_run(name, **task), "--out", "my pölicy.onnx", "--greedy")
    policy, args = load_policy("run")
    for count in (1, 9):
        envs = gym.vector.SyncVectorEnv([partial(ppo.make_env, args)] * count)
        obs, _ = envs.reset(seed=0)
        inputs = dict(leaves(envs.single_observation_space, obs))
        (action,) = onnxruntime.InferenceSession("my pölicy.onnx").run(None, inputs)
        assert envs.action_space.contains(action) and action.dtype == envs.action_space.dtype
        assert action == pytest.approx(policy.actor(greedy=True)(obs), abs=1e-5)


def test_a_policy_that_samples_is_exported_sampling():
    tool("export", saved_run("ppo", **toy("ppo", "Corridor")), "--out", "p.onnx")
    obs = np.zeros((20_000, 1), np.float32)
    (action,) = onnxruntime.InferenceSession("p.onnx").run(None, {"observation": obs})
    assert not summary()["greedy"]
    assert action.mean() == pytest.approx(load_policy("run")[0].actor()(obs).mean(), abs=0.02)


def test_other_policies_are_refused():
    assert "one pass" in one_line(tool, "export", saved_run("flow_bc"), "--out", "p.onnx")
