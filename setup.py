"""The repository's root is the package `opgraph`, which pyproject.toml alone cannot say."""

from setuptools import setup
from setuptools.command.build_py import build_py

FOLDERS = ["proto", "framework", "ops", "compiler", "executor", "executor.cpu", "nn", "tools"]


class BuildWithoutSetup(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        found = super().find_package_modules(package, package_dir)
        return [module for module in found if module[:2] != ("opgraph", "setup")]


setup(
    package_dir={"opgraph": "."},
    packages=["opgraph", *(f"opgraph.{folder}" for folder in FOLDERS)],
    cmdclass={"build_py": BuildWithoutSetup},
)
