"""Each script as a program: its run folder, its refusals, and its ways of being stopped."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ALL,
    CLONING,
    FIVE,
    RL,
    TABULAR,
    command,
    flags,
    hear_ctrl_c,
    refusal,
    reports,
    saved_run,
    short,
    start,
    toy,
    vector,
    wait_until,
)

from tools.policies import load_policy
from tools.scripts import load_script, script_path


@pytest.mark.parametrize("name", ALL)
def test_copied_alone_it_trains_and_writes_a_run_folder(name):
    shutil.copy(script_path(name), ".")
    words = [sys.executable, f"{name}.py", *flags(short(name))]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    (folder,) = Path("runs").iterdir()
    assert len(done.stdout.splitlines()) < 15 and str(folder) in done.stdout.splitlines()[-1]

    weights = "table.npy" if name in TABULAR else "policy.pt"
    assert {p.name for p in folder.iterdir()} == {
        "config.json",
        "metrics.csv",
        "script.txt",
        "summary.json",
        weights,
    }
    config, summary = (
        json.loads((folder / f"{f}.json").read_text()) for f in ("config", "summary")
    )
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert (config["script"], config["format"], config["args"]["seed"]) == (name, 2, 1)
    assert (folder / "script.txt").read_bytes() == script_path(name).read_bytes()
    assert summary["steps"] == int(rows[-1]["step"]) and summary["train_seconds"] > 0
    assert np.isfinite(summary["rms_error" if name == "td_prediction" else "eval_return"])

    # The weights moved after the first report, and to where they move in this process.
    first, *_, last = [vector(policy) for policy, _ in reports(name, **short(name))[0]]
    saved = vector(np.load(folder / weights) if name in TABULAR else load_policy(folder)[0])
    assert saved.equal(last) and not saved.equal(first)


@pytest.mark.parametrize("name", ALL)
def test_bad_environments_and_flags_are_named(name):
    assert "Nowhere" in refusal(name, env_id="Nowhere-v0")
    assert "--learning-rate" in refusal(name, learning_rate="nan")
    assert "--learning-rate" in refusal(name, learning_rate=0)
    assert "--seed" in refusal(name, seed=-1)
    assert "--env-kwargs" in refusal(name, env_kwargs="[1]")
    assert "colour" in refusal(name, env_kwargs='{"colour": 1}')
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("ppo", dict(env_id="no_such_module:Env-v0"), "no_such_module"),
        ("ppo", dict(env_kwargs='{"max_episode_steps": 0}'), "max_episode_steps"),
        ("ppo", dict(gamma=1.5), "--gamma"),
        ("ppo", dict(hidden=0), "--hidden"),
        ("ppo", toy("ppo", "Cue", obs="sequence"), "Sequence"),
        ("ppo", toy("ppo", "Cue", obs="text"), "Mission"),
        ("ppo", toy("ppo", "Cue", act="binary"), "wrappers:BinaryActions"),
        ("ppo", dict(wrappers="./mine.py:wrap"), "module:function"),
        ("ppo", dict(env_id="./mine.py:Mine-v0"), "cannot make"),
        ("ppo", dict(wrappers="toys:nothing"), "toys:nothing"),
        *[(n, toy(n, "Cue", act="multi"), "MultiDiscrete") for n in ("dqn", "sac", "q_learning")],
        ("dqn", dict(buffer_size=10**15, total_timesteps=10**15), "--buffer-size"),
        ("ppo", toy("ppo", "Cue", act="integers"), "int64"),
        ("dqn", dict(env_id="Pendulum-v1"), "Discrete actions"),
        ("sac", dict(env_id="CartPole-v1"), "Discrete(2)"),
        ("sac", toy("sac", "Cue", act="unbounded"), "finite bounds"),
        ("sac", dict(alpha=0), "--no-autotune"),
        ("flow_bc", dict(env_id="CartPole-v1", demo_episodes=1), "Box"),
        ("flow_bc", dict(execute=9), "--chunk-size"),
        ("reinforce", dict(baseline="mean", num_envs=1), "--num-envs"),
        ("q_learning", dict(env_id="CartPole-v1"), "Box"),
        ("q_learning", dict(potential="toys:nothing"), "toys:nothing"),
        ("td_prediction", dict(env_id="CartPole-v1"), "transition table"),
        ("history_bc", dict(hide=4), "--hide"),
        ("goal_bc", dict(goal=0.5), "--goal"),
        *[
            (name, dict(total_timesteps=20), "--total-timesteps")
            for name in [*FIVE, "off_policy_pg"]
        ],
    ],
)
def test_refusals(name, settings, cause):
    assert cause in refusal(name, **settings)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert "box2d" in refusal("ppo", env_id="LunarLander-v3").lower()


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "CUDA" in refusal("ppo", device="cuda")


@pytest.mark.parametrize("fault", ["observation", "reward"])
@pytest.mark.parametrize("name", RL)
def test_a_nan_is_named_with_its_step_and_the_saved_policy_stays(name, fault):
    copies = load_script(name).Args().num_envs
    after = 592 // copies
    settings = short(name, **toy(name, "Faulty", fault=fault, after=after), run_dir="run")
    assert refusal(name, **settings) == f"the {fault} is NaN or infinite at step {after * copies}"
    assert vector(load_policy("run")[0]).isfinite().all()


@pytest.mark.parametrize("name", [name for name in ALL if name not in TABULAR])
def test_divergence_is_named_and_never_saved(name):
    script = load_script(name)
    step = script._fused_adam_

    def ruinous(weights, *state, **options):
        step(weights, *state, **options)
        if Path("run/policy.pt").exists():
            weights[-1].data.fill_(np.nan)

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(script.RunError, match=r"diverged.* step \d+"),
    ):
        patch.setattr(script, "_fused_adam_", ruinous)
        saved_run(name)
    assert vector(load_policy("run")[0]).isfinite().all()


@pytest.mark.parametrize(
    ("fault", "error"), [("bug", ZeroDivisionError), ("constructor", TypeError)]
)
@pytest.mark.parametrize("name", FIVE + CLONING)
def test_a_bug_in_the_environment_keeps_its_traceback(name, fault, error):
    with pytest.raises(error):
        refusal(name, **toy(name, "Faulty", fault=fault))


def test_a_run_folder_is_never_overwritten():
    before = {path: path.read_bytes() for path in saved_run("ppo").iterdir()}
    assert "not empty" in refusal("ppo", **short("ppo", seed=2, run_dir="run"))
    assert "run folder" in refusal("ppo", **short("ppo", run_dir="run/policy.pt"))
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_two_runs_started_together_on_an_id_with_a_slash_get_two_folders():
    Path("mine.py").write_text("import toys")  # found in the current folder
    settings = short("ppo", **{**toy("ppo", "Walk"), "env_id": "mine:lab/Toy-v0"})
    for process in [start(command("ppo", **settings)) for _ in range(2)]:
        assert process.communicate()[1] == ""
    assert len(list(Path("runs").glob("*/summary.json"))) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
@pytest.mark.parametrize(
    ("name", "how"), [("ppo", "SIGINT"), ("ppo", "SIGKILL"), ("q_learning", "SIGTERM")]
)
def test_a_stopped_run_leaves_a_whole_policy(name, how):
    process = start(command(name, total_timesteps=10**9, run_dir="run"), preexec_fn=hear_ctrl_c)
    weights = Path("run", "table.npy" if name in TABULAR else "policy.pt")
    wait_until(weights.exists)
    first, rows = weights.read_bytes(), Path("run/metrics.csv")
    wait_until(lambda: rows.read_text().count("\n") > 3)
    process.send_signal(getattr(signal, how))
    error = process.communicate()[1]
    assert process.returncode != 0 and load_policy("run")
    if how != "SIGKILL":
        assert error.startswith("interrupted at step") and error.count("\n") == 1
        assert weights.read_bytes() != first


def test_the_command_line_starts_without_torch():
    code = "import sys, tools.cli; print('torch' in sys.modules)"
    assert start([sys.executable, "-c", code]).communicate()[0].strip() == "False"
