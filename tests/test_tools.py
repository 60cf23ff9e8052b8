"""eval, record, play, plot and copy, through the command line."""

import json
import re
import shutil
import sys
import threading
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from support import ALL, FIVE, one_line, saved_run, score, tool, toy, wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bc
from tools import plot, stats
from tools.policies import load_policy
from tools.runs import Run, find_runs, group_runs
from tools.scripts import script_path

STORED = Path(__file__).parent / "format1"


def printed_return(capsys):
    return float(re.findall(r"return (-?[\d.]+)", capsys.readouterr().out)[-1])


@pytest.mark.parametrize("name", [name for name in ALL if name != "td_prediction"])
def test_every_policy_can_be_scored_and_recorded(name, capsys):
    run = saved_run(name, "my rün")
    tool("eval", run, "--episodes", 3, "--seed", 1)  # the same episodes as the run's own
    expected = Run.open(run).summary()["eval_return"]
    assert printed_return(capsys) == pytest.approx(expected, rel=1e-4)
    tool("record", run, "--out", "my démos.npz", "--episodes", 2, "--no-greedy")
    demos = bc.load_demos("my démos.npz", bc.make_env(load_policy(run)[1]))
    assert demos.end.sum() == 2 and demos.end[-1]


def test_recordings_hold_whole_transitions_and_overwrite_nothing(capsys):
    run = saved_run("sac", **toy("sac", "Walk", reuse=True))
    tool("record", run, "--out", "d.npz", "--episodes", 130)
    d = dict(np.load("d.npz"))
    after = np.roll(d["observations"], -1)
    after[d["timeouts"]] = d["final_observations"]
    assert after == pytest.approx(d["observations"] + d["actions"] - 0.3, abs=1e-5)
    assert d["rewards"] == pytest.approx(-abs(after[:, 0])) and not d["terminals"].any()
    assert len(np.unique(d["observations"][::5])) == 130
    assert printed_return(capsys) == pytest.approx(d["rewards"].sum() / 130, rel=1e-4)
    assert "exists" in one_line(tool, "record", run, "--out", "d.npz")


@pytest.mark.parametrize("name", FIVE)
def test_a_trained_run_teaches_bc_and_dagger(name):
    task = toy(name, "Cue", obs="far", act="offset" if name == "dqn" else "skewed")
    teacher = Run.open(saved_run(name, **task, learning_rate=0.01, eval_episodes=100))
    tool("record", teacher.folder, "--out", "d.npz")
    pupils = (
        score("bc", **task, demos="d.npz", num_updates=200),
        score("dagger", **task, expert="run", rounds=2, updates_per_round=100),
    )
    assert pupils == pytest.approx([teacher.summary()["eval_return"]] * 2, abs=0.01)


def test_a_stored_run_and_stored_demonstrations_of_format_1_open(capsys):
    tool("eval", STORED / "run", "--episodes", 5)
    assert printed_return(capsys) == 500
    tool("plot", STORED / "run")
    demos = bc.load_demos(str(STORED / "demos.npz"), gym.make("CartPole-v1"))
    assert (bc.load_run(STORED / "run", gym.make("CartPole-v1"))(demos.obs) == demos.action).all()


def test_bad_run_folders_are_named():
    assert "nowhere" in one_line(tool, "eval", "nowhere")
    assert "not a policy" in one_line(tool, "eval", saved_run("td_prediction", "values"))
    run = saved_run("ppo")
    assert "--episodes" in one_line(tool, "eval", run, "--episodes", 0)
    assert "--goal" in one_line(tool, "eval", run, "--goal", 1)
    assert "does not fit" in one_line(tool, "eval", run, "--env-id", "Acrobot-v1")
    for content in (b"", b"junk"):
        (run / "policy.pt").write_bytes(content)
        assert "policy.pt" in one_line(tool, "eval", run)
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps({**config, "format": 3}))
    assert "format 3" in one_line(tool, "eval", run)
    (run / "config.json").write_text("{")
    assert "config.json" in one_line(tool, "eval", run)


@pytest.mark.parametrize("namesake", [False, True])
def test_a_run_folder_cannot_run_its_own_code(namesake, tmp_path_factory, monkeypatch):
    if namesake:  # An empty folder of the same name comes first on the path, and does not hide it.
        (elsewhere := tmp_path_factory.mktemp("elsewhere")).joinpath("run").mkdir()
        monkeypatch.setattr(sys, "path", [str(elsewhere), *sys.path, str(Path.cwd())])
    run = saved_run("ppo")
    (run / "trap.py").write_text("open('sprung', 'w')")
    config = (run / "config.json").read_text()
    (run / "config.json").write_text(config.replace("CartPole", "run.trap:CartPole"))
    assert "--env-id" in one_line(tool, "eval", run) and not Path("sprung").exists()


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_a_film_needs_no_display(suffix, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    tool("play", saved_run("sac", env_kwargs='{"max_episode_steps": 9}'), "--out", f"é .{suffix}")
    frames = imageio.mimread(f"é .{suffix}")
    assert len(frames) == 9 and (frames[0] != frames[-1]).any()


def test_the_window_plays_each_episode(monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    tool("play", saved_run("ppo", env_kwargs='{"max_episode_steps": 3}'), "--episodes", 2)
    assert capsys.readouterr().out.endswith("episode 1: return 3\nepisode 2: return 3\n")
    assert "render" in one_line(tool, "play", saved_run("goal_bc", "plane"), "--out", "a.gif")
    assert ".gif" in one_line(tool, "play", "run", "--out", "a.txt")
    assert {path.name for path in Path().iterdir()} == {"run", "plane"}


def fake_run(folder, rows, finished=True, script="ppo", **args):
    Path(folder).mkdir(parents=True)
    Path(folder, "metrics.csv").write_text(rows)
    Path(folder, "config.json").write_text(json.dumps(dict(script=script, format=1, args=args)))
    if finished:
        Path(folder, "summary.json").write_text("{}")


def test_runs_are_grouped_by_what_differs_and_unfinished_ones_are_drawn():
    head = "step,return,seconds\n"
    fake_run("r/a", head + "1,0,1\n2,nan,2\n3,4,3\n", seed=1, gamma=0.9, hidden=[8])
    fake_run("r/b", head + "1,2,1\n2,3,2\n3,9", False, seed=2, gamma=0.9, hidden=[8])
    fake_run("r/c", "", False, seed=1, gamma="$_^{", hidden=[8])
    fake_run("r/d", head + "1,5,1\n", script="dqn", seed=1, gamma=0.5)
    groups = group_runs(find_runs([Path("r"), Path("r/a")]))
    assert [*groups] == ["ppo, gamma=0.9", "ppo, gamma=$_^{", "dqn"]
    grid, rows = plot.curves(groups["ppo, gamma=0.9"], "return", "step", points=3)
    np.testing.assert_equal([grid, *rows], [[1, 2, 3], [0, 2, 4], [2, 3, np.nan]])
    tool("plot", "r", "--x", "seconds", "--out", "new folder/é.png")
    assert imageio.imread("new folder/é.png").std() > 0
    assert "return" in one_line(tool, "plot", "r", "--metric", "nothing")
    assert "no run" in one_line(tool, "plot", "new folder")


def test_a_finished_run_counts_to_its_end_even_if_its_last_episode_is_still_going():
    head = "step,return,seconds\n"
    fake_run("r/a", head + "1,9,1\n2,nan,2\n3,nan,3\n", seed=1)
    fake_run("r/b", head + "1,2,1\n2,8,2\n3,2,3\n", seed=2)
    runs = find_runs([Path("r")])
    assert plot.curves(runs, "return", "step", points=3)[1].tolist() == [[9, 9, 9], [2, 8, 2]]
    assert plot.curves(runs, "return", "step", points=3, smooth=1)[1][1].tolist() == [4, 4, 4]


def test_one_figure_has_several_metrics_the_users_labels_and_a_level_line(capsys):
    fake_run("clone", "step,loss,seconds\n1,2,1\n2,1,2\n", script="bc")
    Path("clone/summary.json").write_text('{"eval_return": 7}')
    fake_run("rounds", "step,return,loss,kl,seconds\n1,3,2,0,1\n2,9,1,0,2\n", script="dagger")
    canvas = plot.plot_runs("clone", "rounds", metrics=["return", "loss", "kl"], labels=["$A", "B"])
    level, curve = canvas.axes[0].lines
    assert [*level.get_ydata()] == [7, 7] and curve.get_ydata()[-1] == 9
    assert [text.get_text() for text in canvas.legends[0].texts] == ["$A (n=1)", "B (n=1)"]
    assert level.get_color() == canvas.axes[1].lines[0].get_color()
    assert capsys.readouterr().err == "left out 1 of $A (n=1), which have no kl\n"
    assert "bc; dagger" in one_line(tool, "plot", ".", "--labels", "a", "b", "c")


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return [(e.step, e.value) for tag in events.Tags()["scalars"] for e in events.Scalars(tag)]


def test_tensorboard_events_follow_a_live_run_and_are_not_repeated():
    fake_run("r/a", "step,return,seconds\n1,5,1\n2,", finished=False)

    def finish():
        wait_until(lambda: Path("tb/r/a").exists() and scalars("tb/r/a"))
        with open("r/a/metrics.csv", "a") as file:
            file.write("nan,2\n3,7,3\n")
        Path("r/a/summary.json").write_text("{}")

    threading.Thread(target=finish).start()
    tool("plot", "r", "--tensorboard", "tb", "--follow")
    assert scalars("tb/r/a") == [(1, 5), (3, 7)]
    tool("plot", "r", "--tensorboard", "tb")
    assert scalars("tb/r/a") == [(1, 5), (3, 7)]


def test_the_intervals_have_their_known_values():
    assert stats.mean_interval([1, 2, 3]) == pytest.approx([2, 2 - 2.4841, 2 + 2.4841], abs=1e-3)
    assert stats.iqm_interval([-900, 0, 1, 2, 3, 6, 7, 900])[0] == 3
    _, low, high = stats.iqm_interval(torch.linspace(0, 1, 300))
    assert [low, high] == pytest.approx([0.454, 0.546], abs=0.005)  # 1.96·√(1/6/300) either way


def test_a_missing_library_is_named_with_its_install_command(monkeypatch):
    fake_run("r", "step,return,seconds\n1,5,1\n")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in one_line(tool, "plot", "r")


def test_copy_never_overwrites():
    tool("copy", "goal_bc")
    assert Path("goal_bc.py").read_bytes() == script_path("goal_bc").read_bytes()
    shutil.move("goal_bc.py", "ppo.py")
    assert "exists" in one_line(tool, "copy", "ppo") and b"Goal" in Path("ppo.py").read_bytes()
    assert "reinforce" in one_line(tool, "copy", "trpo")
