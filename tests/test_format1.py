"""Runs of format 1 open, and act as they did. The files under format1/ must never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tool

import bc
import ppo
from tools.policies import load_policy

STORED = Path(__file__).parent / "format1"
KINDS = sorted(path.parent.name for path in STORED.glob("*/actions.npz"))
DENSE = ["categorical", "gaussian", "gaussian_clone", "one_hot", "online", "off_policy"]


def stored(kind):
    return dict(np.load(STORED / kind / "actions.npz"))


@pytest.mark.parametrize("way", ["greedy", "sampled"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_policy_gives_its_stored_actions(kind, way):
    policy, _ = load_policy(STORED / kind)
    torch.manual_seed(0)
    act = policy.actor() if way == "greedy" else policy.actor(greedy=False)
    actions = np.array([act(obs) for obs in stored(kind)["observations"]])
    assert actions == pytest.approx(stored(kind)[way], abs=1e-5)
    assert actions.dtype == stored(kind)[way].dtype


@pytest.mark.parametrize("kind", [*DENSE, "q_network", "squashed"])
def test_a_script_alone_reads_the_dense_ones_too(kind):
    args = load_policy(STORED / kind)[1]
    env, obs, expected = (
        bc.make_env(args),
        stored(kind)["observations"][0],
        stored(kind)["greedy"][0],
    )
    assert bc.load_run(STORED / kind, env)(obs) == pytest.approx(expected, abs=1e-5)
    if kind in DENSE:
        policy = ppo.Policy(env, args)
        policy.load_state_dict(torch.load(STORED / kind / "policy.pt", weights_only=True))
        assert policy.actor()(obs) == pytest.approx(expected, abs=1e-5)


def test_the_limit_of_1000_steps_stays(capsys):
    tool("eval", STORED / "endless", "--episodes", 1)
    tool("eval", STORED / "endless", "--episodes", 1, "--env-kwargs", '{"max_episode_steps": 7}')
    assert capsys.readouterr().out == "return -1000 over 1 episodes\nreturn -7 over 1 episodes\n"


def test_a_picture_stays_a_flat_row_to_a_policy_of_format_1():
    shutil.copytree(STORED / "categorical", "run")
    config, weights = json.loads(Path("run/config.json").read_text()), torch.load("run/policy.pt")
    config["args"] |= {"env_id": "toys:Toy-v0", "env_kwargs": '{"kind": "Cue", "obs": "picture"}'}
    Path("run/config.json").write_text(json.dumps(config))
    wide = ("normalize.mean", "normalize.var", "normalize.std", "net.0.weight")
    torch.save(weights | {key: weights[key].tile(48) for key in wide}, "run/policy.pt")
    policy, _ = load_policy("run")
    assert policy.actor()(np.zeros((2, 8, 8, 3), np.uint8)).shape == (2,)


def test_they_are_all_drawn_beside_each_other():
    tool("plot", STORED, "--metric", "return", "loss", "rms_error")
    assert Path("curves.png").exists()
