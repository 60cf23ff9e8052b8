"""Each experiment's finding, on fewer seeds and samples than its figure takes."""

from pathlib import Path
from typing import get_args

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from support import ROOT, score

from experiments import (
    __main__,
    baselines,
    bias_variance,
    cliff,
    compounding,
    dqn_ablation,
    goals,
    history,
    importance,
    multimodal,
    reparameterisation,
    shaping,
    td,
    trust_region,
)
from experiments.common import swept


def test_every_experiment_has_a_name_and_a_figure():
    files = {path.stem for path in ROOT.glob("experiments/[a-z]*.py")} - {"common", "tasks"}
    assert files == {name.replace("-", "_") for name in get_args(__main__.Name)}
    assert all((ROOT / f"docs/figures/{name}.png").exists() for name in get_args(__main__.Name))


def test_the_command_prints_numbers_and_draws(capsys):
    __main__.main("reparameterisation", Path("out"))
    assert "variance" in capsys.readouterr().out and Path("out/reparameterisation.png").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["Tightrope", "Tree", "BrakeLight", "Coins", "RandomWalk"])
def test_the_toys_are_ordinary_environments(name):
    env_id = f"experiments.tasks:{name}-v0"
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)
    assert np.isfinite(score("ppo", env_id=env_id, total_timesteps=1024, eval_episodes=2))


def test_compounding():
    slopes = compounding.slopes(compounding.measure(seeds=1))
    assert slopes["cloning"] > 1.6 and slopes["DAgger"] == pytest.approx(1, abs=0.2)


def test_multimodal():
    table = multimodal.outcomes(multimodal.measure(seeds=1, updates=1000))
    assert table.hit["Gaussian's mean"] > 0.8 and table.hit["Gaussian"] > 0.4
    assert (table.loc[["autoregressive", "flow"], ["left", "right"]] > 0.3).all(axis=None)


def test_history():
    right = history.measure(seeds=1, delays=(4,)).set_index("policy").right
    assert right["recurrent"] == 1 and right["one frame"] < 0.6


def test_goals():
    table = goals.measure(seeds=1, counts=(100,))
    assert table.succeeded[0] < 0.05 and table.reached[0] > 0.9 and table.reached[1] < 0.2


def test_baselines():
    table = baselines.measure(seeds=1, batches=80)
    assert (abs(table.slope - baselines.EXACT) < 3 * table.error).all()
    whole, to_go = table.variance["whole return"], table.variance["reward-to-go"]
    assert whole["optimal"] < whole["mean"] < whole["none"]
    assert to_go["value"] < to_go["none"] < whole["none"]


def test_importance():
    table = importance.measure(seeds=1, horizons=(4, 64)).set_index(["weights", "horizon"])
    assert table.ess["trajectory", 4] == pytest.approx(importance.SPREAD**-4, abs=0.02)
    assert table.ess["trajectory", 64] < 0.05 and table.ess["first-order", 64] > 0.9
    ratio = table["estimate / exact"]
    assert ratio["trajectory", 4] == pytest.approx(1, abs=0.1)
    assert ratio["first-order", 64] == pytest.approx(importance.OLD / importance.NEW, abs=0.05)


def test_trust_region():
    kl = trust_region.measure(seeds=3, epochs=(32,)).groupby("objective").kl.median()
    assert kl["clip"] < kl["clip, no min"] < kl["plain"]
    late = trust_region.measure_penalty(seeds=3, batches=40).query("batch > 20")
    ratio = (late.kl / late.budget).groupby(late.budget).mean()
    assert ratio.between(0.5, 2).all()


@pytest.mark.parametrize("knob", ["n", "λ"])
def test_bias_variance(knob):
    table = bias_variance.measure(seeds=1, batches=10).query("knob == @knob")
    error = table.pivot_table("error", "setting", "part")
    assert error.variance.is_monotonic_increasing and error["bias²"][:-1].is_monotonic_decreasing
    assert 0 < error.total.argmin() < len(error) - 1


def test_reparameterisation():
    table = reparameterisation.measure(seeds=1)
    assert table.slope.tolist() == pytest.approx([reparameterisation.exact_slope()] * 12, abs=0.03)
    variance = table.pivot_table("variance", "dimensions", "estimator")
    ratio = variance["log-derivative"] / variance["reparameterised"]
    assert ratio.min() > 1 and ratio.is_monotonic_increasing


def test_td():
    errors = td.measure(seeds=8, ns=(1, 4, 512)).pivot_table("error", "alpha", "n")
    assert errors.min().idxmin() == 4


def test_cliff():
    with swept("q_learning", cliff.variants(), seeds=[1]) as groups:
        table = cliff.measure(groups)
    assert table.greedy["Q-learning"] == -13 and table["top row"]["SARSA"] < 2
    assert table.exploring["SARSA"] > table.exploring["Q-learning"]


def test_dqn_ablation():
    with swept("dqn", dqn_ablation.variants(steps=20_000), seeds=[1]) as groups:
        table = dqn_ablation.measure(groups).xs("median", axis=1, level=1)
    highest = table["highest Q"]
    # A policy that never falls is worth the ceiling exactly, so a good fit lies on either side.
    assert highest["DQN"] < 1.01 * dqn_ablation.CEILING < highest["no target network"] / 10
    assert highest["no replay"] < highest["no target network"] / 10  # the target is what holds Q


def test_shaping():
    means = shaping.measure(seeds=3).pivot_table(["rate", "greedy return"], "reward")
    assert means["greedy return"].tolist() == [0, 1, 1]  # the bonus, the potential, neither
    assert means.rate["potential"] > means.rate["unshaped"]
