"""Softmax and its logarithm."""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.types.dtypes import DTypeLike
from ..math.elementwise import where
from ..math.exponential import exp, log
from ..operands import Operand, as_variable, require_dtype
from ..reduce.reduction import Max, sum
from ..tensor.creation import cast, stop_gradient


def peak_along(x: Variable, axis: int) -> Variable:
    """What is subtracted before `exp`, so that nothing overflows. It cancels in every result."""
    return stop_gradient(Max(axes=(axis,), keepdims=True, allow_empty=True)(x))


def log_total(shifted: Variable, axis: int) -> Variable:
    return log(sum(exp(shifted), axis, keepdims=True))


@register
class Softmax(CompositeOp):
    """`exp(x)`, scaled to sum to 1 along `axis`.

    A row of nothing but -inf gives NaN, or zeros with `masked`, as attention needs.
    """

    type = "softmax"
    axis: int = -1
    masked: bool = False

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        peak = peak_along(x, self.axis)
        if self.masked:
            peak = where(peak == -math.inf, 0, peak)
        powers = exp(x - peak)
        total = sum(powers, self.axis, keepdims=True)
        return powers * (1 / (where(total == 0, 1, total) if self.masked else total))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return out * (g - sum(g * out, self.axis, keepdims=True))


@op_function
def softmax(x: Operand, axis: int = -1, dtype: DTypeLike | None = None) -> Variable:
    """`exp(x)`, scaled to sum to 1 along `axis`. With `dtype`, `x` is cast first."""
    return Softmax(axis=axis)(as_variable(x) if dtype is None else cast(x, dtype))


@register
class LogSoftmax(CompositeOp):
    type = "log_softmax"
    axis: int = -1

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        shifted = x - peak_along(x, self.axis)
        return shifted - log_total(shifted, self.axis)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g - exp(out) * sum(g, self.axis, keepdims=True)


@op_function
def log_softmax(x: Operand, axis: int = -1, dtype: DTypeLike | None = None) -> Variable:
    """The logarithm of the softmax along `axis`, exact where that underflows."""
    return LogSoftmax(axis=axis)(as_variable(x) if dtype is None else cast(x, dtype))
