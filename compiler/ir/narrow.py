"""Lowers a product whose operands are stored in few bits, without widening them in memory.

A dequantized value is `(code - zero) * scale`. A scale that is the same along the inner loop can
wait until after the sum, and so can one for each *group* of that loop, which then is one step of
the microkernel. What is left to multiply are the codes: as integers if both sides have them, and
otherwise by floats.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...framework.lowering import Indices
from ...framework.types.dims import Shape, exact_quotient
from ...framework.types.dtypes import (
    BOOL,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    DType,
    computing_dtype,
    is_float,
    is_half,
)
from ..microkernel import Microkernel
from .expr import (
    Apply,
    Expr,
    Guard,
    Number,
    Read,
    Rewriter,
    cast,
    guard,
    loaded_values,
    narrowed,
    number,
    reads_of,
)
from .index import Var, count_of, flatten, variables_of
from .loops import Kind
from .sizes import surely_at_most
from .stages import Codes, Stage
from .terms import add, multiply, subtract

if TYPE_CHECKING:
    from .builder import StageBuilder

LONGEST_GROUP = 256


def dequantized(
    b: StageBuilder, shape: Shape, dtype: DType, codes: Callable[[Indices], Codes]
) -> Stage:
    """A stage that knows its codes."""
    stage = b.defined(shape, lambda i: _value(codes(i), dtype))
    stage.codes = codes(stage.axes)
    return stage


def codes_of(stage: Stage) -> Codes | None:
    """At the stage's own axes. Padding with zeros keeps them, and narrow types are their own."""
    if stage.codes:
        return stage.codes
    if stage.dtype.itemsize <= 2 and stage.dtype != BOOL:
        return Codes(stage[stage.axes])
    match stage.element:
        case Guard(conditions=bounds, value=Read() as inside, otherwise=Number(value=0)):
            if (found := codes_at(inside)) and not any(
                x.variables & bound.variables for x in found.settings for bound in bounds
            ):
                return replace(found, bounds=(*bounds, *found.bounds))
    return None


def codes_at(x: Read) -> Codes | None:
    found = codes_of(x.source)
    return found and found.rewritten(Rewriter(x.source.binding(x.at)))


def is_stored(x: Expr) -> bool:
    """Whether it reads only state and constants, as weights do."""
    buffers = (read.source.buffer for read in reads_of([x]))
    return all(buffer and buffer.kind in (Kind.STATE, Kind.LITERAL) for buffer in buffers)


def _range(x: Expr) -> tuple[int, int]:
    """The least and the greatest that an integer can be."""
    match x:
        case Number():
            return int(x.value), int(x.value)
        case Apply(function="bitwise_right_shift", arguments=[whole, Number(value=int(shift))]):
            low, high = _range(whole)
            return low >> shift, high >> shift
    return int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)


def is_nibble(x: Expr) -> bool:
    low, high = _range(x) if x.dtype.itemsize == 1 and x.dtype != BOOL else (0, 255)
    return high - low < 16


def largest(codes: Codes) -> int:
    """The least n for which the integer `code - zero` is surely in `range(-n, n)`."""
    (low, high), (least, most) = _range(codes.code), _range(codes.zero) if codes.zero else (0, 0)
    return max(most - low, high - least + 1)


def centered(codes: Codes, dtype: DType) -> Expr:
    if is_half(codes.code.dtype):
        return codes.code
    value = cast(codes.code, dtype)
    value = subtract(value, cast(codes.zero, dtype)) if codes.zero else value
    return guard(codes.bounds, value, number(0, dtype))


def _moved(code: Expr, dtype: DType) -> Expr:
    """A byte as another kind of byte, with the lowest as the lowest."""
    return code if code.dtype == dtype else add(cast(code, dtype), number(128, dtype))


def _zero(codes: Codes) -> Expr:
    return codes.zero or number(0, codes.code.dtype)


def _as_bytes(codes: Codes, dtype: DType) -> Expr:
    return guard(codes.bounds, _moved(codes.code, dtype), _moved(_zero(codes), dtype))


def _value(codes: Codes, dtype: DType) -> Expr:
    value = cast(centered(codes, INT32), wide := computing_dtype(dtype))
    return cast(multiply(value, cast(codes.scale, wide)) if codes.scale else value, dtype)


def _operand(
    b: StageBuilder,
    x: Read,
    loops: Sequence[Var],
    convert: Callable[[Codes, DType], Expr],
    dtype: DType,
    is_brief: bool = False,
) -> Expr:
    """What `convert` makes of the codes of `x`, as a read of a copy that later products share."""

    def element(read: Expr) -> Expr:
        codes = isinstance(read, Read) and codes_at(read)
        assert codes
        return convert(codes, dtype)

    def of_all() -> Stage:
        return b.defined(x.source.shape, lambda i: element(x.source[i]), is_brief=is_brief)

    if isinstance(found := element(x), Read):
        return found
    if not loaded_values(x.at):
        return (of_all() if is_brief else b.shared((convert, dtype, x.source), of_all))[x.at]
    own = [var for var in loops if var in x.variables]  # Only the rows that are looked up.
    shape, at = tuple(var.extent for var in own), [var.index for var in own]
    return b.defined(shape, lambda i: Rewriter(dict(zip(own, i, strict=True)))(found))[at]


def from_wide_copy(b: StageBuilder, x: Read, loops: Sequence[Var]) -> Expr:
    """A read of halves or of dequantized weights as one of a copy. That of weights is not kept."""
    are_weights = bool(x.source.codes and is_stored(x.source.codes.code))
    if are_weights or is_half(x.dtype):
        return _operand(b, x, loops, _value, computing_dtype(x.dtype), is_brief=are_weights)
    return x


def _group(scale: Expr, inner: tuple[Var, ...]) -> tuple[int, tuple[Var, ...]]:
    """How many neighbours share each scale, or 0; and the inner loops, with theirs last."""
    for var, length in itertools.product(inner, range(LONGEST_GROUP, 0, -8)):
        # Only the very last step may be cut short.
        if isinstance(scale, Read) and (len(inner) == 1 or exact_quotient(var.extent, length)):
            steps = Var(var.extent), (within := Var(length))
            if within not in Rewriter({var: flatten(steps)})(scale).variables:
                return length, (*(other for other in inner if other is not var), var)
    return 0, inner


def narrow_product(
    b: StageBuilder, result: Stage, x: Read, y: Read, inner: tuple[Var, ...]
) -> Stage | None:
    """The sum of `x * y` from the codes of `y`, if they serve. `result` gives its type and axes."""
    left, right, loops = codes_at(x), codes_at(y), (*variables_of(result.axes), *inner)
    if not right or (reach := 0 if is_half(right.code.dtype) else largest(right)) > 2**15:
        return None
    group, dtype = 0, right.code.dtype if not reach else INT8 if reach <= 128 else INT16
    if right.scale and not right.scale.variables.isdisjoint(inner):
        group, inner = _group(narrowed(right.scale), inner)
        if not group or right.bounds:
            return None
    if left and reach and _multiplies_as_integers(left, reach, result.dtype, inner, group):
        kernel = b.target.microkernel(dtype, partial(_takes, left, inner, bool(group)))
        assert kernel
        as_a = _operand(b, x, loops, centered if kernel.a == INT16 else _as_bytes, kernel.a)
    elif result.dtype == FLOAT32:
        left, kernel, as_a = None, Microkernel(FLOAT32, dtype, FLOAT32), from_wide_copy(b, x, loops)
    else:
        return None
    as_b = _operand(b, y, loops, centered, dtype)
    scales = narrowed(right.scale) if group and right.scale else None
    if scales:
        kernel = replace(kernel, depth=group, nibbles=0 < reach <= 8, scales=scales.dtype)
    sums = b.stage(result.shape, kernel.total, result.axes)
    total = b.product(sums, as_a, as_b, inner, microkernel=kernel, scales=scales)[result.axes]
    if left and kernel.a != INT16:
        zero = cast(_moved(_zero(left), kernel.a), INT32)
        total = subtract(total, multiply(zero, _column_sums(b, result, as_b, inner)))
    value = cast(total, result.dtype)
    for scale in filter(None, [None if group else right.scale, left and left.scale]):
        value = multiply(value, cast(scale, result.dtype))
    return b.compute(result.shape, lambda i: Rewriter(result.binding(i))(value))


def _takes(a: Codes, inner: tuple[Var, ...], has_groups: bool, kernel: Microkernel) -> bool:
    if has_groups or a.code.dtype.itemsize != 1:
        return kernel.a == INT16 and not kernel.wants_small_a
    if kernel.a == INT16:  # With one range for all rows, a few outliers leave the rest small.
        is_small = bool(a.settings) and not any(x.variables for x in a.settings)
    else:  # A ReLU does so.
        is_small = _zero(a) is number(np.iinfo(a.code.dtype).min, a.code.dtype)
    fills_steps = any(exact_quotient(var.extent, kernel.depth) for var in inner)
    return not kernel.wants_small_a or (is_small and fills_steps)


def _multiplies_as_integers(
    a: Codes, reach: int, dtype: DType, inner: tuple[Var, ...], group: int
) -> bool:
    """A sum that stands for a float must not overflow."""
    if is_half(a.code.dtype) or largest(a) > 2**15:
        return False
    if not all(x.variables.isdisjoint(inner) for x in a.settings):
        return False
    most = (2**31 - 1) // (largest(a) * reach)
    return not is_float(dtype) or surely_at_most(group or count_of(inner), most)


def _column_sums(b: StageBuilder, result: Stage, y: Expr, inner: tuple[Var, ...]) -> Expr:
    own = [var for var in variables_of(result.axes) if var in y.variables]

    def term(i: Indices, k: Indices) -> Expr:
        return cast(Rewriter(dict(zip([*own, *inner], i + k, strict=True)))(y), INT32)

    shape, extents = (tuple(var.extent for var in side) for side in (own, inner))
    return b.reduce("add", shape, extents, term)[[var.index for var in own]]
