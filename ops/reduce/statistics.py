"""Reductions that are made of the primitive ones: spread, norms, logsumexp and truth."""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ArgumentError
from ...framework.types.dtypes import BOOL, DTypeLike
from ...framework.types.shapes import Axes
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..math.exponential import exp, log, sqrt
from ..math.piecewise import isinf, isnan, sign
from ..operands import Operand, as_float, require_dtype
from ..tensor.creation import cast, full, zeros_like
from ..tensor.views import reshape
from .reduction import AxesOp, Max, Min, max, mean, min, sum


@register
class Var(AxesOp, CompositeOp):
    """The variance along axes, in two passes, so that a large mean does not cancel it."""

    type = "var"
    correction: float = 1

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        centered = x - mean(x, self.axes, keepdims=True)
        squares, drift = (sum(v, self.axes, self.keepdims) for v in (centered * centered, centered))
        # The drift is the mean's rounding error. Without it equal values would seem to vary.
        return maximum(squares - drift * (drift / self._elements(x)), 0) / self._freedom(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        scale = self.restored(g, x) * (2 / self._freedom(x))
        return scale * (x - mean(x, self.axes, keepdims=True))

    def _elements(self, x: Variable) -> Variable:
        return full((), self.count(x), x.dtype)

    def _freedom(self, x: Variable) -> Variable:
        return maximum(self._elements(x) - self.correction, 0)


def _correction(unbiased: bool | None, correction: float | None) -> float:
    if unbiased is not None and correction is not None:
        raise ArgumentError("give either unbiased or correction, not both")
    return int(unbiased is None or unbiased) if correction is None else correction


@op_function
def var(
    x: Operand,
    axis: Axes = None,
    unbiased: bool | None = None,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Variable:
    """The variance along `axis`. It divides by the count less `correction`, by default 1."""
    return Var.over(x, axis, keepdims, correction=_correction(unbiased, correction))


@register
class Std(Var):
    """The standard deviation along axes. Where it is 0, so is its gradient."""

    type = "std"

    def decompose(self, x: Variable) -> Variable:
        return sqrt(super().decompose(x))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return super().grad(quotient_or_zero(g, 2 * out), out, x)


@op_function
def std(
    x: Operand,
    axis: Axes = None,
    unbiased: bool | None = None,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Variable:
    """The square root of `var`."""
    return Std.over(x, axis, keepdims, correction=_correction(unbiased, correction))


def quotient_or_zero(x: Variable, y: Variable) -> Variable:
    """The divisor is guarded too, so that the next derivative has no NaN either."""
    return where(y == 0, 0, x / where(y == 0, 1, y))


@register
class Norm(AxesOp, CompositeOp):
    """The p-norm of the elements along axes. Where it is 0, so is its gradient."""

    type = "norm"
    p: float = 2

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        if not isinstance(self.p, (int, float)) or math.isnan(self.p):
            raise ArgumentError(f'norm takes a number or "fro" for p, not {self.p!r}')
        if math.isinf(self.p):
            return (max if self.p > 0 else min)(abs(x), self.axes, self.keepdims)
        if self.p == 0:
            return sum(x != 0, self.axes, self.keepdims, x.dtype)
        powers = x * x if self.p == 2 else abs(x) ** self.p
        return sum(powers, self.axes, self.keepdims) ** (1 / self.p)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Variable:
        g, out, p = self.restored(g, x), self.restored(out, x), self.p
        if p == 0:
            return zeros_like(x)
        if p == 1:
            return g * sign(x)
        if math.isinf(p):
            hit = cast((abs(x) == out) | isnan(x), x.dtype)
            return sign(x) * (g / sum(hit, self.axes, keepdims=True) * hit)
        if p < 1:
            return sign(x) * where(x == 0, 0, abs(x) ** (p - 1)) * g * out ** (1 - p)
        if p == 2:
            return x * quotient_or_zero(g, out)
        slope = sign(x) * abs(x) ** (p - 1) if p < 2 else x * abs(x) ** (p - 2)
        return slope * quotient_or_zero(g, out ** (p - 1))


@op_function
def norm(
    x: Operand,
    p: float | str = 2,
    axis: Axes = None,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
) -> Variable:
    """The p-norm of the elements along `axis`. `p` is any number, infinite too; "fro" means 2."""
    x = x if dtype is None else cast(x, dtype)
    return Norm.over(x, axis, keepdims, p=2 if p == "fro" else p)


@register
class LogSumExp(AxesOp, CompositeOp):
    """`log(sum(exp(x)))` along axes, without overflow. That of nothing is minus infinity."""

    type = "logsumexp"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        peak = Max(axes=self.axes, keepdims=True, allow_empty=True)(x)
        shift = where(isinf(peak), 0, peak)
        total = sum(exp(x - shift), self.axes, self.keepdims)
        return log(total) + reshape(shift, total.shape)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return self.restored(g, x) * exp(x - self.restored(out, x))


@op_function
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    return LogSumExp.over(as_float(x), axis, keepdims)


@register
class Any(AxesOp, CompositeOp):
    """Whether any element along axes is not 0."""

    type = "any"

    def decompose(self, x: Variable) -> Variable:
        return Max(axes=self.axes, keepdims=self.keepdims, allow_empty=True)(cast(x, BOOL))


@op_function
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Whether any element along `axis` is not 0."""
    return Any.over(x, axis, keepdims)


@register
class All(AxesOp, CompositeOp):
    """Whether no element along axes is 0."""

    type = "all"

    def decompose(self, x: Variable) -> Variable:
        return Min(axes=self.axes, keepdims=self.keepdims, allow_empty=True)(cast(x, BOOL))


@op_function
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """Whether no element along `axis` is 0."""
    return All.over(x, axis, keepdims)


@op_function
def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> Variable:
    """How many elements along `axis` are not 0."""
    return sum(cast(x, BOOL), axis, keepdims)
