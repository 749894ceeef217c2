"""The `prims` ops. Unlike ATen's, they never promote, and an empty list of axes means none."""

from __future__ import annotations

from collections.abc import Sequence

from ..... import ops
from .....framework import Variable
from .....framework.types.dims import Size
from .....framework.types.dtypes import is_float
from ...table import Result, convert_each, converts

_SAME_NAME = """
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    cat ceil cos cosh eq erf erfc exp exp2 expm1 floor fmod ge gt isfinite le log log10 log1p log2
    lt maximum minimum mul ne neg pow reciprocal remainder reshape round rsqrt sign sin sinh sqrt
    squeeze sub tan tanh transpose trunc where
"""


@converts("prims.broadcast_in_dim")
def broadcast_in_dim(x: Variable, shape: Sequence[Size], axes: Sequence[int]) -> Variable:
    sizes = dict(zip(axes, x.shape, strict=True))
    return ops.expand(ops.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@converts("prims.div")
def divide(x: Variable, y: Variable, *, result: Result) -> Variable:
    return ops.divide(x, y, rounding_mode=None if is_float(result.dtype) else "trunc")


@converts("prims.iota")
def iota(count: Size, *, start: Size, step: Size, result: Result) -> Variable:
    return ops.arange(count) * step + start


@converts("prims.normal")
def normal(shape: Sequence[Size], *, mean: float, std: float, result: Result) -> Variable:
    return ops.normal(mean, std, shape, result.dtype)


@converts("prims.uniform")
def uniform(
    shape: Sequence[Size], *, low: float, high: float, stride: object, result: Result
) -> Variable:
    return ops.uniform(shape, low, high, result.dtype)


convert_each({f"prims.{name}": getattr(ops, name) for name in _SAME_NAME.split()})
convert_each(
    {
        "prims.shift_left": ops.bitwise_left_shift,
        "prims.shift_right_arithmetic": ops.bitwise_right_shift,
        "prims.convert_element_type": ops.cast,
        "prims.clone prims.view_of prims.device_put": lambda x: x,
        "prims.collapse prims.collapse_view": ops.flatten,
        "prims.split_dim": lambda x, axis, outer: ops.unflatten(x, axis, [outer, -1]),
        "prims.rev": ops.flip,
        "prims.sum": lambda x, axes: ops.sum(x, axes),
        "prims.prod": lambda x, axes: ops.prod(x, axes),
        "prims.amax": lambda x, axes: ops.max(x, axes),
        "prims.amin": lambda x, axes: ops.min(x, axes),
        "prims.var": lambda x, axes, correction: ops.var(x, axes, correction=correction),
    }
)
