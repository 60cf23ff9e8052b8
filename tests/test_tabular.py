"""The tabular scripts, judged exactly from the transition tables."""

import json

import gymnasium as gym
import numpy as np
import pytest
import toys
from support import toy, trained

from extras import q_learning, td_prediction


def exact_return(env_id, q=None, **kwargs):
    """The expected return within the time limit: of q's greedy policy, or else the best."""
    env = gym.make(env_id, **kwargs)
    table = env.unwrapped.P
    p, r = np.zeros((len(table), len(table[0]), len(table))), np.zeros((len(table), len(table[0])))
    for s, a in np.ndindex(r.shape):
        for chance, next_s, reward, term in table[s][a]:
            p[s, a, next_s] += chance * (not term)
            r[s, a] += chance * reward
    v = np.zeros(len(table))
    for _ in range(env.spec.max_episode_steps or 100):
        backup = r + p @ v
        v = backup.max(1) if q is None else np.average(backup, 1, q == q.max(1, keepdims=True))
    return env.unwrapped.initial_state_distrib @ v


def test_q_learning_takes_the_edge_and_sarsa_earns_more_while_exploring(seed):
    greedy, exploring = {}, {}
    for algorithm in ("q-learning", "sarsa"):
        q, rows, _ = trained("q_learning", algorithm=algorithm, seed=seed)
        greedy[algorithm] = exact_return("CliffWalking-v1", q)
        exploring[algorithm] = np.nanmean([row["return"] for row in rows[-100:]])
    assert greedy["q-learning"] == -13 and greedy["sarsa"] in (-15, -17)
    assert exploring["sarsa"] > exploring["q-learning"] + 10


@pytest.mark.parametrize(("env_id", "optimum"), [("Taxi-v4", 7.93), ("FrozenLake-v1", 0.744)])
def test_q_learning_comes_within_five_percent_of_the_optimum(env_id, optimum, seed):
    assert exact_return(env_id) == pytest.approx(optimum, abs=0.001)
    assert (
        exact_return(env_id, trained("q_learning", env_id=env_id, seed=seed)[0]) >= 0.95 * optimum
    )


def test_random_ties_explore_a_table_of_zeros(seed):
    task = dict(env_id="FrozenLake-v1", env_kwargs='{"is_slippery": false}')
    q, _, _ = trained("q_learning", **task, epsilon=0, total_timesteps=20_000, seed=seed)
    assert exact_return("FrozenLake-v1", q, is_slippery=False) == 1


def test_blackjack_has_a_row_for_each_tuple():
    q, _, args = trained("q_learning", env_id="Blackjack-v1", total_timesteps=20_000)
    _, row_of, _ = q_learning.table_layout(gym.make("Blackjack-v1"))
    assert [row_of(o) for o in np.ndindex(32, 11, 2)] == list(range(len(q)))
    assert q[row_of((20, 10, 0))].argmax() == 0 and q[row_of((11, 10, 0))].argmax() == 1


@pytest.mark.parametrize("algorithm", ["q-learning", "sarsa"])
def test_time_limits_bootstrap_and_true_endings_do_not(algorithm):
    task = toy("q_learning", "StayOrQuit", obs="discrete", act="offset")
    q, _, _ = trained(
        "q_learning", **task, gamma=0.9, algorithm=algorithm, epsilon=0.02, total_timesteps=20_000
    )
    assert [q[0].max(), q[0, 2]] == pytest.approx([10, 3], abs=0.6)


def test_a_potential_shifts_the_values_by_itself_and_keeps_the_optimum(seed, monkeypatch):
    potential = np.random.default_rng(seed).normal(0, 5, 48)
    monkeypatch.setattr(toys, "potential", potential.item, raising=False)
    q, rows, _ = trained(
        "q_learning", potential="toys:potential", total_timesteps=60_000, seed=seed
    )
    assert exact_return("CliffWalking-v1", q) == -13
    assert q[36].max() + potential[36] == pytest.approx(-(1 - 0.99**13) / 0.01, abs=0.01)
    assert all(row["return"] <= -13 for row in rows if row["episodes"])


@pytest.mark.parametrize("n_step", [1, 4, 1000])
def test_predicted_values_approach_the_exact_ones(n_step, seed):
    values, rows, args = trained("td_prediction", n_step=n_step, seed=seed)
    errors = td_prediction.final_error(values, args)
    assert rows[-1]["rms_error"] == errors["rms_error"] < errors["initial_error"] / 5


@pytest.mark.parametrize("n_step", [1, 1000])
def test_prediction_bootstraps_at_a_time_limit(n_step):
    kwargs = json.dumps({"desc": ["SG"], "is_slippery": False, "max_episode_steps": 2})
    values, _, args = trained(
        "td_prediction", env_kwargs=kwargs, gamma=0.9, n_step=n_step, total_timesteps=20_000
    )
    exact = 0.25 / (1 - 0.75 * 0.9)  # one action of four reaches the goal, and the others stay
    assert td_prediction.exact_values(args)[0] == pytest.approx(exact)
    assert values[0] == pytest.approx(exact, abs=0.03)
