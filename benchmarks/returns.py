"""Run the recipes on several seeds, and compare their median with each target."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from string import Template
from typing import NamedTuple

import numpy as np

from tools import RunError
from tools.convert import convert
from tools.figures import figure
from tools.jobs import Job, plan, run_jobs
from tools.plot import draw_runs
from tools.policies import load_policy
from tools.runs import Run
from tools.scripts import load_script
from tools.stages import episodes_of
from tools.training import parse

from . import ROOT
from .table import Row, write_table


class Recipe(NamedTuple):
    name: str
    target: str
    command: str


def read_recipes() -> list[Recipe]:
    """Each command of recipes.txt follows a line `## name: target`."""
    text = (ROOT / "benchmarks/recipes.txt").read_text(encoding="utf-8").replace("\\\n", " ")
    blocks = (block.splitlines() for block in text.split("\n## ")[1:])
    return [Recipe(*lines[0].partition(": ")[::2], lines[1]) for lines in blocks]


def score(run: Run) -> float:
    """The run's own evaluation, except that Push-T is scored by each episode's best reward."""
    if "PushT" not in run.args["env_id"]:
        return run.summary()["eval_return"]
    episodes = episodes_of(*load_policy(run.folder, eval_episodes=100), greedy=True)
    return float(np.mean([np.max(np.asarray(episode.rewards)) for episode in episodes]))


@dataclass
class Returns:
    """Train the recipes of benchmarks/recipes.txt. Finished runs are kept, and others resume."""

    only: tuple[str, ...] = ()  # beginnings of recipes' names, such as ppo or sac-pendulum
    data: Path | None = None  # the folder of demonstrations; without it, those recipes are skipped
    seeds: tuple[int, ...] = (1, 2, 3)  # to take the median of
    workers: int = 1  # runs to train at once
    out: Path = Path("runs/recipes")  # for the runs, the table and the curves

    def run(self) -> None:
        recipes = [r for r in read_recipes() if r.name.startswith(self.only or "")]
        recipes = [r for r in recipes if self.data or "$" not in r.command]
        if self.data:
            for name in ("cartpole_imitation.npz", "pusht_demos.npz"):
                if not (self.out / name).exists():
                    convert(str(self.data / name), self.out / name)
        os.environ["BENCHMARK_DATA"] = str(Path(self.data or ".").resolve())
        jobs = {recipe: self.jobs(recipe) for recipe in recipes}
        if run_jobs([job for group in jobs.values() for job in group], self.workers):
            raise RunError("some runs failed; the same command tries them again")
        runs = {recipe: [Run.open(job.folder) for job in group] for recipe, group in jobs.items()}
        write_table(self.out / "returns.md", "Returns", (row(*each) for each in runs.items()))
        curves = {r: group for r, group in runs.items() if "total_timesteps" in group[0].args}
        draw(self.out / "returns.png", curves)

    def jobs(self, recipe: Recipe) -> list[Job]:
        """As in a sweep, an edit of the recipe or of its script leads to new runs."""
        paths = {"DATA": Path(self.data or ".").resolve(), "OUT": self.out.resolve()}
        _, file, *words = (Template(word).substitute(paths) for word in shlex.split(recipe.command))
        script = load_script(Path(file).stem)
        args, options = parse(script, words, recipe.name)
        return plan(script, vars(args) | options.recorded(), self.seeds, self.out / recipe.name)


def row(recipe: Recipe, runs: list[Run]) -> Row:
    scores = [score(run) for run in runs]
    return {
        "recipe": recipe.name,
        "steps": runs[0].summary()["steps"],
        "target": recipe.target,
        "median": median(scores),
        "lowest": min(scores),
        "highest": max(scores),
        "seconds": median(run.summary()["train_seconds"] for run in runs),
    }


def draw(out: Path, runs: dict[Recipe, list[Run]]) -> None:
    if not runs:
        return
    with figure(out, size=(11, 2.2 * -(-len(runs) // 4))) as whole:
        canvas = whole.figure
        whole.remove()
        for i, (recipe, group) in enumerate(runs.items(), start=1):
            axes = canvas.add_subplot(-(-len(runs) // 4), 4, i)
            draw_runs(axes, {recipe.name: group}, "return")
            axes.axhline(float(recipe.target), color="black", linestyle=":", linewidth=1)
            axes.set_title(recipe.name, fontsize=10)
            axes.ticklabel_format(axis="x", scilimits=(0, 3))
