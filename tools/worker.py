"""Train one run of a sweep, in a process that ends when its parent does."""

import contextlib
import io
import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from . import RunError
from .inputs import fingerprint
from .resuming import holding
from .scripts import load_file
from .training import Options, has_checkpoints, train


def explain(error: BaseException) -> str:
    """The one line of a RunError, whichever script's class it is; nothing for other errors."""
    return " ".join(str(error).split()) if type(error).__name__ == "RunError" else ""


def work(path: str, settings: dict[str, Any], files: dict[str, Path], digest: str) -> str:
    """Train quietly, from a checkpoint if there is one. Returns what went wrong, if anything."""
    folder = Path(settings["run_dir"])

    def require_same_files() -> None:
        if files and not (all(map(Path.exists, files.values())) and fingerprint(files) == digest):
            raise RunError("its script, modules or data changed while the sweep was running")

    try:
        require_same_files()
        with holding(folder, wait=True), contextlib.redirect_stdout(io.StringIO()):
            if (folder / "summary.json").exists():  # Another sweep has trained it meanwhile.
                return ""
            script = load_file(path)
            args, options = Options.split(script, settings)
            options.resume = has_checkpoints(script)
            if not options.resume:
                shutil.rmtree(folder, ignore_errors=True)
            train(script, args, options, check_inputs=require_same_files)
    except (Exception, SystemExit) as error:
        return explain(error) or traceback.format_exc()
    return ""


def serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end as soon as that is gone, even if it was killed."""
    import psutil

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":  # This is how a cluster's worker starts a run.
    serve(int(sys.argv[1]))
    sys.exit(work(sys.argv[2], json.loads(sys.argv[3]), {}, "") or 0)
