"""Pictures, action masks, and the wrappers that bring a task into those forms."""

import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from support import refusal, saved_run, score, short, summary, tool, toy, trained

import dqn
import ppo
from tools.policies import load_policy

MASK = ("tools.wrappers:ActionMask",)


@pytest.mark.parametrize(
    ("shape", "dtype", "channels"),
    [
        ((7, 7), bool, 1),
        ((7, 7, 3), np.uint8, 3),
        ((7, 7, 20), np.uint8, 20),
        ((10, 10, 10), bool, 10),
        ((12, 8, 8), bool, 12),
        ((4, 84, 84), np.uint8, 4),
        ((210, 160, 3), np.uint8, 3),
        ((3, 210, 160), np.uint8, 3),
        ((4, 96, 96, 3), np.uint8, 12),
        ((6, 7), np.uint8, None),
        ((128,), np.uint8, None),
        ((84, 84), np.float32, None),
    ],
)
def test_what_counts_as_a_picture(shape, dtype, channels):
    encoder = ppo.Encoder(Box(0, 1, shape, dtype))
    assert (encoder.conv[0].in_channels if encoder.pixels else None) == channels
    assert encoder(encoder.tensor(np.ones((5, *shape), dtype))).shape == (5, encoder.size)


def test_the_layouts_of_one_picture_give_the_same_features():
    stack = np.random.default_rng(0).integers(256, size=(5, 2, 9, 11, 3), dtype=np.uint8)
    first = stack.transpose(0, 1, 4, 2, 3).reshape(5, 6, 9, 11)
    features = []
    for pictures in (first, first.transpose(0, 2, 3, 1), stack.transpose(0, 4, 2, 3, 1)):
        torch.manual_seed(0)
        encoder = ppo.Encoder(Box(0, 255, pictures.shape[1:], np.uint8))
        features.append(encoder(encoder.tensor(pictures)))
    torch.testing.assert_close(features[0], features[1])
    torch.testing.assert_close(features[0], features[2])


def test_the_other_entries_of_a_dict_reach_the_network_beside_its_picture():
    encoder = ppo.Encoder(Dict(a=Box(0, 9, [1]), b=Box(0, 1, [7, 7], bool), c=Box(0, 9, [1])))
    obs = dict(a=np.float32([[2]]), b=np.ones((1, 7, 7), bool), c=np.float32([[3]]))
    features = encoder(encoder.tensor(obs))[0]
    assert (len(features), features[0], features[-1]) == (16 * 5 * 5 + 2, 2, 3)


def test_convolutions_see_a_grain_that_a_dense_network_misses():
    settings = dict(toy("bc", "Grain"), expert="toys:upright", demo_episodes=300, num_updates=150)
    settings |= dict(batch_size=32, eval_episodes=200)
    assert score("bc", **settings) > 0.95
    flat = dict(wrappers=("gymnasium.wrappers:FlattenObservation",), expert="toys:upright_row")
    assert score("bc", **settings | flat) < 0.7


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_rewards_alone_train_the_convolutions(name):
    more = (
        dict(num_steps=32) if name == "ppo" else dict(learning_starts=200, batch_size=32, n_step=1)
    )
    task = toy(name, "Grain")
    assert score(name, **task, **more, total_timesteps=3000) > 0.9


def test_replay_keeps_the_dtype_and_each_picture_once():
    args = dqn.Args(**toy("dqn", "Cue", obs="picture"), buffer_size=16_000)
    with dqn.open_envs(args) as envs:
        assert 16_000 * 192 < bytes_of(dqn.ReplayBuffer(args, envs)) < 16_000 * 192 * 1.1


def bytes_of(buffer):
    return sum(getattr(x, "nbytes", 0) for x in [*vars(buffer).values(), *buffer.obs])


def test_replay_keeps_a_picture_small_beside_floats_and_gives_both_back():
    space = Dict(a=Box(0, 9, [2], np.float64), b=Box(0, 255, [32, 32], np.uint8), c=Discrete(3))
    space.seed(0)
    obs, next_obs = (dqn.as_rows(space, [space.sample(), space.sample()]) for _ in range(2))
    envs = SimpleNamespace(num_envs=2, obs=obs)
    envs.single_observation_space, envs.single_action_space = space, Discrete(2)
    buffer = dqn.ReplayBuffer(dqn.Args(buffer_size=1000), envs)
    buffer.add(obs, np.zeros(2), np.zeros(2), next_obs, np.zeros(2), np.ones(2))
    assert bytes_of(buffer) < 1000 * 1024 * 1.1
    np.testing.assert_array_equal(buffer.observations(np.arange(4)), [*obs, *next_obs], strict=True)


def test_a_mask_in_the_shape_of_a_board_is_not_the_picture():
    board = Dict(action_mask=Box(0, 1, [8, 8], np.uint8), observation=Box(0, 1, [8, 8, 3], bool))
    assert ppo.Encoder(board).pixels == slice(64, 256)


def test_rare_values_beside_a_picture_stay_distinct():
    encoder = ppo.Encoder(Dict(a=Box(0, 999, [1]), b=Box(0, 1, [7, 7], bool)))
    rows = torch.zeros(1024, 50)
    rows[1:3, 0] = torch.tensor([100, 900])
    encoder.update(rows)
    torch.testing.assert_close(encoder(rows[:3])[:, 0], torch.tensor([0, 10 / 9, 10]))


def test_pictures_are_scored_without_being_kept_and_recorded_in_their_dtype():
    task = toy("dqn", "Steady", obs="picture", length=1000)
    saved_run("dqn", **task, eval_episodes=1, num_envs=1, total_timesteps=200)
    peaks = []
    for length in (30, 1000):
        tracemalloc.start()
        tool(
            "eval",
            "run",
            "--episodes",
            1,
            "--env-kwargs",
            task["env_kwargs"].replace("1000", str(length)),
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 1000 * 192 / 2
    tool("record", "run", "--episodes", 1, "--out", "d.npz")
    assert np.load("d.npz")["observations"].dtype == np.uint8
    assert trained("bc", **task, demos="d.npz", num_updates=1)[0].normalize.pixels
    np.savez("scaled.npz", observations=np.full((3, 192), 0.5), actions=[0, 1, 0])
    assert "uint8" in refusal("bc", **task, demos="scaled.npz")


LEARNERS = {
    "ppo": dict(total_timesteps=3000, num_steps=16, ent_coef=0.01, gamma=0.5),
    "a2c_gae": dict(total_timesteps=4000, num_steps=4, ent_coef=0.01, gamma=0.5),
    "reinforce": dict(total_timesteps=3000, learning_rate=0.01, critic_updates=1),
    "dqn": dict(total_timesteps=2000, learning_starts=200, n_step=1),
    "bc": dict(expert="toys:next_job", demo_episodes=20, num_updates=100),
    "dagger": dict(expert="toys:next_job", rounds=2, updates_per_round=50, beta=0.5),
}


@pytest.mark.parametrize(
    ("name", "act"),
    [(n, a) for n in LEARNERS for a in ("discrete", "multi") if (n, a) != ("dqn", "multi")],
)
def test_a_mask_is_obeyed_in_training_and_by_the_tools(name, act):
    task = toy(name, "Jobs", act=act, method=name == "a2c_gae")  # A forbidden action would raise.
    saved_run(name, **task | LEARNERS[name], wrappers=MASK, eval_episodes=20)
    assert summary()["eval_return"] == 4
    tool("record", "run", "--no-greedy", "--out", "d.npz")
    pupil = toy("ppo", "Jobs", act=act) | dict(wrappers=MASK, num_updates=100)
    assert score("bc", **pupil, demos="d.npz") == score("bc", **pupil, expert="run") == 4


def test_probabilities_and_entropy_cover_the_allowed_choices_only():
    space = Dict(action_mask=Box(0, 1, [5], np.uint8))
    env = gym.Wrapper(gym.make("CartPole-v1"))
    env.observation_space, env.action_space = space, MultiDiscrete([3, 2])
    policy = ppo.Policy(env, ppo.Args())
    pi = policy(torch.tensor([[1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 0, 0]]))
    assert pi.entropy()[:2].tolist() == pytest.approx(np.log([2, 6]), abs=0.01)
    assert pi.log_prob(torch.tensor([2, 1]))[0].exp().item() == pytest.approx(0.5, abs=0.01)
    gradients = torch.autograd.grad(pi.entropy().sum(), list(policy.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("double_q", [True, False])
def test_the_max_of_dqn_passes_over_forbidden_actions(double_q):
    args = dqn.Args(**toy("dqn", "Jobs"), wrappers=MASK, hidden=())
    q = dqn.QNetwork(dqn.make_env(args), args)
    q.net.load_state_dict({"0.weight": torch.zeros(3, 6), "0.bias": torch.tensor([0.1, 0.3, 0.2])})
    obs = torch.tensor([[1, 0, 1, 0, 1, 0], [1, 1, 0, 0, 0, 1]])  # The mask comes first.
    assert dqn.next_value(q, q, obs, double_q).tolist() == pytest.approx([2, 3])


def test_faulty_masks_are_named():
    assert "action_masks()" in refusal("ppo", wrappers=MASK)
    np.savez("d.npz", observations=[[0, 1, 1, 1, 0, 0]], actions=[0])
    assert "forbids" in refusal("bc", **toy("ppo", "Jobs"), wrappers=MASK, demos="d.npz")


def test_binary_actions_go_through_their_wrapper():
    task = toy("ppo", "Cue", act="binary") | dict(wrappers=("tools.wrappers:BinaryActions",))
    saved_run("ppo", **short("ppo", **task, total_timesteps=2000, eval_episodes=20))
    assert summary()["eval_return"] == 1 and load_policy(Path("run"))[0].to_env.discrete


def test_many_pictures_at_once_give_the_features_of_each_alone():
    encoder = ppo.Encoder(Box(0, 255, (210, 160, 3), np.uint8))
    rows = torch.randint(256, (5, 9, 210 * 160 * 3), dtype=torch.uint8)
    alone = torch.cat([encoder(row[None]) for row in rows.flatten(0, 1)])
    torch.testing.assert_close(encoder(rows), alone.unflatten(0, (5, 9)))
