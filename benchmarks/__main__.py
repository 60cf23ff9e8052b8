"""`python -m benchmarks speed` and `python -m benchmarks returns`."""

import sys

import tyro

from tools import RunError

from .returns import Returns
from .speed import Speed


def parse() -> Speed | Returns:
    return tyro.extras.subcommand_cli_from_dict({"speed": Speed, "returns": Returns})


if __name__ == "__main__":
    try:
        parse().run()
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "interrupted")
