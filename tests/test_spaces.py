"""Every kind of observation and action is learnable. The toys reject any illegal action."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.spaces import Box
from hypothesis import example, given
from hypothesis import strategies as st
from support import CLONING, FIVE, saved_run, score, short, start, summary, toy, trained

import bc
from tools.policies import load_policy

BUDGET = {
    "reinforce": dict(total_timesteps=8000, num_envs=20, learning_rate=0.01, critic_updates=1),
    "a2c_gae": dict(total_timesteps=6000, num_steps=2, learning_rate=0.02, critic_updates=1),
    "ppo": dict(total_timesteps=3000, num_steps=8, learning_rate=0.02, num_minibatches=1),
    "dqn": dict(total_timesteps=1500, learning_starts=100, train_frequency=8),
    "sac": dict(total_timesteps=800, learning_starts=200, train_frequency=1, batch_size=64),
    "bc": dict(num_updates=100),
    "dagger": dict(rounds=3, updates_per_round=50),
    "flow_bc": dict(num_updates=300, learning_rate=0.01),
}
DISCRETE = [
    ("far", "offset"),
    ("image", "discrete"),
    ("discrete", "offset"),
    ("tuple", "offset"),
    ("dict", "offset"),
]
CONTINUOUS = [
    ("far", "skewed"),
    ("image", "box"),
    ("discrete", "box"),
    ("tuple", "matrix"),
    ("dict", "skewed"),
]
CASES = [(name, *pair) for name in BUDGET if name not in ("sac", "flow_bc") for pair in DISCRETE]
CASES += [(name, *pair) for name in BUDGET if name != "dqn" for pair in CONTINUOUS]
CASES += [(name, "plain", "multi") for name in BUDGET if name not in ("dqn", "sac", "flow_bc")]
CASES += [(name, "picture", "int32") for name in ("ppo", "dqn", "bc", "dagger")]
CASES += [
    (name, obs, "box" if name in ("sac", "flow_bc") else "int32")
    for name, obs in zip(BUDGET, ["tiny", "clock", "counter"] * 3)
]
CASES += [(name, obs, "discrete") for name in ("ppo", "dqn", "bc") for obs in ("tiny", "clock")]
CASES += [(name, "plain", "unbounded") for name in BUDGET if name not in ("dqn", "sac")]


def on_cue(name, obs, act, monkeypatch):
    monkeypatch.setattr(toys, "leftward", toys.cue_expert(obs, act))
    return {**toy(name, "Cue", obs=obs, act=act), **BUDGET[name], "hidden": (32, 32)}


@pytest.mark.parametrize(("name", "obs", "act"), CASES)
def test_it_learns_the_answer_to_each_cue(name, obs, act, monkeypatch):
    # A policy that ignores the cue gets 0.85 at best, and one that takes the nearest bound 0.9.
    assert score(name, **on_cue(name, obs, act, monkeypatch)) > 0.92


def test_reloaded_in_a_new_process_a_policy_gives_the_same_actions(monkeypatch):
    obs, expected = np.array([[999, 1000.1], [1001, 1000.1]], np.float32), {}
    for name in FIVE + CLONING:
        settings = on_cue(name, "far", "offset" if name == "dqn" else "skewed", monkeypatch)
        saved_run(name, name, **{**settings, "eval_episodes": 1})
        policy = trained(name, **{**short(name), **settings})[0]
        torch.manual_seed(0)
        expected[name] = policy.actor(summary(name)["greedy"])(obs).tolist()
        if name != "flow_bc":  # the shared layout, read without the script that wrote it
            env = bc.make_env(load_policy(name)[1])
            expert = bc.load_run(Path(name), env)
            torch.manual_seed(0)
            assert expert(obs).tolist() == expected[name]
    program = f"""
import json, numpy, torch
from tools.policies import load_policy
for name in {list(expected)}:
    act = load_policy(name)[0].actor()
    torch.manual_seed(0)
    print(json.dumps(act(numpy.array({obs.tolist()}, "float32")).tolist()))
"""
    lines = start([sys.executable, "-c", program]).communicate()[0].splitlines()
    assert [json.loads(line) for line in lines] == list(expected.values())


edges = st.floats(-1e6, 1e6, width=32) | st.sampled_from(
    [-np.inf, np.inf, float(np.finfo("f").max)]
)


@given(edges, edges, st.floats(-50, 50, width=32), st.sampled_from([np.float32, np.float64]))
def test_any_output_maps_to_a_legal_action_and_back(a, b, output, dtype):
    if a == b and np.isinf(a):
        return
    space = Box(np.array([min(a, b)], dtype), np.array([max(a, b)], dtype), dtype=dtype)
    to_env = bc.ActionMap(space)
    action = to_env(np.array([[output]], np.float32))
    assert space.contains(action[0])
    policy = SimpleNamespace(to_env=to_env, normalize=bc.Normalizer(space))
    assert space.contains(to_env(np.array([[output]], np.float32), squashed=True)[0])
    assert to_env(bc.as_pairs(policy, bc.Demos(action, action))[1].numpy()) == pytest.approx(
        action, rel=1e-5, abs=0.2
    )


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.sampled_from([0, 1000]))
@example([47], 1000)  # in float32, 47 × (1 / 47) is not 1
def test_running_statistics_equal_those_of_all_the_rows(sizes, offset):
    rows = torch.randn(sum(sizes), 2, generator=torch.Generator().manual_seed(0)) + offset
    rows[:, 1] = offset + 0.1
    normalize = bc.Normalizer(Box(-np.inf, np.inf, [2]))
    for part in rows.split(sizes):
        normalize.update(part)
    assert normalize.mean.tolist() == pytest.approx(rows.double().mean(0).tolist(), abs=1e-3)
    assert normalize.var[0].item() == pytest.approx(rows[:, 0].numpy().var(dtype=float), abs=1e-3)
    assert normalize.std[1] == 1 and (normalize(rows)[:, 1] == 0).all()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_the_fast_sampler_draws_from_the_policy(env_id):
    torch.manual_seed(0)
    env = gym.make(env_id)
    policy = bc.Policy(env, bc.Args())
    torch.nn.init.normal_(policy.net[-1].bias)
    obs = np.zeros((20_000, *env.observation_space.shape), np.float32)
    pi = policy(torch.as_tensor(obs))
    ours, theirs = bc.choose(policy, obs).astype(float), pi.sample().double().numpy()
    assert (ours.mean(), ours.std()) == pytest.approx((theirs.mean(), theirs.std()), abs=0.02)
    assert (bc.choose(policy, obs, greedy=True) == pi.mode.detach().numpy()).all()
