"""Shapes and axes as users write them, tensor types, and conditions on dims."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from ..errors import ArgumentError, ShapeError
from ..hints.calls import checks_calls
from ..hints.public import shows
from ..registry import op_function_named
from . import dims
from .dims import Dim, Shape, Size
from .dtypes import DType

SizeLike: TypeAlias = "Size | str"
ShapeLike: TypeAlias = "SizeLike | Sequence[SizeLike]"
Axes: TypeAlias = "int | Sequence[int] | None"

COMPILERS_DIMS = "chunks#"  # how their names start


@checks_calls
@shows("shape", "dtype")
@dataclass(frozen=True)
class TensorType:
    """What is known of a value before it is computed."""

    shape: Shape
    dtype: DType
    plain_dims: ClassVar[frozenset[str] | None] = None  # see `limits.normal_type`

    def count_bytes(self, sizes: Mapping[str, int]) -> int:
        return math.prod(dims.evaluate_shape(self.shape, sizes)) * self.dtype.itemsize

    def __str__(self) -> str:
        return _format_type(self.dtype, *self.shape)


@functools.lru_cache(1024)  # Ops word their requirements before they know that one fails.
def _format_type(dtype: DType, *shape: Size) -> str:
    return f"{dtype}{dims.format_shape(shape)}"


@dataclass(frozen=True, slots=True)
class Requirement:
    """A condition on sizes that an op needs. `what` says what is wrong if it does not hold."""

    left: Size
    relation: Literal["==", "<="]
    right: Size
    what: str

    @property
    def symbols(self) -> frozenset[str]:
        return dims.symbols_of((self.left, self.right))

    def check(self, values: Mapping[str, int]) -> bool:
        """Raise if the condition is false, and tell whether it is certainly true."""
        left, right = dims.substitute(self.left, values), dims.substitute(self.right, values)
        if left == right or (self.relation == "<=" and dims.is_at_most(left, right)):
            return True
        if isinstance(right - left, Dim):
            return False
        sign = "!=" if self.relation == "==" else ">"
        bound = ", ".join(f"{n} = {values[n]}" for n in sorted(self.symbols) if n in values)
        raise ShapeError(f"{self.what}: {left} {sign} {right}" + (f" ({bound})" if bound else ""))


def as_int(value: object, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise ArgumentError(f"{what} must be an integer, not {value!r}")
    return int(value)


def as_size(size: object) -> Size:
    if type(size) is int or isinstance(size, Dim):
        return size
    if isinstance(size, str) and size:
        if size.startswith(COMPILERS_DIMS):
            raise ShapeError(f"a dim cannot be named {size!r}, which the compiler keeps for itself")
        return dims.symbol(size)
    if isinstance(getattr(size, "type", None), TensorType):  # a variable
        return op_function_named("size_from")(size)
    if isinstance(size, bool) or not isinstance(size, (int, np.integer)):
        raise ShapeError(f"a size is an integer or the name of a dim, not {size!r}")
    return int(size)


def as_shape(shape: ShapeLike) -> Shape:
    if isinstance(shape, str) or not isinstance(shape, (tuple, list, Sequence, np.ndarray)):
        return (as_size(shape),)
    return tuple(map(as_size, shape))


def as_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    axis = as_int(axis, "an axis")
    if not -rank <= axis < rank:
        valid = f"axes run from {-rank} to {rank - 1}" if rank else "it has no axes"
        raise ShapeError(f"axis {axis} is out of range for a tensor of rank {rank}: {valid}")
    return axis % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all."""
    if axes is None:
        return tuple(range(rank))
    given = list(axes) if isinstance(axes, Iterable) else [axes]
    result = tuple(as_axis(axis, rank) for axis in given)
    if len(set(result)) != len(result):
        raise ShapeError(f"the axes {given} name one axis twice")
    return result


def replaced(items: Sequence[object], axis: int, *new: object) -> tuple:
    """A shape or an index with the entry at `axis` replaced by `new`: none, one or several."""
    return (*items[:axis], *new, *items[axis + 1 :])
