"""Endings, counts, budgets and seeds, on toys with known answers."""

import numpy as np
import pytest
import torch
import toys
from support import ALL, CLONING, FIVE, RL, TABULAR, reports, short, toy, trained, vector

import dqn
import ppo
from tools.scripts import load_script

SMALL = dict(hidden=(16,), learning_rate=0.02)
OFF_POLICY = dict(
    learning_starts=100, batch_size=32, train_frequency=2, total_timesteps=2500, **SMALL
)
BOOTSTRAPPERS = [
    ("ppo", dict(num_steps=8, total_timesteps=6000, update_epochs=2, **SMALL)),
    ("ppo", dict(num_steps=8, total_timesteps=6000, update_epochs=2, objective="kl", **SMALL)),
    ("a2c_gae", dict(num_steps=4, total_timesteps=12_000, **SMALL)),
    ("a2c_gae", dict(num_steps=4, total_timesteps=12_000, advantage="nstep", **SMALL)),
    ("dqn", dict(target_network_frequency=16, **OFF_POLICY)),
    (
        "dqn",
        dict(target_network_frequency=16, n_step=1, double_q=False, loss="huber", **OFF_POLICY),
    ),
    ("sac", dict(alpha=0, autotune=False, tau=0.5, **OFF_POLICY)),
    ("online_actor_critic", dict(total_timesteps=6400, learning_rate=0.003, hidden=(16,))),
]


@pytest.mark.parametrize(("name", "settings"), BOOTSTRAPPERS)
def test_time_limits_bootstrap_and_true_endings_do_not(name, settings):
    policy, rows, args = trained(name, **toy(name, "StayOrQuit"), gamma=0.9, **settings)
    assert (load_script(name).evaluate(policy, args) == 1).all()  # it stays
    if name == "dqn":
        assert policy(torch.zeros(1, 1))[0].tolist() == pytest.approx([10, 3], abs=0.3)
    elif name == "sac":  # the mean over a buffer in which a few early actions quit
        assert rows[-1]["mean_q"] == pytest.approx(10, abs=1)
    else:
        assert rows[-1]["value"] == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(
    ("name", "settings"), [*BOOTSTRAPPERS[::2], BOOTSTRAPPERS[-1], ("reinforce", {})]
)
def test_a_reset_is_no_transition(name, settings):
    settings = {**settings, "total_timesteps": 1000}
    _, rows, _ = trained(name, **toy(name, "Steady", length=1), **settings)
    assert rows[-1].get("value", rows[-1].get("mean_q")) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("name", RL)
def test_episodes_that_end_together_all_count_and_the_budget_holds(name):
    toys.STEPS.clear()
    _, rows, args = trained(
        name, **short(name, **toy(name, "Steady", length=2), total_timesteps=1037)
    )
    copies = getattr(args, "num_envs", 1)
    assert 1000 < rows[-1]["step"] <= len(toys.STEPS) <= 1037
    assert sum(row["episodes"] for row in rows) == rows[-1]["step"] // copies // 2 * copies
    assert {row["return"] for row in rows if row["episodes"]} == {2}


@pytest.mark.parametrize("name", RL + CLONING)
def test_an_environment_may_reuse_its_observation_array(name):
    a, b = (trained(name, **short(name, **toy(name, "Walk", reuse=r)))[0] for r in (True, False))
    assert vector(a).equal(vector(b))


@pytest.mark.parametrize("name", ALL)
def test_the_seed_decides_the_weights_and_evaluation_does_not_disturb_them(name):
    script, (generator, args) = load_script(name), reports(name, **short(name))
    for policy, _ in generator:
        if name in TABULAR:
            (script.greedy_return if name == "q_learning" else script.final_error)(policy, args)
        else:
            (script.reach if name == "goal_bc" else script.evaluate)(policy, args, greedy=False)
    assert vector(policy).equal(vector(trained(name, **short(name))[0]))
    assert not vector(policy).equal(vector(trained(name, **short(name, seed=2))[0]))


def test_no_two_seeds_environments_or_purposes_share_a_start_state():
    starts = []
    for seed in (0, 1, 2):
        with ppo.open_envs(ppo.Args(seed=seed), episodes=4) as envs:
            starts.append(envs.reset()[0])
            envs.reseed("evaluation")
            starts.append(envs.reset()[0])
    assert len(np.unique(np.concatenate(starts), axis=0)) == 24


@pytest.mark.parametrize("name", ["ppo", "a2c_gae"])
@pytest.mark.parametrize("num_steps", [1, 7])
def test_a_minibatch_of_one_gives_no_nan(name, num_steps):
    split = dict(num_minibatches=4) if name == "ppo" else {}  # 7 splits into 2, 2, 2 and 1
    policy, _, _ = trained(name, num_envs=1, num_steps=num_steps, total_timesteps=14, **split)
    assert vector(policy).isfinite().all()


@pytest.mark.parametrize(("copies", "frequency", "period"), [(1, 10, 7), (8, 3, 50), (8, 16, 3)])
def test_updates_and_target_copies_are_as_frequent_as_asked(copies, frequency, period, monkeypatch):
    calls = []
    monkeypatch.setattr(dqn.QNetwork, "load_state_dict", lambda *_: calls.append("copy"))
    monkeypatch.setattr(dqn, "_fused_adam_", lambda *_, **__: calls.append("update"))
    settings = dict(num_envs=copies, train_frequency=frequency, target_network_frequency=period)
    trained(
        "dqn", **toy("dqn", "Steady", length=5), total_timesteps=480, learning_starts=0, **settings
    )
    assert (calls.count("copy"), calls.count("update")) == (480 // period, 480 // frequency)


@pytest.mark.parametrize("name", FIVE)
def test_the_promised_metrics_are_logged(name):
    promised = {"mean_q"} if name in ("dqn", "sac") else {"entropy", "explained_variance"}
    promised |= {"kl", "clip_fraction"} if name == "ppo" else set()
    last = trained(name, **short(name))[1][-1]
    assert all(np.isfinite(last[key]) for key in promised)
