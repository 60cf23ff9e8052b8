"""What `chalkrl` adds to a script: resuming, warm starts, evaluation curves and events."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLONING,
    FIVE,
    Trap,
    flags,
    one_line,
    saved_run,
    short,
    start,
    summary,
    tool,
    toy,
    vector,
    wait_until,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tools import checkpoints, resuming
from tools.policies import load_policy
from tools.runs import Run

FILES = {"config.json", "metrics.csv", "policy.pt", "script.txt", "summary.json"}


def stop_after(saves, monkeypatch):
    """Makes every report a checkpoint, and ends the process at the given one. Returns its state."""
    save, kept = checkpoints.save, []

    def save_and_stop(path, state, progress):
        save(path, state, progress)
        kept.append(state)
        if len(kept) == saves:
            raise SystemExit("stopped")

    monkeypatch.setattr(resuming, "SHARE", float("inf"))
    monkeypatch.setattr(checkpoints, "save", save_and_stop)
    return kept


def leaves(saved):
    parts = saved.values() if isinstance(saved, dict) else None
    return (
        [x for part in parts for x in leaves(part)]
        if parts is not None
        else [np.asarray(saved).tolist()]
    )


@pytest.mark.parametrize("name", FIVE + CLONING)
def test_all_of_the_state_goes_on_and_no_row_is_doubled(name, monkeypatch):
    words = [name, *flags(short(name, run_dir="run")), "--resume"]
    kept = stop_after(1, monkeypatch)
    assert one_line(tool, *words) == "stopped"
    if "buffer" in kept[0]:  # The latest steps lose their next states when episodes restart.
        buffer = kept[0]["buffer"]
        buffer.real[buffer.count - buffer.stride : buffer.count] = False
    before, restore, restored = (
        leaves(checkpoints.snapshot(kept[0])),
        resuming.Checkpoints.restore,
        [],
    )

    def spy(self, state):
        step = restore(self, state)
        restored.append(leaves(checkpoints.snapshot(state)))
        return step

    monkeypatch.setattr(resuming.Checkpoints, "restore", spy)
    with open("run/metrics.csv", "a") as file:
        file.write("999999,1,1\n12")  # These came after the checkpoint.
    tool(*words)
    table = Run.open("run").metrics()
    assert restored == [before] and len(table) > 1 and table.step.iloc[-1] == summary()["steps"]
    assert (table.step.diff()[1:] > 0).all() and table.seconds.is_monotonic_increasing
    assert {path.name for path in Path("run").iterdir()} == FILES


def test_a_resumed_dagger_counts_each_observation_once(monkeypatch):
    words = ["dagger", *flags(short("dagger", rounds=3, run_dir="run")), "--resume"]
    stop_after(1, monkeypatch)
    assert one_line(tool, *words) == "stopped"
    tool(*words)
    trained_on = Run.open("run").metrics().dataset_size.iloc[-2]
    assert load_policy("run")[0].normalize.count == trained_on


@pytest.mark.parametrize("saves", [1, 2])  # The second is at the last step.
def test_resumed_cloning_ends_with_the_weights_of_an_unbroken_run(saves, monkeypatch, capsys):
    words = ["bc", *flags(short("bc", run_dir="run")), "--resume"]
    stop_after(saves, monkeypatch)
    one_line(tool, *words)
    tool(*words)
    assert vector(load_policy("run")[0]).equal(vector(load_policy(saved_run("bc", "whole"))[0]))
    assert Run.open("run").metrics().step.tolist() == [100, 200]
    tool(*words)
    assert capsys.readouterr().out.endswith("finished already\n")


def test_a_run_that_is_killed_again_and_again_still_learns():
    settings = dict(eval_episodes=20, run_dir="run", eval_every=15_000)
    words = [sys.executable, "-m", "tools", "ppo", *flags(settings), "--resume"]
    rows = Path("run/metrics.csv")
    for count in (4, 12, 20):
        process = start(words)
        wait_until(lambda: rows.exists() and rows.read_text().count("\n") > count)  # noqa: B023
        assert "another process" in one_line(tool, *words[3:])
        process.kill()
        process.communicate()
    tool(*words[3:])
    table = Run.open("run").metrics()
    assert table.step.diff()[1:].between(1000, 1024).all() and summary()["eval_return"] >= 475


def test_what_cannot_be_resumed_is_refused_and_left_alone(monkeypatch):
    words = ["ppo", *flags(short("ppo", run_dir="run")), "--resume"]
    assert "--run-dir" in one_line(tool, "ppo", "--resume")
    assert "eight" in one_line(tool, "q_learning", "--resume", "--run-dir", "run")
    stop_after(3, monkeypatch)
    one_line(tool, *words)
    assert "--gamma 0.99, not 0.5" in one_line(tool, *words, "--gamma", 0.5)
    assert "--eval-every" in one_line(tool, *words, "--eval-every", 5)
    torch.save(Trap(), "run/checkpoint.pt")
    assert "damaged" in one_line(tool, *words) and not Path("sprung").exists()
    Path("run/checkpoint.pt").unlink()
    assert "not started with --resume" in one_line(tool, *words) and load_policy("run")
    Path("notes").mkdir()
    Path("notes/thesis.txt").touch()
    assert "not empty" in one_line(tool, "ppo", "--resume", "--run-dir", "notes")


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    Path("run").mkdir()
    Path("run/metrics.csv").touch()
    Path("run/script.partial").touch()
    tool("ppo", *flags(short("ppo", run_dir="run")), "--resume")
    assert {path.name for path in Path("run").iterdir()} == FILES


@pytest.mark.parametrize("name", FIVE + CLONING)
def test_scoring_along_the_way_leaves_training_the_same_and_keeps_the_best(name):
    settings = short(name, **toy(name, "Dice"))
    tool(name, *flags(settings), "--run-dir", "run", "--eval-every", 20, "--curve-episodes", 4)
    plain = saved_run(name, "plain", **settings)
    assert vector(load_policy("run")[0]).equal(vector(load_policy(plain)[0]))
    assert summary()["eval_return"] == summary(plain)["eval_return"]
    table = Run.open("run").metrics()
    best = table.loc[table.eval_return.idxmax()]
    assert summary("run/best")["steps"] == best.step and load_policy("run/best")
    assert summary("run/best")["eval_return"] == pytest.approx(best.eval_return)


def test_ppo_from_a_clone_keeps_what_the_clone_knew():
    saved_run(
        "bc", "clone", env_id="Pendulum-v1", demo_episodes=50, num_updates=2000, hidden=(48, 48)
    )
    settings = dict(env_id="Pendulum-v1", total_timesteps=45_000, eval_episodes=3, eval_every=1000)
    tool("ppo", *flags(settings), "--init-from", "clone", "--run-dir", "run", "--curve-episodes", 8)
    run, (policy, args), clone = Run.open("run"), load_policy("run"), load_policy("clone")[0]
    scores, kl = run.metrics().eval_return, run.metrics().kl
    assert scores.min() > scores[0] / 0.8 > -300 and (kl[:2] == 0).all() and (kl[2:] > 0).all()
    assert (args.hidden, args.learning_rate) == ([48, 48], 3e-4) and run.config["warm_start"]
    assert policy.normalize.mean.equal(clone.normalize.mean) and policy.squashed is None


def test_a_clone_gets_only_as_much_noise_as_it_can_bear():
    task = toy("ppo", "Cue", act="box")
    np.savez("d.npz", observations=[0, 1], actions=[-0.5, 0.5])
    saved_run("bc", "clone", **task, demos="d.npz", num_updates=600, learning_rate=0.02)
    # Noise costs about 0.4σ a step, which must stay below a tenth of 1 + shift.
    for name, shift, log_std in [("sturdy", 0, -2), ("fragile", -0.875, -4)]:
        settings = short("ppo", **toy("ppo", "Paid", act="box", shift=shift), run_dir=name)
        tool("ppo", *flags(settings), "--init-from", "clone")
        chosen = Run.open(name).config["warm_start"]
        assert chosen["log_std"] == [log_std]
        assert chosen["rate_factor"] == pytest.approx(np.exp(log_std + 2))


@pytest.mark.parametrize("name", FIVE + CLONING)
def test_every_script_starts_from_a_run_of_its_own_kind(name):
    first = vector(load_policy(saved_run(name, "first"))[0])
    tool(name, *flags(short(name, seed=2, learning_rate=1e-6, init_from="first", run_dir="run")))
    moved = (vector(load_policy("run")[0]) - first).abs().max()
    assert 0 < moved < 1e-3


def test_a_warm_start_that_does_not_fit_is_refused():
    saved_run("a2c_gae", env_id="Pendulum-v1")
    assert "does not fit" in one_line(tool, "ppo", "--init-from", "run")
    assert "does not fit" in one_line(tool, "sac", "--init-from", "run")
    assert "squashes" in one_line(tool, "bc", "--env-id", "Pendulum-v1", "--init-from", "run")
    assert not Path("runs").exists()


def test_events_are_written_into_the_run_folder():
    tool("ppo", *flags(short("ppo", run_dir="run")), "--tensorboard")
    events = EventAccumulator("run/events").Reload().Scalars("kl")
    assert [event.step for event in events] == Run.open("run").metrics().step.tolist()


@pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX limit on file sizes")
@pytest.mark.parametrize(("limit", "file"), [(10_000, "script.txt"), (100_000, "checkpoint.pt")])
def test_a_full_disk_gives_one_line_and_leaves_whole_files(limit, file):
    import resource

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    words = [sys.executable, "-B", "-m", "tools", "ppo", "--resume", "--run-dir", "run"]
    error = start(words, preexec_fn=fill_the_disk).communicate()[1]
    assert error.startswith(f"cannot write {Path('run', file)}") and error.count("\n") == 1
    assert not list(Path("run").glob("*partial*"))
    assert (
        file == "script.txt"
        or json.loads(Path("run/config.json").read_text())
        and load_policy("run")
    )
