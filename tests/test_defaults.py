"""With default settings, the result does not hang on units, on rare values or on how one acts."""

import csv
import typing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    ALL,
    RL,
    edited_copy,
    flags,
    reports,
    saved_run,
    score,
    short,
    summary,
    tool,
    toy,
    trained,
    vector,
)

import bc
import ppo
from tools.policies import load_policy
from tools.runs import Run
from tools.scripts import load_script

BUDGET = {"ppo": 5000, "a2c_gae": 8000, "dqn": 3000, "sac": 1500, "online_actor_critic": 800}


@pytest.mark.parametrize("name", RL)
def test_the_policy_does_not_depend_on_the_rewards_unit_or_shift(name):
    def outcome(scale, shift):
        task = toy(name, "Paid", scale=scale, shift=shift)
        policy, rows, _ = trained(name, **task, total_timesteps=BUDGET.get(name, 2000))
        out = policy.net(policy.normalize(torch.tensor([[0.0], [1.0]]))).detach()
        value = rows[-1].get("mean_q", rows[-1].get("value"))
        return (out - out.mean(1, keepdim=True) if name == "dqn" else out[:, :1]), value

    expected, value = outcome(1, 0)
    assert expected.abs().max() > 0.01  # It has learned something to compare.
    for scale, shift in [(1e-4, 0), (1e4, 0), (1, 100), (1, -100)]:
        out, logged = outcome(scale, shift)
        assert (out - expected).abs().max() < 0.15 * expected.abs().max(), (scale, shift)
        if value is not None:  # Logged values stay in reward units.
            horizon = {"reinforce": 3, "dqn": 200}.get(name, 100)
            assert logged == pytest.approx(scale * value + horizon * shift, rel=0.05)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_the_first_of_some_rare_rewards_sets_the_unit_before_it_is_trained_on(name):
    def weights(scale):
        task = toy(name, "Late", scale=scale)
        return vector(trained(name, **task, total_timesteps=900, learning_starts=300)[0])

    torch.testing.assert_close(weights(2.0**20), weights(2.0**-20))


@pytest.mark.parametrize("shift", [100, -100])
def test_a_table_learns_as_fast_under_a_shift(shift):
    task = toy("q_learning", "Paid", shift=shift, act="offset")
    q, _, _ = trained("q_learning", **task, total_timesteps=3000)
    assert q[[0, 2]].argmax(1).tolist() == [0, 2]
    assert q[[0, 2]].max(1) == pytest.approx([100 * shift + 100] * 2, abs=60)


@pytest.mark.parametrize("name", ["reinforce", "a2c_gae"])
def test_the_defaults_learn_a_best_action_near_a_bound(name):
    budget = dict(total_timesteps=40_000) if name == "reinforce" else {}
    policy, _, _ = trained(name, **toy(name, "Paid", act="matrix"), **budget)
    errors = policy.actor()(np.float32([[0], [1]])) - [
        [[0.01] * 2] * 2,
        [[0.09, 0.01], [0.01, 0.09]],
    ]
    assert abs(errors).max() < 0.005  # The bound itself would be 0.01 off.


@pytest.mark.parametrize(
    ("name", "act", "squashed"),
    [("a2c_gae", "box", True), ("a2c_gae", "unbounded", False), ("bc", "box", False)],
)
def test_squashing_is_saved_and_comes_back_with_the_weights(name, act, squashed):
    saved_run(name, **toy(name, "Walk", act=act))
    weights, (loaded, args) = torch.load("run/policy.pt", weights_only=True), load_policy("run")
    policy = ppo.Policy(ppo.make_env(args), args)
    policy.load_state_dict(weights)
    obs = torch.linspace(-3, 3, 9)[:, None]
    mean = policy(obs).mean.detach()
    expected = (mean.tanh() if squashed else mean.clamp(-1, 1) if act == "box" else mean).numpy()
    assert ("squashed" in weights) == squashed
    assert policy.actor()(obs.numpy()) == pytest.approx(expected, abs=1e-6)
    assert loaded.actor(greedy=True)(obs.numpy()) == pytest.approx(expected, abs=1e-6)


def test_rare_values_stay_distinct():
    task = {**toy("bc", "Rare"), "expert": "toys:name_it"}
    assert score("bc", **task, eval_episodes=16) == 1


@pytest.mark.parametrize("name", ["ppo", "reinforce", "dqn", "q_learning"])
def test_a_policy_that_is_best_when_sampled_is_scored_and_used_so(name, capsys):
    more = dict(end_e=0.5) if name == "dqn" else dict(epsilon=0.5) if name == "q_learning" else {}
    saved_run(name, **toy(name, "Corridor"), **more, eval_episodes=40)
    assert "with sampled actions" in capsys.readouterr().out
    assert summary()["greedy"] is False and summary()["eval_return"] > -30
    tool("eval", "run", "--episodes", 40, "--seed", 1)
    tool("eval", "run", "--episodes", 2, "--greedy")
    followed, forced = capsys.readouterr().out.splitlines()
    assert followed.startswith(f"return {summary()['eval_return']:.5g} ")
    assert forced.startswith("return -60 ") or name == "q_learning"
    if name != "q_learning":
        demos = bc.get_demos(bc.Args(**toy("ppo", "Corridor"), expert="run", demo_episodes=40))
        assert len(demos.obs) / 40 < 30


@pytest.mark.parametrize("num_envs", [1, 7, 25])
@pytest.mark.parametrize("rarity", [50, 400])
@pytest.mark.parametrize(("length", "enough", "most"), [(24, False, 500), (25, True, 8)])
def test_short_episodes_are_tried_until_a_rare_loop_shows(num_envs, rarity, length, enough, most):
    envs, counts = SimpleNamespace(steps=0, running=[True] * num_envs), []

    def trial(greedy, count):
        loops = greedy & (np.arange(1, count + -count % num_envs + 1) % rarity == 0)
        envs.steps += np.where(loops, 1000, length).sum()
        counts.append(count)
        return np.where(loops, 0, 1.0 if greedy else 0.999)[:count]

    assert ppo.greedy_is_enough(trial, envs, episodes=100) is enough
    assert max(counts) == most


def test_greedy_acting_stays_where_sampling_is_no_better():
    saved_run("ppo", **toy("ppo", "Paid"), eval_episodes=20, total_timesteps=3000)
    assert summary() | {"greedy": True, "eval_return": 5} == summary()


def test_a_clone_of_demonstrations_with_idle_frames_does_not_freeze():
    np.savez("d.npz", observations=np.zeros(100), actions=np.arange(100) % 5 > 2)
    saved_run("bc", **toy("ppo", "Corridor"), demos="d.npz", eval_episodes=20)
    assert summary()["eval_return"] > -30


@pytest.mark.parametrize("name", ALL)
def test_a_choice_that_is_not_offered_is_refused_in_python_too(name):
    script = load_script(name)
    hints = typing.get_type_hints(script.Args)
    for field in (key for key, kind in hints.items() if typing.get_origin(kind) is typing.Literal):
        with pytest.raises(script.RunError, match=f"--{field} must be one of"):
            script.Args(**{field: typing.get_args(hints[field])[0].title()})


def test_a_student_may_add_a_negative_flag_and_metrics_of_any_kind():
    flag = ("    gamma: float", "    floor: float = -1.0\n    gamma: float")
    report = "yield policy, envs.report() | metrics"
    added = "{'norm': sum(w.norm() for w in policy.parameters()), 'mood': 'fine'}"
    rare = "({'rare': args.floor} if 400 < envs.steps < 600 else {})"
    edited_copy("ppo", "mine.py", *flag, report, f"{report} | {added} | {rare}")
    tool("mine.py", *flags(short("ppo", run_dir="run")))
    table = Run.open("run").metrics()
    assert (table.norm > 0).all() and table.rare.fillna(0).tolist() == [0, -1, 0, 0]
    assert {
        row["mood"] for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    } == {"fine"}
    tool("plot", "run", "--metric", "norm", "rare")
    assert Path("curves.png").exists()


def test_ppo_does_not_commit_to_the_noise_of_its_first_batches():
    lake = dict(env_id="FrozenLake-v1", total_timesteps=100_000, eval_episodes=300)
    assert score("ppo", **lake) > 0.6  # The best is 0.74, and early commitment gets about 0.2.


def test_ppos_early_bonus_fades_and_spares_continuous_actions():
    def weights(steps, **settings):
        args = ppo.Args(ent_coef=0.01, **settings)
        policy = ppo.Policy(ppo.spaces(args), args)
        return pytest.approx([ppo.entropy_weight(policy, step, args).item() for step in steps])

    assert weights([0, 20_000, 40_000], total_timesteps=40_000) == [0.11, 0.06, 0.01]
    assert weights([50_000, 500_000], total_timesteps=10**6) == [0.06, 0.01]
    assert weights([0], env_id="Pendulum-v1") == [0.01]


@pytest.mark.parametrize(("act", "comes_back"), [("box", True), ("unbounded", False)])
def test_a2c_brings_back_a_mean_that_has_drifted_where_tanh_is_flat(act, comes_back):
    generator, _ = reports("a2c_gae", **toy("a2c_gae", "Steady", act=act), total_timesteps=20_000)
    policy, _ = next(generator)
    policy.net[-1].bias.data += 12
    list(generator)
    assert (policy(torch.zeros(1, policy.normalize.size)).mean.abs().max() < 4) == comes_back
