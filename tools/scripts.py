"""Find a script by name, in a checkout and in the installed package alike."""

import importlib
from pathlib import Path
from typing import Any

import tyro

from . import RunError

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


def module_name(script: str) -> str:
    if script not in SCRIPTS:
        raise RunError(f"there is no script {script}; there are {', '.join(SCRIPTS)}")
    return __name__.removesuffix("tools.scripts") + SCRIPTS[script][0]


def load_script(script: str) -> Any:
    return importlib.import_module(module_name(script))


def script_path(script: str) -> Path:
    parts = module_name(script).removeprefix(__name__.removesuffix("tools.scripts")).split(".")
    return Path(__file__).parent.parent.joinpath(*parts).with_suffix(".py")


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
