"""How the scripts open, step and close environments, whether their own or the caller's."""

import contextlib
import json
import random
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from support import (
    CLONING,
    FIVE,
    RL,
    one_line,
    refusal,
    reports,
    saved_run,
    short,
    start,
    summary,
    tool,
    toy,
    trained,
    vector,
)

import ppo
from tools.policies import load_policy
from tools.scripts import load_script

STEPPERS = [*RL, "dagger", "q_learning", "td_prediction"]


@pytest.fixture
def near_guard(monkeypatch):
    """Brings a script's guard against endless episodes from 100,000 steps down to 50."""

    def lower(name):
        script = load_script(name)
        kind = script.TableEnvs if name == "q_learning" else script.Monitor
        guard = property(lambda self: 50, lambda self, far: None if far == 100_000 else 1 / 0)
        monkeypatch.setattr(kind, "guard", guard, raising=False)
        return script

    return lower


@pytest.mark.parametrize("name", [*RL, *CLONING, "q_learning"])
def test_no_more_than_num_envs_are_open_and_all_are_closed(name):
    seats = 2 if name == "off_policy_pg" else 1
    saved_run(name, **toy(name, "Seat", seats=seats), num_envs=seats)
    assert summary()["eval_return"] == 3 and toys.Seat.taken == 0
    tool("eval", "run", "--episodes", 5)
    tool("record", "run", "--episodes", 5, "--out", "d.npz")
    assert toys.Seat.taken == 0


@pytest.mark.parametrize("name", [*FIVE, "dagger", "q_learning"])
def test_a_caller_who_stops_early_leaves_none_open(name):
    for _ in reports(name, **short(name, **toy(name, "Seat", seats=2), num_envs=2))[0]:
        assert toys.Seat.taken == 2
        break
    assert toys.Seat.taken == 0


@pytest.mark.parametrize("limit", [{}, {"max_episode_steps": -1}])
@pytest.mark.parametrize("name", ["reinforce", "ppo", "bc", "q_learning"])
def test_a_long_episode_runs_whole(name, limit):
    budget = {} if name == "bc" else dict(total_timesteps=1300)
    settings = short(name, **toy(name, "Steady", length=1200, **limit), **budget, num_envs=1)
    policy, rows, args = trained(name, **settings | {"eval_episodes": 1})
    script = load_script(name)
    if name == "q_learning":
        assert script.greedy_return(policy, args)["eval_return"] == 1200
    else:
        assert script.evaluate(policy, args) == [1200]
    assert name == "bc" or np.nanmax([row["return"] for row in rows]) == 1200


def test_the_guard_is_far_and_yields_to_a_longer_limit():
    for limit, guard in [(-1, 100_000), (250_000, 250_000)]:
        with ppo.open_envs(ppo.Args(env_kwargs={"max_episode_steps": limit})) as envs:
            assert envs.guard == guard


@pytest.mark.parametrize("name", ["ppo", "dqn", "q_learning"])
def test_evaluation_stops_at_the_first_round_that_is_cut_and_says_so(name, near_guard, capsys):
    near_guard(name)
    saved_run(name, **toy(name, "Steady"), num_envs=2, eval_episodes=100)
    last = capsys.readouterr().out.splitlines()[-1]
    assert "return 50 over 2 fresh episodes, cut at 50 steps" in last
    tool("eval", "run")
    assert "over 2 episodes, which were cut short" in capsys.readouterr().out
    assert "max_episode_steps" in one_line(tool, "record", "run", "--out", "d.npz")


@pytest.mark.parametrize("name", ["reinforce", "off_policy_pg", *CLONING])
def test_learning_from_whole_episodes_refuses_endless_ones(name, near_guard):
    with pytest.raises(near_guard(name).RunError, match="max_episode_steps"):
        trained(name, **short(name, **toy(name, "Steady")))


def test_a_budget_that_ends_before_the_first_episodes_names_both_cures():
    line = refusal("reinforce", **toy("reinforce", "Steady"), total_timesteps=100)
    assert "--total-timesteps" in line and "max_episode_steps" in line


@pytest.mark.parametrize("name", [*RL, *CLONING, "q_learning"])
def test_one_seed_is_one_run_even_with_the_global_generators(name):
    runs = []
    for other in (1, 2):
        random.seed(other)
        np.random.seed(other)
        saved_run(name, f"run{other}", **toy(name, "Dice"), seed=2**40)
        policy = load_policy(f"run{other}")[0]
        runs.append(
            (vector(getattr(policy, "q", policy)).tolist(), summary(f"run{other}")["eval_return"])
        )
    assert runs[0] == runs[1]


def test_evaluation_leaves_the_global_generators_alone():
    settings = short("ppo", **toy("ppo", "Dice"))
    generator, args = reports("ppo", **settings)
    for policy, _ in generator:
        ppo.evaluate(policy, args)
    assert vector(policy).equal(vector(trained("ppo", **settings)[0]))


def test_each_process_draws_its_own_global_numbers():
    args = ppo.Args(**toy("ppo", "Dice"), vectorization="async", num_envs=3)
    with ppo.open_envs(args) as envs:
        assert len(set(envs.step(np.zeros(3, int))[1].tolist())) == 3


@pytest.mark.parametrize("name", ["ppo", "reinforce", "dqn", "bc", "q_learning"])
def test_processes_give_the_same_run(name):
    task = toy(name, "Paid", shape=[1])  # This reward is an array.
    a, b = (
        trained(name, **short(name, **task, num_envs=2, vectorization=kind))[0]
        for kind in ("sync", "async")
    )
    assert vector(a).equal(vector(b))


@pytest.mark.parametrize("name", STEPPERS)
def test_the_callers_environments_are_used_and_left_open(name):
    script = load_script(name)
    args = script.Args(**short(name))
    mode = None if args.env_id == "CartPole-v1" else "sync"  # CartPole has a native one.
    with contextlib.closing(gym.make_vec(args.env_id, 3, mode)) as envs:
        envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        calls, step = [], envs.step
        envs.step = lambda action: calls.append(1) or step(action)
        if name != "td_prediction" and name != "dagger":
            args.env_id = "Nowhere-v0"
        policy, last = list(script.train(args, envs=envs))[-1]
        assert calls and not envs.closed and vector(policy).isfinite().all()
        assert name == "dagger" or 0 < last["step"] <= min(3 * len(calls), args.total_timesteps)
        if name in [*RL, "dagger"]:
            assert len(script.evaluate(policy, args, envs=envs)) == 3 and not envs.closed


def test_the_callers_environments_give_the_same_scores_as_our_own():
    policy, _, args = trained("ppo", **short("ppo", eval_episodes=7))
    theirs = ppo.evaluate(policy, args, envs=gym.make_vec(args.env_id, 3, "sync"))
    assert theirs.tolist() == ppo.evaluate(policy, args).tolist() and len(set(theirs)) > 1


@pytest.mark.parametrize("mode", ["SAME_STEP", "DISABLED"])
@pytest.mark.parametrize("name", STEPPERS)
def test_other_reset_modes_are_refused_by_name(name, mode):
    script = load_script(name)
    args = script.Args(**short(name))
    options = {"autoreset_mode": gym.vector.AutoresetMode[mode]}
    with pytest.raises(script.RunError, match=mode):
        next(script.train(args, envs=gym.make_vec(args.env_id, 2, "sync", options)))


def test_minibatches_keep_one_size_and_hold_no_reset_step(monkeypatch):
    seen, loss = [], ppo.ppo_loss
    monkeypatch.setattr(ppo, "ppo_loss", lambda *given: seen.append(given[2]) or loss(*given))
    trained("ppo", num_envs=3, num_steps=10, total_timesteps=600)
    assert {len(batch.obs) for batch in seen} == {7}
    assert all((batch.obs[:, 2].abs() < 0.20944).all() for batch in seen)  # No pole has fallen.


@pytest.mark.parametrize("name", ["ppo", "bc", "q_learning"])
def test_wrappers_apply_in_training_and_come_back_with_the_run(name, capsys):
    saved_run(name, **toy(name, "Steady", length=2), wrappers=("toys:Tripled", "toys:Tripled"))
    tool("eval", "run", "--episodes", 1)
    assert summary()["eval_return"] == 18 and capsys.readouterr().out.endswith(
        "18 over 1 episodes\n"
    )


def test_env_kwargs_may_be_a_dict():
    saved_run("ppo", env_kwargs={"max_episode_steps": 4})
    assert json.loads(Path("run/config.json").read_text())["args"]["env_kwargs"] == {
        "max_episode_steps": 4
    }
    assert ppo.evaluate(*load_policy("run")).tolist() == [4] * 3


@pytest.mark.parametrize("obs", ["image", "discrete", "tuple", "dict", "clock", "picture"])
@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_an_actor_takes_the_environments_own_batches_and_flat_ones(name, obs):
    policy, _, args = trained(name, **short(name, **toy(name, "Cue", obs=obs)))
    envs = gym.vector.SyncVectorEnv([partial(ppo.make_env, args)] * 8)
    own, space = envs.reset(seed=0)[0], envs.single_observation_space
    flat = [
        gym.spaces.flatten(space, o) for o in gym.vector.utils.iterate(envs.observation_space, own)
    ]
    flat = np.array(flat, np.float64 if obs == "clock" else np.float32)
    assert (policy.actor()(own) == policy.actor()(flat)).all()
    assert envs.action_space.contains(policy.actor()(own))


def test_a_train_that_is_left_open_ends_quietly_with_its_program():
    program = "import ppo; reports = ppo.train(ppo.Args()); next(reports)"
    assert start([sys.executable, "-c", program]).communicate() == ("", "")


def test_resets_do_not_push_transitions_out_of_a_buffer_that_has_room():
    dqn, state = load_script("dqn"), {}
    args = dqn.Args(**short("dqn", **toy("dqn", "Cue")))
    *_, (_, last) = dqn.train(args, checkpoint=lambda **named: state.update(named) or 0)
    assert state["buffer"].real.sum() == last["step"] < state["buffer"].count
