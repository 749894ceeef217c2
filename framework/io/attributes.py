"""Holding the values of an op's attributes to the annotations of its class."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .. import block
from ..errors import ArgumentError
from ..operator import OperatorWithKernel
from ..types import dims, dtypes, shapes
from .text import format_attribute


def check_attributes(op: OperatorWithKernel) -> None:
    """Refuse an attribute whose value is not of its declared type."""
    for name, value in op.attributes.items():
        written, annotation = _annotation(type(op), name)
        if not _matches(value, annotation):
            shown = "a block" if isinstance(value, block.Block) else format_attribute(value)[:80]
            raise ArgumentError(
                f"the attribute {name} of {op.type} is declared as {written}, but is {shown}"
            )


class _Names(dict[str, Any]):
    """The names that an annotation may use, with aliases that are strings (`Shape`) resolved."""

    def __init__(self, owner: type) -> None:
        self.modules = (sys.modules.get(owner.__module__), dims, dtypes, shapes, block, builtins)

    def __missing__(self, name: str) -> Any:
        for module in self.modules:
            if hasattr(module, name):
                return self.resolve(getattr(module, name))
        raise KeyError(name)

    def resolve(self, annotation: Any) -> Any:
        # The text comes from a class's own source, never from a saved file.
        return eval(annotation, {}, self) if isinstance(annotation, str) else annotation


@functools.cache
def _annotation(cls: type, name: str) -> tuple[str, Any]:
    """An attribute's annotation as it is written, and as a type."""
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    written = inspect.get_annotations(owner)[name]
    try:
        annotation = _Names(owner).resolve(written)
    except (NameError, TypeError, AttributeError):  # It uses names that only type checkers see.
        annotation = Any
    return written.__name__ if isinstance(written, type) else str(written), annotation


def _matches(value: object, annotation: Any) -> bool:
    while hasattr(annotation, "__value__"):  # made by a `type` statement, as NumPy's NDArray may be
        annotation = annotation.__value__
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_matches(value, option) for option in arguments)
    if origin is Literal:
        return not isinstance(value, np.ndarray) and value in arguments
    if origin in (tuple, list, Sequence):
        if not isinstance(value, tuple):
            return False
        if origin is not tuple or ... in arguments:
            arguments = arguments[:1] * len(value)
        return not arguments or (
            len(value) == len(arguments) and all(map(_matches, value, arguments))
        )
    if origin is bool:
        return isinstance(value, int) and value in (0, 1)
    if origin is int:
        return isinstance(value, int) and not isinstance(value, bool)
    if origin is float:
        return isinstance(value, (int, float))
    if origin is None:
        return value is None
    checkable = isinstance(origin, type) and not getattr(origin, "_is_protocol", False)
    return origin is Any or not checkable or isinstance(value, origin)
