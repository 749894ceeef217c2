"""Exponentials, logarithms, the square root and the error function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from ...framework import Gradients, Variable, register
from ...framework.types.dtypes import FLOAT64, Array, ArrayModule
from ..operands import Operand, as_float
from .elementwise import UnaryOp
from .weak import math_function

_ERF_SCALE = 2 / math.sqrt(math.pi)
_GRID, _LAST = 4096, 28  # points to a unit, up to where erfc is 0 in float64
_PIECE = 4096  # elements worked on at once, so that they stay in cache


@register
class Exp(UnaryOp):
    type = "exp"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * out


@math_function
def exp(x: Operand) -> Variable:
    """e to the power of `x`."""
    return Exp()(as_float(x))


@register
class Log(UnaryOp):
    type = "log"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / x


@math_function
def log(x: Operand) -> Variable:
    """The natural logarithm."""
    return Log()(as_float(x))


@register
class Sqrt(UnaryOp):
    type = "sqrt"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (2 * out)


@math_function
def sqrt(x: Operand) -> Variable:
    """The square root."""
    return Sqrt()(as_float(x))


@register
class Expm1(UnaryOp):
    type = "expm1"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (out + 1)


@math_function
def expm1(x: Operand) -> Variable:
    """`exp(x) - 1`, accurate near 0."""
    return Expm1()(as_float(x))


@register
class Log1p(UnaryOp):
    type = "log1p"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g / (x + 1)


@math_function
def log1p(x: Operand) -> Variable:
    """`log(1 + x)`, accurate near 0."""
    return Log1p()(as_float(x))


@register
class Erf(UnaryOp):
    type = "erf"
    needs_numpy = True

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return np.copysign(_of_magnitude(math.erf, _ERF_SCALE, x), x).astype(x.dtype)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * _erf_slope(x)


@math_function
def erf(x: Operand) -> Variable:
    """The error function."""
    return Erf()(as_float(x))


@register
class Erfc(UnaryOp):
    type = "erfc"
    needs_numpy = True

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        tail = _of_magnitude(math.erfc, -_ERF_SCALE, x)
        return np.where(x < 0, 2 - tail, tail).astype(x.dtype)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * -_erf_slope(x)


@math_function
def erfc(x: Operand) -> Variable:
    """`1 - erf(x)`, accurate for large `x`."""
    return Erfc()(as_float(x))


@functools.cache
def _tabulated(function: Callable[[float], float]) -> Array:
    return np.array([function(point / _GRID) for point in range(_LAST * _GRID + 1)])


def _of_magnitude(function: Callable[[float], float], scale: float, x: Array) -> Array:
    """erf or erfc of `abs(x)` in float64, which NumPy lacks.

    It is the C library's value at the nearest point of a grid, plus the integral from there of the
    slope `scale * exp(-t * t)`, by the midpoint rule and two corrections.
    """
    flat, result = x.reshape(-1), np.empty(x.size)
    for start in range(0, x.size, _PIECE):
        size = np.minimum(np.abs(flat[start : start + _PIECE], dtype=FLOAT64), _LAST)
        point = np.rint(size * _GRID)
        rest = size - point / _GRID
        square = (size - rest / 2) ** 2
        bend = rest * rest * (square - 0.5) / 6
        area = scale * rest * np.exp(-square) * (1 + bend * (1 + 0.3 * bend))
        nearest = _tabulated(function).take(point.astype(np.intp), mode="clip")
        result[start : start + _PIECE] = nearest + area
    return result.reshape(x.shape)


def _erf_slope(x: Variable) -> Variable:
    return _ERF_SCALE * exp(-(x * x))
