"""Time commands as a user calls them, on a small and a large case."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tools import RunError
from tools.scripts import script_path

from . import ROOT
from .table import Row, write_table

PONG = "--env-id ale_py:PongNoFrameskip-v4 --wrappers tools.wrappers:Atari --eval-episodes 1"
MINATAR = "--env-id tools.wrappers:MinAtar/Breakout-v1"
RESUMABLE = "tools dqn --learning-starts {0} --total-timesteps {1} --run-dir killed{0} --resume"

# Each command, what its size counts, and a small and a large size.
type Case = tuple[str, str, int, int]
TOOLS: list[Case] = [
    ("tools eval run --episodes {}", "episodes", 10, 2000),
    ("tools record run --episodes {0} --out record{0}.npz", "episodes", 10, 2000),
    ("tools play run --episodes {} --out film.mp4", "episodes", 1, 10),
    ("tools convert theirs{0}.npz --out demos{0}.npz", "steps", 1000, 1_000_000),
    ("bc --env-id Pendulum-v1 --demos demos{}.npz", "steps", 1000, 1_000_000),
    ("flow_bc --chunk-size 8 --demos demos{}.npz", "steps", 1000, 1_000_000),
    ("tools plot copies{}", "runs", 3, 1000),
    ("tools sweep ppo --set total-timesteps 2048 --workers 1 --seeds {1}", "runs", 2, 20),
    ("tools export width{0} --out width{0}.onnx", "units wide", 64, 2048),
    (RESUMABLE, "steps stored", 1000, 1_000_000),
]
SCRIPTS: list[Case] = [
    ("reinforce --total-timesteps {}", "steps", 30_000, 300_000),
    ("td_prediction --total-timesteps {}", "steps", 50_000, 500_000),
    ("q_learning --total-timesteps {}", "steps", 50_000, 500_000),
    ("online_actor_critic --total-timesteps {}", "steps", 5000, 50_000),
    ("off_policy_pg --total-timesteps {}", "steps", 30_000, 300_000),
    ("autoregressive_bc --num-updates {}", "updates", 1000, 10_000),
    ("history_bc --num-updates {}", "updates", 300, 3000),
    ("goal_bc --num-updates {}", "updates", 1000, 10_000),
    (f"ppo {MINATAR} --total-timesteps {{}}", "steps", 5000, 50_000),
    (f"dqn {PONG} --total-timesteps {{}}", "steps", 1500, 15_000),
    ("ppo --vectorization sync --num-envs {}", "environments", 2, 32),
    ("ppo --vectorization async --num-envs {}", "environments", 2, 32),
]


def start(command: str, folder: Path) -> subprocess.Popen:
    """A script starts from its file, as in the manual, and a tool through `python -m tools`."""
    name, *flags = command.split()
    program = ["-m", name] if name == "tools" else [str(script_path(name))]
    words, env = [sys.executable, *program, *flags], os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(words, cwd=folder, env=env, stdout=subprocess.DEVNULL)


def timed(command: str, folder: Path) -> float:
    began = time.perf_counter()
    if start(command, folder).wait():
        raise RunError(f"this command failed: {command}")
    return time.perf_counter() - began


def spell(command: str, size: int) -> str:
    """The command at a size. A sweep has that many seeds, and a resumed run 10,000 steps to go."""
    seeds = " ".join(map(str, range(size, 2 * size))) if "sweep" in command else ""
    return command.format(size, size + 10_000 if command == RESUMABLE else seeds)


def kill_at_checkpoint(size: int, folder: Path) -> None:
    process = start(spell(RESUMABLE, size), folder)
    while process.poll() is None and not (folder / f"killed{size}/checkpoint.pt").exists():
        time.sleep(0.01)
    process.kill()
    process.wait()


def prepare(folder: Path) -> None:
    """Runs, copies of one, and random demonstrations in Diffusion Policy's layout."""
    timed("ppo --env-id Pendulum-v1 --run-dir run", folder)
    for width in (64, 2048):
        timed(f"ppo --hidden {width} {width} --total-timesteps 1024 --run-dir width{width}", folder)
    for count in (3, 1000):
        for i in range(count):
            shutil.copytree(folder / "run", folder / f"copies{count}/{i}")
    for steps in (1000, 1_000_000):
        kill_at_checkpoint(steps, folder)
        rows, ends = np.random.default_rng(0).normal(size=(steps, 4)), range(200, steps + 1, 200)
        path = folder / f"theirs{steps}.npz"
        np.savez(path, state=rows[:, :3], action=rows[:, 3:], episode_ends=ends)


def measure(cases: list[Case], folder: Path) -> Iterator[Row]:
    for command, unit, *sizes in cases:
        row: Row = {"command": re.sub(r"\{\d?\}", "N", command)}
        for title, size in zip(["small", "large"], sizes):
            seconds = timed(spell(command, size), folder)
            row |= {title: f"{size:,} {unit}", f"seconds, {title}": seconds}
        yield row


@dataclass
class Commands:
    """Time the tools, and the scripts that have no peer. It needs the extra `games`."""

    out: Path = Path("runs/speed.md")  # the tables are added to this file

    def run(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            prepare(Path(folder))
            write_table(self.out, "Seconds for a tool", measure(TOOLS, Path(folder)))
            write_table(self.out, "Seconds for a script", measure(SCRIPTS, Path(folder)))
