"""`--device cuda`, on a machine that has one. Elsewhere these tests are skipped."""

import pytest
import torch
from support import (
    ALL,
    CLONING,
    FIVE,
    TABULAR,
    flags,
    one_line,
    saved_run,
    short,
    tool,
    toy,
    vector,
)
from test_compile import BRIEF, assert_compiles_alike
from test_long_runs import stop_after

from tools.policies import load_policy
from tools.runs import Run
from tools.scripts import load_script

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MASK = {"wrappers": ("tools.wrappers:ActionMask",)}
CASES = [(name, {}) for name in ALL if name not in TABULAR] + [
    ("ppo", dict(env_id="Pendulum-v1", vectorization="async", bfloat16=True)),
    ("ppo", toy("ppo", "Jobs", act="multi") | MASK),
    ("dqn", toy("dqn", "Jobs") | MASK),
    ("ppo", toy("ppo", "Grain")),
    ("dqn", toy("dqn", "Grain") | dict(bfloat16=True)),
    ("dagger", toy("dagger", "Grain") | dict(expert="toys:upright")),
    ("sac", dict(noise_correlation=0.5, bfloat16=True)),
    ("reinforce", dict(env_id="Pendulum-v1", total_timesteps=4000)),
    *((name, dict(env_id="Pendulum-v1")) for name in ("a2c_gae", "bc", "dagger")),
]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_policy_trains_on_cuda_and_loads_on_the_cpu(name, settings, monkeypatch):
    script, saved = load_script(name), []
    save = script.save_policy
    monkeypatch.setattr(script, "save_policy", lambda *x: saved.append(x[1]) or save(*x))
    loaded, _ = load_policy(saved_run(name, device="cuda", **settings))
    assert vector(saved[0]).is_cuda and vector(saved[0]).cpu().equal(vector(loaded))


@pytest.mark.parametrize("name", FIVE + CLONING)
def test_a_run_on_cuda_resumes(name, monkeypatch):
    words = [name, *flags(short(name, run_dir="run", device="cuda")), "--resume"]
    stop_after(1, monkeypatch)
    assert one_line(tool, *words) == "stopped"
    tool(*words)
    steps = Run.open("run").metrics().step
    assert len(steps) > 1 and (steps.diff()[1:] > 0).all()


def test_a_clone_from_the_cpu_goes_on_learning_on_cuda():
    saved_run("bc", "clone", env_id="Pendulum-v1")
    settings = short("ppo", env_id="Pendulum-v1", device="cuda", eval_every=500, run_dir="run")
    tool("ppo", *flags(settings), "--init-from", "clone")
    assert Run.open("run").metrics().eval_return.notna().any()


@pytest.mark.parametrize("name", BRIEF)
def test_cuda_graphs_give_the_same_weights(name, monkeypatch):
    torch.compiler.reset()
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(1) or replay(g))
    monkeypatch.setattr(torch._inductor.config.triton, "cudagraph_or_error", True)
    assert_compiles_alike(name, **short(name, **BRIEF[name], device="cuda"))
    assert len(replays) >= 8
