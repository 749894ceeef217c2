"""The limits on programs and files."""

from __future__ import annotations

import contextlib
import functools
import math

from ..errors import ProgramError, ShapeError
from .dims import MOST_TERMS, Call, Dim, Shape, Size, format_shape, symbols_of
from .dtypes import DType, as_dtype
from .shapes import TensorType, as_shape

MOST_OPS = 5_000_000
DEEPEST_BLOCK = 32  # Passes recurse on nesting, and must stay within Python's 1000 frames.
MOST_AXES = 32  # NumPy has 64, and an op may need two for each of its operand's.
MOST_TENSOR_BYTES = 2**63 - 1
LONGEST_SIZE, DEEPEST_SIZE = 100_000, 64  # of an expression of named dims
MOST_GRAPH_BYTES = 2**31 - 1  # protobuf's limit


def check_ops(count: int) -> None:
    if count > MOST_OPS:
        raise ProgramError(
            f"the program would have {count:,} ops, counting those inside others, and the limit "
            f"is {MOST_OPS:,}; write what repeats as og.scan or og.while_loop"
        )


def check_depth(depth: int) -> None:
    if depth > DEEPEST_BLOCK:
        raise ProgramError(
            f"branches, loops and composites would be nested {depth} deep, and the limit is "
            f"{DEEPEST_BLOCK}; put branches one after another, or choose with og.where"
        )


def normal_type(type: TensorType) -> TensorType:
    """The type with a tuple for its shape and NumPy's dtype, shared among the ops that give it.

    Most types are plain: within the limits, with sizes that are bare names or numbers from 0 up.
    Such a type gets its named dims as `plain_dims`, and no op needs to look at it again.
    """
    return _shared_type(as_shape(type.shape), as_dtype(type.dtype))


@functools.lru_cache(maxsize=1024)
def _shared_type(shape: Shape, dtype: DType) -> TensorType:
    type = TensorType(shape, dtype)
    if all(size.name if isinstance(size, Dim) else size >= 0 for size in shape):
        with contextlib.suppress(ShapeError):  # It is raised again once the value has a name.
            check_type("", type)
            vars(type)["plain_dims"] = symbols_of(shape)
    return type


def check_type(name: str, type: TensorType) -> None:
    if len(type.shape) > MOST_AXES:
        raise ShapeError(f"{name} would have {len(type.shape)} axes, and the limit is {MOST_AXES}")
    for size in type.shape:
        if isinstance(size, Dim) and not size.name:
            check_size(size)
    fixed = [size for size in type.shape if isinstance(size, int) and size]
    if math.prod(fixed) * type.dtype.itemsize > MOST_TENSOR_BYTES:
        raise ShapeError(
            f"no tensor has the shape {format_shape(type.shape)}: {name} would pass the limit "
            "of 2**63 bytes"
        )


@functools.lru_cache(maxsize=1024)
def check_size(size: Size) -> None:
    """A few ops, or a few lines of a file, can make an expression that is too long to work with."""
    terms = len(size.terms) if isinstance(size, Dim) else 1
    if terms > MOST_TERMS or len(str(size)) > LONGEST_SIZE or _depth(size) > DEEPEST_SIZE:
        raise ShapeError(
            f"the size {str(size)[:60]}... is too long: it has {terms:,} terms and "
            f"{len(str(size)):,} characters, nested {_depth(size)} deep, and the limits are "
            f"{MOST_TERMS:,}, {LONGEST_SIZE:,} and {DEEPEST_SIZE}; give the input a fixed size"
        )


def _depth(size: Size) -> int:
    factors = (f for monomial, _ in size.terms for f in monomial) if isinstance(size, Dim) else ()
    calls = (factor for factor in factors if isinstance(factor, Call))
    return max((1 + max(_depth(call.left), _depth(call.right)) for call in calls), default=0)
