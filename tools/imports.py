"""Decide what may be imported. A run may come from a stranger, and its config can name modules."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from . import RunError

OUR_WRAPPERS = ("chalkrl.tools.wrappers", "tools.wrappers")


def add_to_path(folder: Path) -> None:
    """It goes last, so that its files never take the place of an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def named_modules(args: dict[str, Any]) -> Iterator[str]:
    """The modules in settings of the form module:name."""
    for value in args.values():
        for text in value if isinstance(value, tuple | list) else [value]:
            module, colon, _ = text.partition(":") if isinstance(text, str) else ("", "", "")
            if colon and all(part.isidentifier() for part in module.split(".")):
                yield module


def provides(folder: Path, module: str) -> ModuleSpec | None:
    importlib.invalidate_caches()
    return PathFinder.find_spec(module.partition(".")[0], [str(folder)])


def allow(args: dict[str, Any]) -> None:
    """Open the current folder to imports, but only if the user has named a module in it."""
    for module in named_modules(args):
        if module not in OUR_WRAPPERS and provides(Path.cwd(), module):
            add_to_path(Path.cwd())


def check_saved_module(module: str, run: Path, is_own: bool, flag: str) -> None:
    """Refuse a module that a config names, if it could have arrived together with that config."""
    parts, run, here = module.split("."), run.resolve(), Path.cwd().resolve()
    refusal = RunError(f"{run} names the module {module}; if you trust that, give it in {flag}")
    if not all(part.isidentifier() and not part.startswith("__") for part in parts):
        raise refusal
    if module in sys.modules or module in OUR_WRAPPERS:
        return
    if parts[0] in sys.stdlib_module_names:
        raise refusal
    for home in (Path(entry).resolve() for entry in [*sys.path, ""]):
        if found := provides(home, module):
            is_near = home.is_relative_to(here) and not is_installed(home) or home in run.parents
            if home.joinpath(*parts).is_relative_to(run) or is_near and not is_own:
                raise refusal
            if found.origin:  # Python searches on past a folder that has no __init__.py.
                break
    if is_own:
        allow({"module": f"{module}:"})


def is_installed(path: Path) -> bool:
    """Whether a file or folder belongs to Python itself, or to a package that pip copied in."""
    homes = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(path.resolve().is_relative_to(Path(home).resolve()) for home in homes)


def saved_env_id(env_id: Any, run: Path, is_own: bool) -> str:
    module, colon, name = str(env_id).partition(":")
    if colon:
        check_saved_module(module, run, is_own, "--env-id")
    return f"{__package__}.wrappers:{name}" if module in OUR_WRAPPERS else str(env_id)


def saved_wrapper(text: Any, run: Path, is_own: bool) -> str:
    """A config may name a wrapper class, but never a function, which could do anything."""
    import gymnasium as gym

    module, _, name = str(text).rpartition(":")
    check_saved_module(module, run, is_own, "--wrappers")
    module = f"{__package__}.wrappers" if module in OUR_WRAPPERS else module
    try:
        found = vars(importlib.import_module(module)).get(name)
    except ModuleNotFoundError as error:
        raise RunError(f"cannot import the wrapper {text}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, gym.Wrapper)):
        raise RunError(f"{run} names {text}, which is no wrapper class; to use it, give --wrappers")
    return f"{module}:{name}"
