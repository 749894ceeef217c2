"""The repository's root is the package `opgraph`, which pyproject.toml alone cannot say."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

FLOORS = ["proto", "framework", "ops", "compiler", "executor", "nn", "interop", "tools"]
FOLDERS = [".".join(x.parent.parts) for floor in FLOORS for x in Path(floor).rglob("__init__.py")]


class BuildPackage(build_py):
    """Builds the package's present modules: not this file, nor those of an earlier build."""

    def run(self) -> None:
        shutil.rmtree(Path(self.build_lib, "opgraph"), ignore_errors=True)
        super().run()

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        found = super().find_package_modules(package, package_dir)
        return [module for module in found if module[:2] != ("opgraph", "setup")]


setup(
    package_dir={"opgraph": "."},
    packages=["opgraph", *(f"opgraph.{folder}" for folder in FOLDERS)],
    package_data={"opgraph": ["py.typed"], "opgraph.proto": ["*.proto", "*.pyi"]},
    include_package_data=False,
    cmdclass={"build_py": BuildPackage},
)
