"""Score a policy now and then while it trains, and keep the best one."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .runs import Run


class Curve:
    """The `eval_return` of one run. Its best policy is a run folder of its own, named best."""

    def __init__(self, script: Any, args: Any, every: int, episodes: int) -> None:
        self.script, self.args, self.every, self.episodes = script, args, every, episodes
        self.passed, self.best = 0, -math.inf

    def take_up(self, folder: Path, step: int) -> None:
        """Go on from a checkpoint."""
        self.passed = step // self.every
        if (folder / "best/summary.json").exists():
            self.best = Run.open(folder / "best").summary()["eval_return"]

    def measure(self, policy: Any, step: int, judge: Callable) -> dict[str, float]:
        """The score, if one is due. Training's environments and random numbers are untouched."""
        if step // self.every == self.passed:
            return {}
        self.passed = step // self.every
        # These episodes are not those of the final score, which the best policy must not know.
        args = dataclasses.replace(self.args, seed=self.args.seed ^ 2**40)
        with (
            self.script.keeping_generators(args),
            self.script.open_envs(args, episodes=self.episodes) as envs,
        ):
            return {"eval_return": float(judge(policy, envs, self.episodes).mean())}

    def keep_if_best(self, folder: Path, policy: Any, metrics: dict[str, Any]) -> None:
        if not metrics.get("eval_return", -math.inf) > self.best:
            return
        self.best, best = metrics["eval_return"], folder / "best"
        best.mkdir(exist_ok=True)
        self.script.save_policy(best, policy)
        if not (best / "config.json").exists():
            self.script.write_whole(best / "script.txt", (folder / "script.txt").read_bytes())
            config = Run.open(folder).config | {"stamp": self.script.stamp(best, self.args)}
            self.script.save_json(best / "config.json", config)
        summary = {"eval_return": self.best, "steps": metrics["step"], "greedy": policy.greedy}
        self.script.save_json(best / "summary.json", summary)
