"""The tables of op classes, their kernels, and the functions that build them.

This folder knows no operator: it reaches one only by name, through here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from .calls import checked
from .dtypes import DType, DTypeLike, as_dtype
from .errors import NotFoundError, ProgramError

if TYPE_CHECKING:
    from .operator import OperatorWithKernel
    from .place import Place

Kernel: TypeAlias = Callable[..., Any]  # (op, xp, *arrays) -> an array, or a tuple of them
OpClass = TypeVar("OpClass", bound="type[OperatorWithKernel]")

REFERENCE = "reference"


@dataclass(frozen=True)
class KernelKey:
    """Where a kernel applies. None stands for every kind of place, or every dtype."""

    place: str | None
    dtype: DType | None
    library: str


_classes: dict[str, type[OperatorWithKernel]] = {}
_kernels: dict[str, dict[KernelKey, Kernel]] = {}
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
    _kernels[name] = {}
    if kernel := getattr(cls, "kernel", None):
        _kernels[name][KernelKey(None, None, REFERENCE)] = kernel
    return cls


@checked
def register_kernel(
    op_type: str,
    place: Place | None = None,
    dtype: DTypeLike | None = None,
    library: str = REFERENCE,
) -> Callable[[Kernel], Kernel]:
    """Decorator: add `kernel(op, xp, *arrays)` to an op, for a place, dtype and library."""
    op_class(op_type)
    key = KernelKey(place and place.kind, None if dtype is None else as_dtype(dtype), library)

    def add(kernel: Kernel) -> Kernel:
        _kernels[op_type][key] = kernel
        return kernel

    return add


def find_kernel(op_type: str, wanted: KernelKey) -> Kernel:
    """The kernel that fits best: the library counts most, then the place, then the dtype."""
    kernels = _kernels[op_type]
    for library in (wanted.library, REFERENCE):
        for place in (wanted.place, None):
            for dtype in (wanted.dtype, None):
                if kernel := kernels.get(KernelKey(place, dtype, library)):
                    return kernel
    raise NotFoundError(
        f"{op_type} has no kernel for {wanted.dtype} on the {wanted.place}; give its class a "
        "method kernel(self, xp, *arrays), or add one with og.register_kernel"
    )


def op_class(op_type: str) -> type[OperatorWithKernel]:
    if op_type not in _classes:
        raise NotFoundError(
            f"the op {op_type!r} is not registered; import the module that defines it "
            "(on the command line: --plugin MODULE)"
        )
    return _classes[op_type]


def registered_ops() -> Mapping[str, type[OperatorWithKernel]]:
    return MappingProxyType(_classes)


def register_function(function: Callable[..., Any]) -> None:
    _functions[function.__name__] = function


def op_function_named(name: str) -> Callable[..., Any]:
    return _functions[name]


def registered_functions() -> Mapping[str, Callable[..., Any]]:
    return MappingProxyType(_functions)
