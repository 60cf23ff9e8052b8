"""The files that a run depends on: its script, its data, and the user's own modules."""

import ast
import hashlib
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .imports import OUR_WRAPPERS, is_installed, named_modules
from .scripts import PACKAGE

RUN_FILES = ("config.json", "script.txt", "policy.pt", "table.npy", "summary.json")


def imported_by(path: Path) -> Iterator[str]:
    """The modules that a file imports, or names in a text such as Gymnasium's entry points."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError, ValueError:  # If a run needs this file, that run will say so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:[\w./-]+", str(node.value)):
            yield str(node.value).partition(":")[0]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (str(a.value) for a in node.args[:1] if isinstance(a, ast.Constant))


def module_files(top: str) -> dict[str, Path]:
    """The source of a top-level module or package, unless it is installed. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(top) if top.isidentifier() else None
    except ValueError:  # `__main__` has no spec.
        return {}
    if spec is None or top == "chalkrl":
        return {}
    homes = [Path(home) for home in spec.submodule_search_locations or []]
    if not homes and str(spec.origin).endswith(".py") and is_editable(Path(str(spec.origin))):
        return {f"{top}.py": Path(str(spec.origin))}
    paths = ((home, path) for home in homes if is_editable(home) for path in home.rglob("*.py"))
    return {f"{top}/{path.relative_to(home).as_posix()}": path for home, path in paths}


def is_editable(path: Path) -> bool:
    """Whether a module is the user's own, and not in any folder that pip has installed into."""
    return not is_installed(path) and not any(path.parent.glob("*.dist-info"))


def code_files(scripts: list[Path], settings: dict[str, Any]) -> dict[str, Path]:
    named = set(named_modules(settings))
    files = (
        {"chalkrl/tools/wrappers.py": PACKAGE / "tools/wrappers.py"}
        if named & {*OUR_WRAPPERS}
        else {}
    )
    waiting, seen = [*named, *(module for path in scripts for module in imported_by(path))], set()
    while waiting:
        if (top := waiting.pop().partition(".")[0]) not in seen:
            seen.add(top)
            files |= (found := module_files(top))
            waiting += [module for path in found.values() for module in imported_by(path)]
    return files


def inputs(script: Path, settings: dict[str, Any]) -> tuple[dict[str, Path], dict[str, Any]]:
    """The files, by their names in a scratch folder; and the settings as they would be there."""
    files, moved = {f"_script/{script.name}": script}, dict(settings)
    scripts = [script]
    for key in ("demos", "expert", "init_from", "expert_script"):
        if settings.get(key) and (path := Path(settings[key])).exists():
            moved[key] = name = f"_{key}{path.suffix * path.is_file()}"
            inside = {f"{name}/{file}": path / file for file in RUN_FILES}
            files |= inside if path.is_dir() else {name: path}
            scripts += [path] if key == "expert_script" else []
    files |= code_files(scripts, settings)
    return {name: path for name, path in files.items() if path.is_file()}, moved


def fingerprint(files: dict[str, Path]) -> str:
    """It changes whenever the content of one of the files does."""
    digest = hashlib.sha256(json.dumps(sorted(files)).encode())
    for _, path in sorted(files.items()):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
