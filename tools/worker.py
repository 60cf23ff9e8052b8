"""Train one run of a sweep. A cluster's workers get this file as it is, so it stands alone."""

import contextlib
import importlib
import io
import json
import os
import sys
import threading
import traceback
from typing import Any


def explain(error: BaseException) -> str:
    """The one line of a RunError, whichever script's class it is; nothing for other errors."""
    return " ".join(str(error).split()) if type(error).__name__ == "RunError" else ""


def train(module: str, args: dict[str, Any]) -> str:
    """Run a script's `main` quietly. Returns what went wrong, if anything did."""
    try:
        script = importlib.import_module(module)
        with contextlib.redirect_stdout(io.StringIO()):
            script.main(script.Args(**args))
    except (Exception, SystemExit) as error:
        return explain(error) or traceback.format_exc()
    return ""


def exit_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    sys.exit(train(sys.argv[1], json.loads(sys.argv[2])) or 0)
