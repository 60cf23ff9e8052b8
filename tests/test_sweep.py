"""Sweeps, on this machine's cores and on a Dask cluster of this machine."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import distributed
import numpy as np
import psutil
import pytest
from support import hear_ctrl_c, one_line, short, start, tool, trained, vector, wait_until

import dqn
from benchmarks.returns import Recipe, Returns
from tools import remote, worker
from tools.inputs import code_files
from tools.jobs import plan
from tools.policies import load_policy
from tools.runs import find_runs
from tools.scripts import load_script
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
    assert list(parse_grid(dqn, options).values()) == [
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


def sweep_process(*words):
    return start([sys.executable, "-m", "tools", "sweep", *map(str, words)])


def test_a_killed_sweep_leaves_no_process_and_goes_on_from_its_checkpoints():
    words = ["ppo", "--set", "total-timesteps", 20_000, "--set", "eval-episodes", 1, "--seeds", 1]
    process = sweep_process(*words)
    wait_until(
        lambda: any(path.read_text().count("\n") > 5 for path in Path().rglob("metrics.csv"))
    )
    children, (rows,) = psutil.Process(process.pid).children(recursive=True), Path().rglob("*.csv")
    process.kill()
    wait_until(lambda: gone(children), 10)
    process.communicate()
    started = rows.with_name("config.json").stat().st_mtime_ns
    assert not finished()
    tool("sweep", *words)
    assert len(finished()) == 1 and rows.with_name("config.json").stat().st_mtime_ns == started


def test_a_second_sweep_waits_for_the_live_run_of_the_first():
    words = [*on_the_lake(""), "--seeds", 1]
    first = sweep_process(*words)
    wait_until(lambda: any(Path().glob("pid*")))
    second = sweep_process(*words)
    wait_until(lambda: len(psutil.Process(second.pid).children()) > 1)
    Path("go").touch()
    assert [process.communicate() and process.returncode for process in (first, second)] == [0, 0]
    assert len(finished()) == len(list(Path().glob("pid*"))) == 1


def test_an_edit_of_a_module_that_the_environment_imports_makes_new_runs():
    Path("go").touch()
    words = ["sweep", *on_the_lake(""), "--seeds", 1]
    Path("lake.py").write_text(f"import physics\n{LAKE}")
    for gravity in (9, 10, 10):
        Path("physics.py").write_text(f"GRAVITY = {gravity}")
        tool(*words)
    assert len(finished()) == 2


def test_packages_that_pip_put_elsewhere_are_not_taken_for_the_users_own(monkeypatch):
    for path in ("vendor/big/__init__.py", "vendor/big-1.dist-info/RECORD", "mine/small.py"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text("import big")
        monkeypatch.syspath_prepend(Path(path).parts[0])
    assert list(code_files([], {"env_id": "small:Task-v0"})) == ["small.py"]


def test_demonstrations_that_change_in_mid_sweep_give_no_stale_run():
    np.savez("d.npz", observations=np.zeros((2, 4)), actions=[0, 0])
    (job,) = plan(load_script("bc"), short("bc", demos="d.npz"), [1], Path("out"))
    np.savez("d.npz", observations=np.zeros((2, 4)), actions=[1, 1])
    assert "changed" in worker.work(str(job.script), job.settings, job.files, job.digest)
    assert not job.folder.exists()


def test_an_edited_recipe_gets_new_runs():
    commands = ["python ppo.py", "python ppo.py", "python ppo.py --gamma 0.9"]
    jobs = [Returns(seeds=(1,)).jobs(Recipe("one", "0", command)) for command in commands]
    assert jobs[0][0].folder == jobs[1][0].folder != jobs[2][0].folder


@contextlib.contextmanager
def cluster(workers):
    """A scheduler and workers in processes of their own, to which this package is unknown."""
    Path("elsewhere").mkdir()
    hidden = "import sys; sys.modules.update(tools=None, chalkrl=None)"
    hidden += "; from dask.__main__ import main; main()"
    dask, file = [sys.executable, "-c", hidden], Path("elsewhere/scheduler.json").resolve()
    shared = ["--scheduler-file", str(file), "--host", "127.0.0.1", "--no-dashboard"]
    commands = [["scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0"]]
    commands += [["worker", "--no-nanny", "--nthreads", "1"]] * workers
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    quiet = dict(cwd="elsewhere", env=env, stderr=subprocess.DEVNULL)
    processes = [subprocess.Popen([*dask, *command, *shared], **quiet) for command in commands]
    try:
        wait_until(lambda: file.exists() and file.read_text().strip().endswith("}"))
        with distributed.Client(json.loads(file.read_text())["address"]) as client:
            client.wait_for_workers(workers, timeout=120)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_sends_its_runs_back_even_if_a_worker_is_killed():
    words = ["sweep", *on_the_lake("", "bug"), "--seeds", 1, 2]
    with cluster(workers=2) as client:
        address, victims = client.scheduler.address, []

        def kill_a_worker_in_mid_run():
            wait_until(lambda: any(Path().glob("pid*")))
            victims.append(psutil.Process(int(next(Path().glob("pid*")).name[3:])))
            victims[0].parent().kill()
            wait_until(lambda: gone(victims), 10)
            Path("go").touch()

        threading.Thread(target=kill_a_worker_in_mid_run).start()
        assert "2 of 4 runs failed" in one_line(tool, *words, "--scheduler", address) and victims

        # A worker that cannot train is refused before anything is sent.
        client.run(exec, "import sys; sys.modules['tyro'] = None", {})
        assert "lacks tyro" in one_line(tool, *words, "--scheduler", address)
    runs = find_runs([Path("my swéep")])
    assert len(runs) == 2 and Path("my swéep/curves.png").exists()
    for run in runs:
        assert Path(run.args["run_dir"]) == run.folder
        with mock.patch("sys.path", [*sys.path]):
            assert (load_policy(run.folder)[0].q == trained("q_learning", **run.args)[0]).all()


def test_a_worker_with_too_old_a_python_says_so():
    with mock.patch("sys.version_info", (3, 10, 4)):
        assert "is 3.10, and 3.14 is needed" in remote.train("", "", {}, "")[0]
