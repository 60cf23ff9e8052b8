"""The defaults learn. `--seeds 10` repeats each test on ten seeds."""

import pytest
from support import ALL, TABULAR, score

from tools.scripts import load_script

SOLVED = {"CartPole-v1": 475, "Pendulum-v1": -200, "Plane-v0": 0.9}


@pytest.mark.parametrize("name", [name for name in ALL if name not in TABULAR])
def test_the_defaults_solve_the_default_task(name, seed):
    assert score(name, seed=seed) >= SOLVED[load_script(name).Args().env_id]


@pytest.mark.parametrize(
    ("name", "budget"), [("ppo", dict(total_timesteps=200_000)), ("bc", {}), ("dagger", {})]
)
def test_the_defaults_solve_pendulum_too(name, budget, seed):
    assert score(name, env_id="Pendulum-v1", seed=seed, **budget) >= -200


def test_one_frame_is_not_enough(seed):
    assert score("history_bc", recurrent=False, seed=seed) < 100


def test_goals_are_missed_by_a_policy_that_is_not_told_them(seed):
    assert score("goal_bc", use_goal=False, seed=seed) < 0.3
