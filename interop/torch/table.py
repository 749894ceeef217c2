"""The table of converters. A converter builds ordinary ops for one ATen op.

It gets the op's positional arguments by position, and its keyword-only ones by name, with every
default filled in. Tensors come as variables, sizes as numbers or dims, and dtypes as NumPy's. An
argument that the converter has no parameter for must have its default, or the op is refused, so no
option is dropped without a word. A converter may also ask by keyword for `result` and
`storage`, which are described below.

The converter of `foo` also serves `foo_` and `foo(out=)`. What it returns is cast to the dtype that
PyTorch gives. If it raises an `Error`, PyTorch's decomposition of the op is tried, unless it
was registered with `decomposes=False`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch._ops import OpOverload

from ...framework.errors import ArgumentError
from ...framework.types.dims import Size
from ...framework.types.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])

# These say where and how a tensor is kept, or which kernel is used, and never change a value.
_IMMATERIAL = {
    *("layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"),
    *("cudnn_enable", "cudnn_enabled", "sparse_grad", "requires_grad", "generator"),
}


class Result(NamedTuple):
    """What PyTorch knows of an op's first result. A size is None if no dim of ours gives it."""

    shape: tuple[Size | None, ...]
    dtype: DType


class Storage(NamedTuple):
    """Where the elements of an op's first input lie in PyTorch's memory."""

    strides: tuple[Size, ...]
    offset: Size


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    cells: Sequence[str]  # the arguments that it takes as cells, in order to write them
    decomposes: bool

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def __call__(
        self, op: OpOverload, arguments: Mapping[str, Any], **facts: Callable[[], object]
    ) -> Any:
        kinds = [x.kind for x in self._parameters.values()]
        room = (
            len(arguments)
            if inspect.Parameter.VAR_POSITIONAL in kinds
            else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
        )
        positional = []
        named = {name: find() for name, find in facts.items() if name in self._parameters}
        for argument in op._schema.arguments:
            name, value = argument.name, arguments[argument.name]
            if not argument.kwarg_only and len(positional) < room:
                positional.append(value)
            elif name in self._parameters:
                named[name] = value
            elif name == "dtype" and named.get("result"):
                continue
            elif not (
                name in _IMMATERIAL or argument.is_out or _is_default(value, argument.default_value)
            ):
                raise ArgumentError(f"its argument {name} is not supported")
        return self.function(*positional, **named)


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, bool | int | float | str | list | None) and value == default


_CONVERTERS: dict[str, Converter] = {}


def converts(*names: str, cells: Sequence[str] = (), decomposes: bool = True) -> Callable[[F], F]:
    """Decorator: the converter of ops such as "max", one overload "max.dim", or "prims.iota"."""

    def register(function: F) -> F:
        for name in names:
            assert name not in _CONVERTERS, f"{name} has two converters"
            _CONVERTERS[name] = Converter(function, cells, decomposes)
        return function

    return register


def convert_each(converters: Mapping[str, Callable[..., Any]]) -> None:
    """Register converters, each under one or more names that spaces separate."""
    for names, function in converters.items():
        converts(*names.split())(function)


def name_of(op: object) -> str:
    """The name of what a node calls, such as `aten.add` or `cond`."""
    if isinstance(op, OpOverload):
        return op._schema.name.replace("::", ".")
    return getattr(op, "__name__", str(op))


def converter_for(op: OpOverload) -> Converter | None:
    name = name_of(op).removeprefix("aten.")
    names = [name]
    if name.startswith("__i") and op._schema.is_mutable:
        names.append(name.replace("__i", "__", 1))
    elif name.endswith("_") and not name.endswith("__"):
        names.append(name[:-1])
    keys = (key for name in names for key in (f"{name}.{op._overloadname}", name))
    return next((_CONVERTERS[key] for key in keys if key in _CONVERTERS), None)
