"""Find a script, ours by its name or the user's by its file, and load it."""

import importlib
import importlib.util
import json
import sys
import uuid
from pathlib import Path
from typing import Any

import cloudpickle
import tyro

from . import RunError
from .imports import add_to_path

PACKAGE = Path(__file__).resolve().parent.parent

# Each script's module, and the class of the policy that it saves.
SCRIPTS = {
    "bc": ("bc", "Policy"),
    "dagger": ("dagger", "Policy"),
    "flow_bc": ("flow_bc", "FlowPolicy"),
    "reinforce": ("reinforce", "Policy"),
    "a2c_gae": ("a2c_gae", "Policy"),
    "ppo": ("ppo", "Policy"),
    "dqn": ("dqn", "QNetwork"),
    "sac": ("sac", "SquashedPolicy"),
    "td_prediction": ("extras.td_prediction", ""),
    "q_learning": ("extras.q_learning", ""),
    "online_actor_critic": ("extras.online_actor_critic", "Policy"),
    "off_policy_pg": ("extras.off_policy_pg", "Policy"),
    "autoregressive_bc": ("extras.autoregressive_bc", "BinnedPolicy"),
    "history_bc": ("extras.history_bc", "RecurrentPolicy"),
    "goal_bc": ("extras.goal_bc", "GoalPolicy"),
}


def relative_module(script: str) -> str:
    if script not in SCRIPTS:
        raise RunError(f"there is no script {script}; there are {', '.join(SCRIPTS)}")
    return SCRIPTS[script][0]


def script_path(script: str) -> Path:
    return PACKAGE.joinpath(*relative_module(script).split(".")).with_suffix(".py")


def load_script(script: str) -> Any:
    """One of our scripts, whatever files of that name the current folder has."""
    name = __name__.removesuffix("tools.scripts") + relative_module(script)
    spec = importlib.util.find_spec(name)
    if spec and spec.origin and Path(spec.origin).resolve() == script_path(script):
        return importlib.import_module(name)
    return load_file(script_path(script))


def typed_script(word: str) -> Path:
    """The file that the user means by a word typed as the script to train."""
    path = Path(word if word.endswith(".py") else f"{word}.py")
    if path.is_file():
        return path.resolve()
    if word.endswith(".py"):
        raise RunError(f"there is no file {word}")
    return script_path(word)


def load_file(path: str | Path) -> Any:
    """A script as a module of its own, which a tool may adapt without affecting any other."""
    path, name = Path(path).resolve(), f"script_{uuid.uuid4().hex}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and path.is_file()):
        raise RunError(f"{path} is not a Python file")
    if path not in map(script_path, SCRIPTS):
        add_to_path(path.parent)  # The user's file may import its neighbours.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Python's cache of compiled files can miss an edit made within a second of the last one.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    if not all(hasattr(module, part) for part in ("Args", "train", "main")):
        raise RunError(f"{path} is not one of the scripts or a copy: it needs Args, train and main")
    cloudpickle.register_pickle_by_value(module)  # The environments' processes cannot import it.
    return module


def script_of(args: Any) -> Any:
    """The script that defines these Args."""
    return sys.modules[type(args).__module__]


def env_keywords(args: Any) -> dict[str, Any]:
    """The keywords for gym.make, which Args hold as a dict or as JSON."""
    return json.loads(args.env_kwargs) if isinstance(args.env_kwargs, str) else args.env_kwargs


def copy(script: tyro.conf.Positional[str]) -> None:
    """Put a script into the current folder, to make your own.

    Args:
        script: Its name, such as ppo.
    """
    source = script_path(script)
    try:
        with open(source.name, "xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise RunError(f"cannot create {source.name}: {error.strerror}") from None
    print(f"wrote {source.name}")
