"""Finds NVIDIA's libraries and their Python bindings, or says what to install."""

from __future__ import annotations

import importlib
from typing import Any

from ....framework.errors import DeviceError

INSTALL = 'run pip install ".[cuda]" in the folder of opgraph\'s source'


def bindings(module: str, title: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = str(error).strip().splitlines()[0]
        raise DeviceError(f"CUDAPlace needs {title} ({cause}); {INSTALL}") from error


def import_cupy() -> Any:
    return bindings("cupy", "CuPy")


def load_library(name: str) -> str:
    """The path of one of NVIDIA's libraries, found and loaded as CuPy does it."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    try:
        return pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(f"CUDAPlace needs NVIDIA's library {name}; {INSTALL}") from error
