"""The command line: `chalkrl …` when installed, `python -m tools …` in a checkout."""

import runpy
import signal
import sys
from collections.abc import Callable
from typing import Any

import tyro

from .convert import convert
from .episodes import evaluate, record
from .play import play
from .plot import plot
from .scripts import SCRIPTS, copy, module_name
from .sweep import sweep
from .worker import explain

COMMANDS: dict[str, Callable[..., Any]] = {
    "eval": evaluate,
    "play": play,
    "record": record,
    "convert": convert,
    "plot": plot,
    "sweep": sweep,
    "copy": copy,
}

# The optional libraries, which the commands import when they need them.
INSTALL = {
    "distributed": '"dask[distributed]"',
    "h5py": '"minari[hdf5]" pillow',
    "imageio": "imageio imageio-ffmpeg",
    "imageio_ffmpeg": "imageio imageio-ffmpeg",
    "matplotlib": "matplotlib",
    "minari": '"minari[hdf5]" pillow',
    "pandas": "pandas",
    "PIL": "pillow",
    "rich": "rich",
    "scipy": "scipy",
    "tensorboard": "tensorboard",
    "zarr": "zarr",
}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in SCRIPTS:
        runpy.run_module(module_name(sys.argv.pop(1)), run_name="__main__", alter_sys=True)
        return
    sys.path.append("")  # lets module:Name find a module in the current folder
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    description = f"Run a tool, or train with one of the scripts: {', '.join(SCRIPTS)}."
    try:
        tyro.extras.subcommand_cli_from_dict(COMMANDS, description=description)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    except ImportError as error:
        library = (error.name or getattr(error.__context__, "name", "") or "").partition(".")[0]
        if library not in INSTALL:
            raise
        sys.exit(f"this needs {library}: pip install {INSTALL[library]}")
    except Exception as error:
        if not (line := explain(error)):
            raise
        sys.exit(line)
