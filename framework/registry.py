"""The tables of op classes, and of the functions that build them.

This folder knows no operator: it reaches one only by name, through here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import NotFoundError, ProgramError
from .hints.calls import checked

if TYPE_CHECKING:
    from .operator import OperatorWithKernel

OpClass = TypeVar("OpClass", bound="type[OperatorWithKernel]")

_classes: dict[str, type[OperatorWithKernel]] = {}
_functions: dict[str, Callable[..., Any]] = {}


@checked
def register(cls: OpClass) -> OpClass:
    """Class decorator: make an op known by its `type`, with its `kernel` as the reference."""
    name = cls.__dict__.get("type")
    if not isinstance(name, str) or not name:
        raise ProgramError(f'{cls.__name__} needs a name of its own: add type = "..." to the class')
    if not hasattr(cls, "infer"):
        raise ProgramError(
            f"{cls.__name__} needs a method infer(self, *inputs) that gives its output's "
            "og.TensorType; or derive it from og.CompositeOp and give it decompose"
        )
    known = _classes.get(name)
    # The same class may come again, from a reloaded module or a notebook's cell.
    if known and (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ProgramError(f"the op type {name!r} is taken by {known.__module__}.{known.__name__}")
    _classes[name] = cls
    return cls


def op_class(op_type: str) -> type[OperatorWithKernel]:
    if op_type not in _classes:
        raise NotFoundError(
            f"the op {op_type!r} is not registered; import the module that defines it "
            "(on the command line: --plugin MODULE)"
        )
    return _classes[op_type]


def registered_ops() -> Mapping[str, type[OperatorWithKernel]]:
    return _classes


def register_function(function: Callable[..., Any]) -> None:
    _functions[function.__name__] = function


def op_function_named(name: str) -> Callable[..., Any]:
    return _functions[name]


def registered_functions() -> Mapping[str, Callable[..., Any]]:
    return _functions
