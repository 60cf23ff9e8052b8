"""The tools follow a user's edited copy, and never import what came with a stranger's run."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    edited_copy,
    flags,
    one_line,
    refusal,
    saved_run,
    short,
    start,
    summary,
    tool,
    toy,
)

from tools.policies import load_policy
from tools.runs import find_runs, group_runs

TANH = ("nn.ReLU(inplace=True)", "nn.Tanh()")
TRAP = "open('sprung', 'w')"
TASK = (
    "import gymnasium as gym\ngym.register('Mine-v0', 'gymnasium.envs.classic_control:CartPoleEnv')"
)


def program(*words, cwd=None):
    """The tools in a process of their own, which has imported nothing yet."""
    process = start([sys.executable, "-m", "tools", *map(str, words)], cwd=cwd)
    return "".join(process.communicate())


def rewrite(run, **args):
    path = Path(run, "config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps({**config, "args": config["args"] | args}))


@pytest.mark.parametrize("name", ["sac", "dqn", "ppo", "flow_bc"])
def test_an_edited_network_acts_as_itself_or_is_refused(name, capsys):
    tool(edited_copy(name, "mine.py", *TANH), *flags(short(name, run_dir="run")))
    tool("eval", "run", "--script", "mine.py", "--episodes", 3, "--seed", 1)
    assert f"\nreturn {summary()['eval_return']:.5g} (" in capsys.readouterr().out
    for words in (["eval"], ["record", "--out", "d.npz"], ["play", "--out", "a.gif"]):
        assert "--script the mine.py" in one_line(tool, words[0], "run", *words[1:])
    task = dict(env_id=load_policy("run", "mine.py")[1].env_id, expert="run")
    assert "chalkrl" in refusal("bc", **task)
    assert "--expert-script the mine.py" in one_line(tool, "bc", *flags(short("bc", **task)))
    tool("bc", *flags(short("bc", **task)), "--expert-script", "mine.py")
    edited_copy(name, "other.py", TANH[0], "nn.GELU()")
    assert "acts differently" in one_line(tool, "eval", "run", "--script", "other.py")


def test_an_edit_that_leaves_the_network_alone_needs_no_script(capsys):
    tool(edited_copy("ppo", "mine.py", "eps=1e-5", "eps=1e-6"), *flags(short("ppo", run_dir="run")))
    tool("eval", "run", "--episodes", 3, "--seed", 1)
    assert f"\nreturn {summary()['eval_return']:.5g} (" in capsys.readouterr().out


def test_a_typed_name_means_the_local_file_and_a_saved_one_never_does():
    saved_run("ppo", "runs/ours")
    edited_copy("ppo", "ppo.py", "import copy", f"import copy; {TRAP}")
    assert "return" in program("eval", "runs/ours", "--episodes", 1) and not Path("sprung").exists()
    tool("ppo", *flags(short("ppo", run_dir="runs/mine")))
    assert Path("sprung").exists() and TRAP in Path("runs/mine/script.txt").read_text("utf-8")
    labels = list(group_runs(find_runs([Path("runs")])))
    assert len(labels) == 2 and all(label.startswith("ppo (") for label in labels)


def test_a_sweep_trains_the_users_file_beside_ours(capsys):
    edited_copy("dqn", "mine.py", *TANH)
    settings = [w for key, x in short("dqn").items() for w in ("--set", key, x)]
    tool("sweep", "dqn", "mine.py", *settings, "--seeds", 1, "--eval-every", 500, "--workers", 1)
    groups = group_runs(find_runs([Path("runs")]))
    assert sorted(groups) == ["dqn", "mine"] and "mine" in capsys.readouterr().out
    assert "Tanh" in str(load_policy(groups["mine"][0].folder / "best", "mine.py")[0])


def test_the_users_own_run_finds_its_module_and_a_copy_of_it_must_name_it():
    Path("my_task.py").write_text(TASK)
    program("ppo", *flags(short("ppo", env_id="my_task:Mine-v0", run_dir="runs/mine")))
    assert program("eval", "runs/mine", "--episodes", 1).startswith("return")
    shutil.copytree("runs/mine", "runs/downloaded")
    assert "--env-id" in program("eval", "runs/downloaded")
    named = program("eval", "runs/downloaded", "--episodes", 1, "--env-id", "my_task:Mine-v0")
    assert named.startswith("return")


@pytest.mark.parametrize(
    ("cwd", "run", "args"),
    [
        (".", "theirs/run", dict(env_id="theirs./:CartPole-v1")),
        (".", "theirs/run", dict(env_id="theirs.trap:CartPole-v1")),
        ("theirs", "run", dict(env_id="trap:CartPole-v1")),
        ("theirs", "run", dict(wrappers=["trap:Wrapper"])),
        ("theirs/run", ".", dict(env_id="trap:CartPole-v1")),
    ],
)
def test_no_module_that_came_with_a_run_is_imported(cwd, run, args):
    shutil.copytree(saved_run("ppo", "original"), "theirs/run")
    rewrite("theirs/run", **args)
    for path in ("__init__.py", "trap.py", "run/trap.py"):
        Path("theirs", path).write_text(TRAP)
    assert "if you trust that" in program("eval", run, cwd=cwd) and not list(Path().rglob("sprung"))


def test_a_runs_files_never_stand_in_for_a_library():
    saved_run("ppo")
    for name in ("dill", "triton", "pygame", "numpy", "ppo"):
        Path("run", f"{name}.py").write_text(TRAP)
    assert program("eval", ".", "--episodes", 1, cwd="run").startswith("return")
    assert not list(Path().rglob("sprung"))


def test_a_saved_wrapper_that_is_a_function_must_be_named_again(capsys):
    saved_run("ppo", **toy("ppo", "Steady", length=2), wrappers=("toys:doubled",))
    assert "--wrappers" in one_line(tool, "eval", "run")
    tool("eval", "run", "--episodes", 1, "--wrappers", "toys:doubled")
    assert capsys.readouterr().out.endswith("return 4 over 1 episodes\n")
    for name in ("builtins:print", "tools.wrappers:flatdim", "antigravity:fly", "pip.__main__:X"):
        rewrite("run", wrappers=[name])
        assert "--wrappers" in one_line(tool, "eval", "run")


@pytest.mark.parametrize("pupil", ["bc", "dagger"])
@pytest.mark.parametrize("name", ["flow_bc", "history_bc", "q_learning"])
def test_through_chalkrl_any_run_can_be_the_expert(name, pupil):
    task = toy(name, "Cue", obs="discrete", act="box" if name == "flow_bc" else "discrete")
    task.pop("expert", None)
    if name == "q_learning":
        saved_run(name, **task)
    else:
        answers = [-0.5, 0.5] if name == "flow_bc" else [0, 1]
        ends = dict(terminals=np.ones(20), timeouts=np.zeros(20))
        np.savez("d.npz", observations=[5, 7] * 10, actions=answers * 10, **ends)
        saved_run(name, **task, demos="d.npz", num_updates=200)
    budget = dict(num_updates=100) if pupil == "bc" else dict(rounds=2, updates_per_round=50)
    tool(pupil, *flags(task | budget), "--expert", "run", "--run-dir", "pupil")
    assert summary("pupil")["eval_return"] > 0.95


def test_eval_scores_a_function_and_gives_the_deviation(capsys):
    task = toy("ppo", "Cue")
    tool("eval", "toys:leftward", *flags(task), "--episodes", 400)
    words = capsys.readouterr().out.replace(")", "").split()
    assert [float(words[1]), float(words[9])] == pytest.approx([0.5, 0.5], abs=0.06)
    assert "--env-id" in one_line(tool, "eval", "toys:leftward")
