"""What the test files share: the lists of scripts, and ways to run them."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tools import cli
from tools.scripts import SCRIPTS, load_script, script_path

ROOT = Path(__file__).parent.parent
FIVE = ["reinforce", "a2c_gae", "ppo", "dqn", "sac"]
RL = [*FIVE, "online_actor_critic", "off_policy_pg"]
CLONING = ["bc", "dagger", "flow_bc"]
TABULAR = ["q_learning", "td_prediction"]
ALL = list(SCRIPTS)
CONTINUOUS = ["sac", "flow_bc", "autoregressive_bc", "goal_bc"]

# Settings that make each script's run a short one.
SHORT = {
    "bc": dict(demo_episodes=2, num_updates=200),
    "dagger": dict(demo_episodes=1, rounds=2, num_envs=2, updates_per_round=20),
    "flow_bc": dict(demo_episodes=2, num_updates=200),
    "reinforce": dict(total_timesteps=1000),
    "a2c_gae": dict(total_timesteps=1100),
    "ppo": dict(total_timesteps=1100, num_steps=32, update_epochs=2),
    "dqn": dict(total_timesteps=1100, learning_starts=100, train_frequency=32),
    "sac": dict(total_timesteps=600, learning_starts=100, train_frequency=16),
    "td_prediction": dict(total_timesteps=1000),
    "q_learning": dict(total_timesteps=1100, env_kwargs='{"max_episode_steps": 200}'),
    "online_actor_critic": dict(total_timesteps=600),
    "off_policy_pg": dict(total_timesteps=1000),
    "autoregressive_bc": dict(num_updates=200),
    "history_bc": dict(num_updates=40),
    "goal_bc": dict(num_updates=200),
}


def short(name, **settings):
    return {**SHORT[name], **({} if name == "td_prediction" else {"eval_episodes": 3}), **settings}


def toy(name, kind, **options):
    """The settings that put a script on a toy, with a kind of action that it takes."""
    if name == "q_learning":
        options.setdefault("obs", "discrete")
    options.setdefault("act", "box" if name in CONTINUOUS else "discrete")
    expert = {"expert": "toys:leftward"} if name in CLONING else {}
    return dict(env_id="toys:Toy-v0", env_kwargs=json.dumps({"kind": kind, **options}), **expert)


def reports(name, **settings):
    """The script's `train`, and its Args."""
    script = load_script(name)
    args = script.Args(**settings)
    return script.train(args, *(script.goal_demos(args) if name == "goal_bc" else ())), args


def trained(name, **settings):
    """The final policy, every row of metrics, and the Args."""
    generator, args = reports(name, **settings)
    policies, rows = zip(*generator)
    return policies[-1], rows, args


def score(name, **settings):
    policy, _, args = trained(name, **settings)
    script = load_script(name)
    return (script.reach if name == "goal_bc" else script.evaluate)(policy, args).mean()


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def edited_copy(name, file, *replacements):
    """A user's copy of a script, with each old passage replaced by the new one that follows it."""
    source = script_path(name).read_text(encoding="utf-8")
    for old, new in zip(replacements[::2], replacements[1::2]):
        assert old in source
        source = source.replace(old, new)
    Path(file).write_text(source, encoding="utf-8")
    return file


def saved_run(name, folder="run", **settings):
    script = load_script(name)
    script.main(script.Args(**{**short(name), **settings}, run_dir=str(folder)))
    return Path(folder)


def vector(policy):
    """A copy of a network's parameters, or of a table."""
    if isinstance(policy, np.ndarray):
        return torch.tensor(policy).flatten()
    return torch.nn.utils.parameters_to_vector(policy.parameters()).detach()


def flags(settings):
    words = []
    for key, value in settings.items():
        flag = ("no-" if value is False else "") + key.replace("_", "-")
        values = value if isinstance(value, tuple) else [] if isinstance(value, bool) else [value]
        words += [f"--{flag}", *map(str, values)]
    return words


def command(name, **settings):
    return [sys.executable, str(script_path(name)), *flags(settings)]


def as_main(function, words):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with (
            mock.patch("sys.argv", ["program", *map(str, words)]),
            mock.patch("sys.path", [*sys.path]),
        ):
            function()
    finally:
        signal.signal(signal.SIGTERM, handler)


def tool(*words):
    as_main(cli.main, words)


def one_line(call, *words):
    """The message of a command that must exit with one line and no traceback."""
    with pytest.raises(SystemExit) as stop:
        call(*words)
    assert isinstance(stop.value.code, str) and "\n" not in stop.value.code
    return stop.value.code


def refusal(name, **settings):
    def script():
        runpy.run_path(str(script_path(name)), run_name="__main__")

    return one_line(as_main, script, flags(settings))


def start(words, **options):
    """A process that can import the toys and the tools."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(words, env=env, **pipes, **options)


def hear_ctrl_c():
    """For `preexec_fn`. A shell's background jobs ignore Ctrl-C, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Trap:
    """Unpickling it creates the file `sprung`."""

    def __reduce__(self):
        return open, ("sprung", "w")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
