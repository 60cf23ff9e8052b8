"""Used by setuptools alone, when it builds the package."""

from typing import Any

from setuptools.command.build_py import build_py


class BuildPy(build_py):
    """Takes from the top of a checkout only the scripts that pyproject.toml names."""

    def find_package_modules(self, package: str, package_dir: Any) -> Any:
        return [] if package == "chalkrl" else super().find_package_modules(package, package_dir)
