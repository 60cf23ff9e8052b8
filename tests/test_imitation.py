"""The cloning scripts' data, and what each of them can represent."""

import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from support import CLONING, Trap, refusal, saved_run, short, toy, trained, vector

import bc
import dagger
import flow_bc
from extras import autoregressive_bc, goal_bc, history_bc
from tools.scripts import load_script
from tools.stages import episodes_of

READERS = [*CLONING, "autoregressive_bc", "history_bc", "goal_bc"]


def final(reports):
    return [policy for policy, _ in reports][-1]


def clean(name):
    """Two episodes for the script's default task."""
    env, rng = gym.make(load_script(name).Args().env_id), np.random.default_rng(0)
    size, space = env.observation_space.shape[0], env.action_space
    actions = (
        rng.choice([-9, 0.5, 9], (10, *space.shape)).clip(space.low, space.high)
        if space.shape
        else rng.integers(2, size=10)
    )
    return dict(
        observations=rng.normal(size=(10, size)).astype(np.float32),
        actions=actions.astype(space.dtype),
        terminals=np.arange(10) == 3,
        timeouts=np.arange(10) == 9,
        final_observations=np.ones((2, size), np.float32),
    )


def weights_from(name, arrays):
    np.savez("my démos.npz", **arrays)
    budget = dict(chunk_size=3) if name == "flow_bc" else {}
    budget |= {} if name == "dagger" else dict(num_updates=5)
    return vector(trained(name, **short(name, demos="my démos.npz", **budget))[0])


@pytest.mark.parametrize("name", READERS)
def test_files_as_people_save_them_give_the_same_weights(name):
    good = clean(name)
    actions, discrete = good["actions"], good["actions"].ndim == 1
    variants = [
        {key: value.astype(np.float64) for key, value in good.items()},
        {key: np.asfortranarray(value) for key, value in good.items()},
        {key: good[key].astype(np.uint8)[:, None] for key in ("terminals", "timeouts")},
        {"timeouts": np.zeros(10, bool)},  # the last episode was cut short
        {"infos": np.array([{}], object), "notes": "mine"},
        {
            "actions": actions[:, None]
            if discrete
            else np.where(actions == 0.5, 0.5, 7 * actions).squeeze()
        },
    ]
    expected = weights_from(name, good)
    for changes in variants:
        assert weights_from(name, good | changes).equal(expected), list(changes)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("bc", dict(actions=None), "actions"),
        ("bc", dict(observations=np.zeros((0, 4)), actions=np.zeros(0)), "one or more"),
        ("bc", dict(observations=np.zeros((10, 5))), "rows of 4"),
        ("bc", dict(observations=np.full((10, 4), np.nan)), "finite"),
        ("bc", dict(observations=np.array([{}] * 10)), "observations"),
        ("bc", dict(actions=np.zeros(9)), "actions"),
        ("bc", dict(actions=np.full(10, 0.5)), "Discrete(2)"),
        ("bc", dict(actions=np.full(10, 2)), "Discrete(2)"),
        ("bc", dict(terminals=np.zeros(9)), "terminals"),
        ("bc", dict(timeouts=np.arange(10)), "timeouts"),
        ("flow_bc", dict(actions=np.full((10, 1), np.nan)), "actions"),
        ("flow_bc", dict(actions=np.linspace(0, 256, 10)), "other units"),
        ("autoregressive_bc", dict(actions=np.linspace(5, 9, 10)), "other units"),
        ("history_bc", dict(timeouts=None), "timeouts"),
        ("goal_bc", dict(final_observations=None), "final_observations"),
        ("goal_bc", dict(final_observations=np.ones((3, 2))), "final_observations"),
    ],
)
def test_bad_arrays_are_named(name, changes, cause):
    np.savez("d.npz", **{k: v for k, v in (clean(name) | changes).items() if v is not None})
    assert cause in refusal(name, demos="d.npz")


def test_episode_ends_are_needed_only_for_chunks():
    np.savez("d.npz", observations=np.zeros((5, 3)), actions=np.zeros(5))
    assert "terminals" in refusal("flow_bc", demos="d.npz", chunk_size=2)
    assert trained("flow_bc", demos="d.npz", num_updates=1)[1][-1]["step"] == 1


def test_discrete_observations_may_be_indices():
    np.savez("d.npz", observations=[3, 0], actions=[1, 2])
    assert (bc.load_demos("d.npz", gym.make("FrozenLake-v1")).obs == np.eye(16)[[3, 0]]).all()


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("content", [None, b"", b"not an archive", b"PK\x03\x04 cut short"])
def test_unreadable_files_are_named(name, content):
    if content is not None:
        Path("d.npz").write_bytes(content)
    line = refusal(name, demos="d.npz")
    assert "d.npz" in line and "pickle" not in line and (content is None or "convert" in line)


@pytest.mark.parametrize("name", CLONING)
def test_bad_experts_are_named(name):
    for expert in ("nowhere", "no_such_module:act", "toys:nothing", "toys:ACTIONS", "builtins:str"):
        assert expert in refusal(name, expert=expert)
    assert "--expert" in refusal(name, env_id="MountainCarContinuous-v0")
    saved_run("ppo", env_id="Acrobot-v1")
    assert "policy.pt" in refusal(name, expert="run")
    torch.save(Trap(), "run/policy.pt")
    assert "policy.pt" in refusal(name, expert="run") and not Path("sprung").exists()


def test_a_million_transitions_take_memory_in_proportion_to_their_file():
    ends = np.arange(10**6) % 100 == 99
    np.savez(
        "d.npz",
        observations=np.ones((10**6, 3), "f"),
        actions=np.ones(10**6, "f"),
        terminals=ends,
        timeouts=ends,
    )
    trained("flow_bc", **short("flow_bc", num_updates=1))  # so that no import is counted
    tracemalloc.start()
    trained("flow_bc", demos="d.npz", num_updates=1, chunk_size=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * Path("d.npz").stat().st_size


def test_each_action_is_paired_with_the_observation_before_it():
    demos = bc.get_demos(bc.Args(**toy("bc", "Walk", reuse=True), demo_episodes=20))
    assert (demos.action == (demos.obs[:, 0] < 0)).all()
    assert demos.end.tolist() == [False, False, False, False, True] * 20
    moves = np.diff(demos.obs[:, 0]) - (demos.action[:-1] - 0.3)
    assert np.abs(moves[~demos.end[:-1]]).max() < 1e-5


@pytest.mark.parametrize("beta", [0, 0.5])
def test_daggers_data_grows_by_exactly_the_new_pairs_with_the_experts_labels(beta, monkeypatch):
    loss = dagger.cloning_loss

    def checked_loss(policy, obs, action):
        assert action.equal((obs[:, 0] < 0).long())
        return loss(policy, obs, action)

    monkeypatch.setattr(dagger, "cloning_loss", checked_loss)
    settings = dict(demo_episodes=2, num_envs=3, rounds=3, updates_per_round=2, beta=beta)
    _, rows, _ = trained("dagger", **toy("dagger", "Walk"), **settings)
    assert [row["dataset_size"] for row in rows] == [25, 40, 55]
    assert [row["beta"] for row in rows] == [beta, beta / 2, beta / 4]


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_expert_takes_a_share_beta_of_the_steps(beta):
    torch.manual_seed(0)
    envs = SimpleNamespace(running=np.ones(5000, bool))
    act = dagger.mixture(lambda o: np.ones(len(o)), lambda o: np.zeros(len(o)), beta, envs)
    assert act(np.zeros((5000, 1))).mean() == pytest.approx(beta, abs=0.02)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(1, 8))
def test_chunks_stop_at_episode_ends(lengths, k):
    episodes = torch.arange(sum(lengths)).split(lengths)
    expected = [
        (rows[i:].tolist() + [rows[-1].item()] * k)[:k]
        for rows in episodes
        for i in range(len(rows))
    ]
    last_rows = torch.stack([rows[-1] for rows in episodes])
    assert flow_bc.chunk_rows(torch.cat(episodes), last_rows, k).tolist() == expected


def test_queued_actions_are_dropped_at_a_reset():
    args = flow_bc.Args(
        **toy("flow_bc", "Steady", length=4), chunk_size=5, execute=3, eval_episodes=1
    )
    policy, taken = flow_bc.FlowPolicy(flow_bc.make_env(args), args), []
    policy.plan = lambda obs: np.arange(5).reshape(5, 1, 1) / 8
    policy.to_env.register_forward_hook(lambda *call: taken.append(call[2].item() * 8))
    for _ in range(2):
        flow_bc.evaluate(policy, args)
    assert taken == [0, 1, 2, 0] * 2


def test_eulers_method_visits_the_stated_times():
    def v(obs, x, t):
        return t

    v.size = 1
    x = flow_bc.sample(v, torch.zeros(1, 1), steps=4, noisy=False)
    assert x.item() == (0 + 0.25 + 0.5 + 0.75) / 4


def samples_after_cloning(script, modes, share, act, **settings):
    """Actions drawn after training on demonstrations with two modes, and one observation."""
    task = toy("sac", "Cue", act=act)
    obs, picks = np.zeros((4000, 1), np.float32), (np.arange(4000) < 4000 * share).astype(int)
    policy = final(
        script.train(
            script.Args(**task, **settings), script.Demos(obs, np.array(modes, "f")[picks])
        )
    )
    return policy.actor()(obs)


def test_the_flow_finds_both_modes_and_regression_their_mean():
    problem = flow_bc, [[-0.6], [0.8]], 0.7, "box"
    action = samples_after_cloning(*problem, num_updates=1500, euler_steps=20)
    assert (abs(action - 0.8) < 0.1).mean() == pytest.approx(0.7, abs=0.06)
    assert (abs(action + 0.6) < 0.1).mean() == pytest.approx(0.3, abs=0.06)
    control = samples_after_cloning(*problem, num_updates=300, objective="regression")
    assert control == pytest.approx(0.38, abs=0.03)


@pytest.mark.parametrize("autoregressive", [True, False])
def test_only_conditioning_keeps_correlated_modes_apart(autoregressive, seed):
    modes = toys.ACTIONS["skewed"][1:]
    settings = dict(autoregressive=autoregressive, num_updates=500, seed=seed)
    action = samples_after_cloning(autoregressive_bc, modes, 0.5, "skewed", **settings)
    hits = [(abs(action - mode) < 0.03).all(1).mean() for mode in modes]
    assert hits == pytest.approx([0.5 if autoregressive else 0.25] * 2, abs=0.04)
    assert sum(hits) >= 0.99 or not autoregressive


def test_the_recurrent_policy_acts_as_it_trains_and_starts_afresh():
    torch.manual_seed(0)
    policy = history_bc.RecurrentPolicy(gym.make("CartPole-v1"), history_bc.Args())
    torch.nn.init.zeros_(policy.head.bias)
    obs = 3 * torch.randn(6, 50, 4)
    expected = policy(obs)[0].argmax(-1).numpy()
    obs[..., [1, 3]] = 0  # hidden columns make no difference
    for act in (policy.actor(), policy.actor()):
        assert (np.array([act(o.numpy()) for o in obs]) == expected).all()


def test_padding_is_not_cloned():
    lengths = [1] * 9 + [30]
    end = np.concatenate([np.arange(n) == n - 1 for n in lengths])
    demos = history_bc.Demos(np.zeros((39, 4), "f"), np.ones(39, int), end)
    act = final(history_bc.train(history_bc.Args(num_updates=30), demos)).actor()
    assert all(act(demos.obs[:1]) == 1 for _ in range(30))


def test_a_goal_from_the_user_is_reached_from_a_file_of_demonstrations():
    demos, final_obs = goal_bc.goal_demos(goal_bc.Args())
    arrays = dict(
        observations=demos.obs, actions=demos.action, terminals=demos.end, timeouts=demos.end
    )
    np.savez("d.npz", **arrays, final_observations=final_obs)
    policy, _, args = trained("goal_bc", demos="d.npz", goal=[0.5, -0.25])
    ends = np.array([episode.final_observation for episode in episodes_of(policy, args)])
    assert len(ends) == 100 and np.abs(ends - [0.5, -0.25]).max() < 0.1
