"""`python -m benchmarks speed`, `returns` or `commands`."""

import sys

import tyro

from tools import RunError

from .commands import Commands
from .returns import Returns
from .speed import Speed


def parse() -> Speed | Returns | Commands:
    return tyro.extras.subcommand_cli_from_dict(
        {"speed": Speed, "returns": Returns, "commands": Commands}
    )


if __name__ == "__main__":
    try:
        parse().run()
    except (RunError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "interrupted")
