"""Time the tools as a user calls them, on a small and a large case."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import ROOT
from .table import Row, write_table

# Each command, what its size counts, and a small and a large size.
CASES = [
    ("tools eval run --episodes {}", "episodes", 10, 2000),
    ("tools record run --episodes {0} --out record{0}.npz", "episodes", 10, 2000),
    ("tools play run --episodes {} --out film.mp4", "episodes", 1, 10),
    ("tools convert theirs{0}.npz --out demos{0}.npz", "steps", 1000, 1_000_000),
    ("bc --env-id Pendulum-v1 --demos demos{}.npz", "steps", 1000, 1_000_000),
    ("flow_bc --chunk-size 8 --demos demos{}.npz", "steps", 1000, 1_000_000),
    ("tools plot copies{}", "runs", 3, 1000),
    ("tools sweep ppo --set total-timesteps 2048 --workers 1 --seeds {1}", "runs", 2, 20),
]


def timed(command: str, folder: Path) -> float:
    start = time.perf_counter()
    words, env = [sys.executable, "-m", *command.split()], os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(words, cwd=folder, env=env, capture_output=True, check=True)
    return time.perf_counter() - start


def prepare(folder: Path) -> None:
    """A run on Pendulum, copies of it, and random demonstrations in Diffusion Policy's layout."""
    timed("ppo --env-id Pendulum-v1 --run-dir run", folder)
    for count in (3, 1000):
        for i in range(count):
            shutil.copytree(folder / "run", folder / f"copies{count}/{i}")
    for steps in (1000, 1_000_000):
        rows, ends = np.random.default_rng(0).normal(size=(steps, 4)), range(200, steps + 1, 200)
        path = folder / f"theirs{steps}.npz"
        np.savez(path, state=rows[:, :3], action=rows[:, 3:], episode_ends=ends)


def measure(folder: Path) -> Iterator[Row]:
    for command, unit, *sizes in CASES:
        row: Row = {"command": command.removeprefix("tools ").split()[0]}
        for title, size in zip(["small", "large"], sizes):
            seeds = " ".join(map(str, range(size, 2 * size))) if "sweep" in command else ""
            seconds = timed(command.format(size, seeds), folder)
            row |= {title: f"{size:,} {unit}", f"seconds, {title}": seconds}
        yield row


@dataclass
class Commands:
    """Time the tools, and cloning from a file, through the command line."""

    out: Path = Path("runs/speed.md")  # the table is added to this file

    def run(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            prepare(Path(folder))
            write_table(self.out, "Seconds for a command", measure(Path(folder)))
