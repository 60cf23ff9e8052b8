"""`python -m experiments NAME` prints an experiment's numbers and draws its figure."""

import importlib
import sys
from pathlib import Path
from typing import Literal, get_args

import tyro

from tools import RunError

Name = Literal[
    "compounding",
    "multimodal",
    "history",
    "goals",
    "baselines",
    "importance",
    "trust-region",
    "bias-variance",
    "reparameterisation",
    "td",
    "cliff",
    "dqn-ablation",
    "shaping",
]


def main(name: tyro.conf.Positional[Name | Literal["all"]], out: Path = Path("runs")) -> None:
    """Measure one of the lectures' claims.

    Args:
        name: The experiment, or all of them.
        out: The folder for the figures.
    """
    for each in get_args(Name) if name == "all" else [name]:
        module = importlib.import_module(f"experiments.{each.replace('-', '_')}")
        print(f"{each}: {module.__doc__}", flush=True)
        module.main(out / f"{each}.png")
        print(f"saved to {out / each}.png\n")


if __name__ == "__main__":
    # Redirected output on Windows is cp1252, which has no Greek letters.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        tyro.cli(main)
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "interrupted")
