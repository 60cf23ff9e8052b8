"""Steps per second of several learners, which take short turns on one core.

A core's speed drifts from minute to minute. With turns, the drift is the same for all of them.
"""

import json
from contextlib import ExitStack
from subprocess import PIPE, STDOUT, Popen
from typing import Any, NamedTuple

from . import ROOT
from .trial import MARK

TURN = 0.5  # seconds


class Pace(NamedTuple):
    rate: float  # steps per second, once learning is under way
    start: float  # seconds until then, which include any compilation


def wait_for(trial: Any) -> Pace:
    """Read a trial's output until it stops and asks for its next turn."""
    lines = []
    for line in trial.stdout:
        if line.startswith(MARK):
            return Pace(*json.loads(line.removeprefix(MARK)))
        lines.append(line)
    raise RuntimeError(f"{trial.args} failed:\n{''.join(lines)}")


def race(commands: dict[str, list[str]], seconds: float) -> dict[str, Pace]:
    """Start the trials one by one, and then give each of them `seconds` in turns."""
    trials: dict[str, Any] = {}
    paces = {}
    with ExitStack() as stack:
        for name, command in commands.items():
            pipes: Any = dict(stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True)
            trials[name] = stack.enter_context(Popen(command, cwd=ROOT, **pipes))
            stack.callback(trials[name].kill)
            paces[name] = wait_for(trials[name])
        for _ in range(round(seconds / TURN)):
            for name, trial in trials.items():
                print(TURN, file=trial.stdin, flush=True)
                paces[name] = wait_for(trial)
    return paces
