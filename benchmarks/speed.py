"""Run us and the peers in turn, and print the tables."""

import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, Literal, get_args

from tools import RunError
from tools.runs import Run
from tools.scripts import script_path

from . import ROOT
from .cases import (
    CARTPOLE,
    CHEETAH,
    EQUAL_PONG,
    OURS,
    PENDULUM,
    UNTUNED,
    ZOO,
    ZOO_ATARI,
    Settings,
    equal_settings,
    in_peer_terms,
)
from .race import race
from .table import Row, write_table
from .trial import PONG, SOLVED

NAMES = {"sb3": "SB3", "sbx": "SBX", "imitation": "imitation"}
Measure = Literal["whole", "threshold", "rate", "defaults", "growth", "pong", "pong_zoo"]


def peers_of(algorithm: str) -> list[str]:
    return {"a2c_gae": ["sb3"], "bc": ["imitation"], "dagger": ["imitation"]}.get(
        algorithm, ["sb3", "sbx"]
    )


@dataclass
class Speed:
    """Compare with Stable-Baselines3, SBX and imitation, on one core of a Linux machine."""

    peers: Path = Path(".venv-peers")  # holds the environments that `make peers` creates
    measures: tuple[Measure, ...] = get_args(Measure)  # which to take
    only: tuple[str, ...] = ()  # scripts to compare; by default all
    widths: tuple[int, ...] = (64, 256)  # of the networks, for the steps per second
    tasks: tuple[str, ...] = (CARTPOLE, PENDULUM, CHEETAH)  # for the steps per second
    bfloat16: bool = False  # also time --bfloat16, which needs a CPU with those instructions
    seeds: int = 10  # for the time to the threshold
    minutes: float = 44  # what SB3 gets for Pong, which is about as long as our DQN takes
    core: int = 0  # the one that everything runs on
    out: Path = Path("runs/speed.md")  # the tables are added to this file

    def run(self) -> None:
        os.sched_setaffinity(0, {self.core})
        for measure in self.measures:
            method = getattr(self, measure)
            write_table(self.out, method.__doc__, method())

    def among(self, cases: Any) -> list[Any]:
        return [case for case in cases if not self.only or case[0] in self.only]

    def command(
        self, library: str, case: Any, settings: Settings, measure: str = "rate", seeds: int = 1
    ) -> list[str]:
        folder = self.peers.resolve() / ("imitation" if library == "imitation" else "sb3")
        python = sys.executable if library == "chalkrl" else folder / "bin/python"
        if not Path(python).exists():
            raise RunError(f"{python} is missing: run `make peers`")
        job = dict(library=library, algorithm=case[0], env_id=case[1], settings=settings)
        job |= dict(measure=measure, minutes=self.minutes, seeds=list(range(1, seeds + 1)))
        return [str(python), "-m", "benchmarks.trial", json.dumps(job)]

    def trial(
        self, library: str, case: Any, settings: Settings, measure: str, seeds: int = 1
    ) -> Any:
        """The median over seeds."""
        command = self.command(library, case, settings, measure, seeds)
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stderr}")
        return median(json.loads(done.stdout.splitlines()[-1]))

    def whole(self) -> Iterator[Row]:
        """Seconds for the whole command, and the final return"""
        for case in self.among(key for key in ZOO if key != ("ppo", PENDULUM)):
            ours, results = [], []
            for seed in "123":
                with tempfile.TemporaryDirectory() as folder:
                    command = [sys.executable, str(script_path(case[0])), "--seed", seed]
                    start = time.perf_counter()
                    subprocess.run([*command, "--run-dir", folder], capture_output=True, check=True)
                    ours.append(time.perf_counter() - start)
                    results.append(Run.open(folder).summary()["eval_return"])
            row = {"script": case[0], "ours": f"{median(ours):.1f} ({median(results):.0f})"}
            solved = []
            for peer in peers_of(case[0]):
                start = time.perf_counter()
                result = self.trial(peer, case, ZOO[case], "return")
                seconds = time.perf_counter() - start
                row[NAMES[peer]] = f"{seconds:.1f} ({result:.0f})"
                solved += [seconds] if result >= SOLVED[case[1]] else []
            yield {**row, "lead": f"{min(solved) / median(ours):.1f}×" if solved else "none solved"}

    def threshold(self) -> Iterator[Row]:
        """Seconds of training to the threshold"""
        for case in self.among(ZOO):
            ours = self.trial("chalkrl", case, OURS[case], "threshold", self.seeds)
            like_ours = in_peer_terms(case[0], OURS[case])
            like_ours["normalize"] = case[0] in ("ppo", "a2c_gae")
            row: Row = {"script": case[0], "task": case[1], "ours": ours}
            for title, settings in [("Zoo", ZOO[case]), ("our settings", like_ours)]:
                times = {}
                for peer in peers_of(case[0]):
                    seconds = self.trial(peer, case, settings, "threshold", self.seeds)
                    times[f"{NAMES[peer]}, {title}"] = seconds
                best = min(times.values())
                row |= {**times, f"lead, {title}": f"{best / ours:.1f}×" if best < math.inf else ""}
            yield row

    def rate(self) -> Iterator[Row]:
        """Steps per second at equal settings"""
        tasks = {"dqn": [CARTPOLE], "sac": [PENDULUM, CHEETAH]}
        scripts = "ppo", "a2c_gae", "dqn", "sac", "bc", "dagger"
        cases = [(s, task) for s in scripts for task in tasks.get(s, [CARTPOLE, CHEETAH])]
        for case, width in itertools.product(self.among(cases), self.widths):
            if case[1] in self.tasks:
                yield {"script": case[0], "task": case[1], "width": width} | self.rates(case, width)

    def rates(self, case: Any, width: int) -> Row:
        settings = equal_settings(case[0], case[1], width)
        ways: dict[str, Settings] = {"ours": {}, "ours, compiled": {"compile": True}}
        if self.bfloat16:
            ways["ours, bfloat16"] = {"compile": True, "bfloat16": True}
        ours = {name: self.command("chalkrl", case, settings | way) for name, way in ways.items()}
        like_ours = in_peer_terms(case[0], settings)
        theirs = {NAMES[peer]: self.command(peer, case, like_ours) for peer in peers_of(case[0])}
        with tempfile.TemporaryDirectory() as empty:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
            first = race({"first": ours["ours, compiled"]}, seconds=0)["first"]
            paces = race(ours | theirs, seconds=5)
        row: Row = {name: pace.rate for name, pace in paces.items()}
        best = max(row[name] for name in theirs)
        row |= {name.replace("ours", "lead"): f"{row[name] / best:.2f}×" for name in ours}
        plain, compiled = paces["ours"], paces["ours, compiled"]
        cost, saved = first.start - plain.start, 1 / plain.rate - 1 / compiled.rate
        row |= {"compiling, s": cost, "from the cache, s": compiled.start - plain.start}
        return row | {"pays from step": cost / saved if saved > 0 else math.inf}

    def defaults(self) -> Iterator[Row]:
        """Returns with every library's defaults, at a short budget and at a long one"""
        for case in self.among(UNTUNED):
            for steps in case[2:]:
                ours = self.trial("chalkrl", case, {"total_timesteps": steps}, "return", seeds=3)
                theirs = self.trial("sb3", case, {"steps": steps}, "return", seeds=3)
                yield dict(script=case[0], task=case[1], steps=steps, ours=ours, SB3=theirs)

    def growth(self) -> Iterator[Row]:
        """Seconds and peak MiB as the steps grow tenfold"""
        cases = [("ppo", CARTPOLE, 50_000), ("a2c_gae", CARTPOLE, 50_000)]
        cases += [("dqn", CARTPOLE, 15_000), ("sac", PENDULUM, 5000)]
        for case in self.among(cases):
            row: Row = {"script": case[0], "steps": case[2]}
            for factor in (1, 10):
                steps = {"total_timesteps": factor * case[2]}
                seconds, memory = self.trial("chalkrl", case, steps, "cost")
                row |= {f"seconds, {factor}×": seconds, f"MiB, {factor}×": memory}
            like_ours = in_peer_terms(case[0], {"total_timesteps": case[2]})
            yield {**row, "SB3's MiB, 1×": self.trial("sb3", case, like_ours, "cost")[1]}

    def pong(self) -> Iterator[Row]:
        """Steps per second on Pong, at equal settings"""
        for case in self.among((name, PONG) for name in EQUAL_PONG):
            settings = EQUAL_PONG[case[0]] | dict(hidden=[256], total_timesteps=10**7)
            wrapped = settings | {"wrappers": ["tools.wrappers:Atari"]}
            commands = {
                "ours": self.command("chalkrl", case, wrapped),
                "SB3": self.command("sb3", case, in_peer_terms(case[0], settings)),
            }
            ours, theirs = (pace.rate for pace in race(commands, seconds=30).values())
            yield dict(script=case[0], ours=ours, SB3=theirs, lead=f"{ours / theirs:.1f}×")

    def pong_zoo(self) -> Iterator[Row]:
        """SB3's return on Pong with RL Zoo's settings, after as long as our recipes take"""
        for case in self.among((name, PONG) for name in ZOO_ATARI):
            steps, score = self.trial("sb3", case, ZOO_ATARI[case[0]], "deadline")
            yield dict(script=case[0], minutes=self.minutes, steps=steps, score=score)
