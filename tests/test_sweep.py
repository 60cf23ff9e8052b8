"""Sweeps, on this machine's cores and on a Dask cluster of this machine."""

import contextlib
import json
import signal
import sys
import threading
from pathlib import Path

import distributed
import psutil
import pytest
from support import hear_ctrl_c, one_line, start, tool, trained, vector, wait_until

from tools.policies import load_policy
from tools.runs import find_runs
from tools.sweep import parse_grid

QUICK = ["q_learning", "--out", "my swéep", "--set", "eval-episodes", 1]
ENDLESS = ["q_learning", "--out", "my swéep", "--set", "total-timesteps", 10**10]

# FrozenLake, which first waits for the file `go` and then meets its `fault`, unless mended.
LAKE = """
import os, time
from pathlib import Path
import gymnasium as gym

def lake(folder, fault=""):
    Path(folder, f"pid{os.getpid()}").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.05)
    if fault and not Path(folder, "mended").exists():
        os._exit(9) if fault == "crash" else 1 / 0
    return gym.make("FrozenLake-v1").unwrapped

gym.register("Lake-v0", lake)
"""


def on_the_lake(*faults):
    Path("lake.py").write_text(LAKE)
    kwargs = [json.dumps({"folder": str(Path.cwd()), "fault": fault}) for fault in faults]
    task = ["--set", "env-id", "lake:Lake-v0", "--set", "env-kwargs", *kwargs]
    return [*QUICK, "--set", "total-timesteps", 2000, *task]


def finished():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("summary.json")}


def test_values_get_the_types_of_their_flags():
    options = [["hidden", "8 8", "4"], ["double-q", "true", "False"], ["gamma", "1"]]
    options += [["loss", "huber"], ["env_id", "--odd"], ["n-step", "3"]]
    assert list(parse_grid("dqn", options).values()) == [
        [(8, 8), (4,)],
        [True, False],
        [1.0],
        ["huber"],
        ["--odd"],
        [3],
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--set", "colour", 1], "gamma"),
        (["--set", "gamma"], "values"),
        (["--set", "gamma", "high"], "high"),
        (["--set", "gamma", 0.5, 2], "--gamma"),
        (["--workers", 0], "--workers"),
        (["--set", "gamma", *range(200), "--seeds", *range(200)], "10,000"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_trains(words, cause):
    assert cause in one_line(tool, "sweep", "q_learning", *words)
    assert not Path("runs").exists()


def test_runs_in_a_shared_process_equal_runs_alone(capsys):
    settings = ["--set", "total-timesteps", 1024, "--set", "objective", "clip", "kl"]
    tool("sweep", "ppo", *settings, "--set", "eval-episodes", 1, "--seeds", 1, 2, "--workers", 1)
    assert "objective=kl" in capsys.readouterr().out and Path("runs/sweep_ppo/curves.png").exists()
    runs = find_runs([Path("runs")])
    assert len(runs) == 4
    for run in runs:
        assert vector(load_policy(run.folder)[0]).equal(vector(trained("ppo", **run.args)[0]))


def test_failures_lose_no_other_run_and_a_rerun_trains_only_them(capsys):
    Path("go").touch()
    words = ["sweep", *on_the_lake("crash", "", "bug"), "--seeds", 1, 2, "--workers", 2]
    assert "4 of 6 runs failed" in one_line(tool, *words)
    error, before = capsys.readouterr().err, finished()
    assert "died" in error and "ZeroDivisionError" in error and len(before) == 2
    Path("mended").touch()
    tool(*words)
    assert len(finished()) == 6 and before.items() < finished().items()


def gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
def test_ctrl_c_leaves_no_process():
    words = [sys.executable, "-m", "tools", "sweep", *map(str, ENDLESS), "--workers", "2"]
    process = start(words, preexec_fn=hear_ctrl_c)
    wait_until(lambda: len(list(Path().rglob("metrics.csv"))) == 2)
    children = psutil.Process(process.pid).children(recursive=True)
    for member in [*children, process]:  # as a terminal does
        member.send_signal(signal.SIGINT)
    error = process.communicate()[1]
    assert error.endswith("interrupted\n") and "Traceback" not in error
    wait_until(lambda: gone(children), 10)


def test_a_cluster_sends_its_runs_back_even_if_a_worker_is_killed():
    words = ["sweep", *on_the_lake("", "bug"), "--seeds", 1, 2]
    options = dict(host="127.0.0.1", dashboard_address=None, scheduler_port=0, silence_logs=50)
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        victims = []

        def kill_a_worker_in_mid_run():
            wait_until(lambda: any(Path().glob("pid*")))
            victims.append(psutil.Process(int(next(Path().glob("pid*")).name[3:])))
            victims[0].parent().kill()
            wait_until(lambda: gone(victims), 10)
            Path("go").touch()

        threading.Thread(target=kill_a_worker_in_mid_run).start()
        message = one_line(tool, *words, "--scheduler", cluster.scheduler_address)
    assert "2 of 4 runs failed" in message and victims
    runs = find_runs([Path("my swéep")])
    assert len(runs) == 2 and Path("my swéep/curves.png").exists()
    for run in runs:
        assert Path(run.args["run_dir"]) == run.folder
        assert (load_policy(run.folder)[0].q == trained("q_learning", **run.args)[0]).all()
