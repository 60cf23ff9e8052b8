"""The command line: `chalkrl …` when installed, `python -m tools …` in a checkout."""

import signal
import sys
from collections.abc import Callable
from typing import Any

import tyro

from .convert import convert
from .episodes import evaluate, record
from .export import export
from .play import play
from .plot import plot
from .scripts import SCRIPTS, copy, typed_script
from .sweep import sweep
from .training import train_command
from .worker import explain

COMMANDS: dict[str, Callable[..., Any]] = {
    "eval": evaluate,
    "play": play,
    "record": record,
    "export": export,
    "convert": convert,
    "plot": plot,
    "sweep": sweep,
    "copy": copy,
}

# The optional libraries, which the commands import when they need them.
INSTALL = {
    "distributed": '"dask[distributed]"',
    "filelock": "filelock",
    "h5py": "h5py",
    "imageio": "imageio imageio-ffmpeg",
    "imageio_ffmpeg": "imageio imageio-ffmpeg",
    "matplotlib": "matplotlib",
    "minari": "minari h5py pillow pyarrow",
    "onnx": "onnx onnxscript onnxruntime",
    "onnxruntime": "onnx onnxscript onnxruntime",
    "onnxscript": "onnx onnxscript onnxruntime",
    "pandas": "pandas",
    "PIL": "pillow",
    "psutil": "psutil",
    "pyarrow": "pyarrow",
    "rich": "rich",
    "scipy": "scipy",
    "tensorboard": "tensorboard",
    "zarr": "zarr",
}


def dispatch(words: list[str]) -> None:
    if words and (words[0] in SCRIPTS or words[0].endswith(".py")):
        train_command(typed_script(words[0]), words[1:])
    else:
        description = f"Run a tool, or train with your own file or one of {', '.join(SCRIPTS)}."
        tyro.extras.subcommand_cli_from_dict(COMMANDS, description=description, args=words)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        dispatch(sys.argv[1:])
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
