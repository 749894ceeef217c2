"""ONNX models as programs."""

from __future__ import annotations

from ....framework import Program
from ....framework.hints.calls import checked
from ....framework.io.files import PathLike, as_path
from .. import require_onnx


@checked
def from_onnx(path: PathLike) -> Program:
    """The program of an ONNX file, with its names and dims, and its float weights as parameters."""
    path = as_path(path)
    require_onnx(f"load {path}")
    from .model import import_model
    from .source import Source

    source = Source(path)
    return import_model(source.proto, source).program
