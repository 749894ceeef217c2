"""ONNX files: the importer, its converters, and the exporter. All need the `onnx` extra."""

import importlib.util

from ...framework.errors import FileError


def require_onnx(action: str) -> None:
    """Refuse `action`, such as "load m.onnx", if the `onnx` library is not installed."""
    if importlib.util.find_spec("onnx") is None:
        raise FileError(f'cannot {action}: ONNX files need onnx; run pip install ".[onnx]"')
