"""Functions that go by cases: of the sign, of bounds, of NaN and infinity."""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dtypes import BOOL, float_limits, is_float
from ..operands import Operand, as_variable, promoted, require_dtype
from ..tensor.creation import cast, full, zeros_like
from .arithmetic import maximum, minimum
from .elementwise import UnaryOp, where
from .weak import math_function


@register
class Abs(UnaryOp):
    type = "abs"
    is_cheap = True
    kinds = "if"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * sign(x)


@math_function
def abs(x: Operand) -> Variable:
    """The magnitude. The gradient at 0 is 0."""
    return Abs()(as_variable(x))


@register
class Sign(CompositeOp):
    type = "sign"

    def decompose(self, x: Variable) -> Variable:
        return x if x.dtype == BOOL else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return zeros_like(x)


@math_function
def sign(x: Operand) -> Variable:
    """-1, 0 or 1. That of NaN is 0."""
    return Sign()(as_variable(x))


@register
class Clip(CompositeOp):
    """`x` held between two optional bounds. On a bound, `x` gets the whole gradient."""

    type = "clip"

    def decompose(self, x: Variable, low: Variable | None, high: Variable | None) -> Variable:
        if low is None and high is None:
            raise ArgumentError("clip needs min, max or both")
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)

    def grad(
        self, g: Variable, out: Variable, x: Variable, low: Variable | None, high: Variable | None
    ) -> Gradients:
        if low is None:
            return where(x <= high, g, 0), None, where(x > high, g, 0)
        if high is None:
            return where(x >= low, g, 0), where(x < low, g, 0), None
        return (
            where((x >= low) & (x <= high), g, 0),
            where((x < low) & (low < high), g, 0),
            where((x > high) | (high < low), g, 0),
        )


@math_function
def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Variable:
    """`x` held between `min` and `max`. On a bound, `x` gets the whole gradient."""
    given = iter(promoted(*(value for value in (x, min, max) if value is not None)))
    return Clip()(*(None if value is None else next(given) for value in (x, min, max)))


@register
class IsNan(CompositeOp):
    type = "isnan"

    def decompose(self, x: Variable) -> Variable:
        return x != x


@math_function
def isnan(x: Operand) -> Variable:
    """Whether an element is NaN."""
    return IsNan()(as_variable(x))


@register
class IsInf(CompositeOp):
    type = "isinf"

    def decompose(self, x: Variable) -> Variable:
        return abs(x) == math.inf if is_float(x.dtype) else full(x.shape, False)


@math_function
def isinf(x: Operand) -> Variable:
    """Whether an element is infinite."""
    return IsInf()(as_variable(x))


@register
class IsFinite(CompositeOp):
    type = "isfinite"

    def decompose(self, x: Variable) -> Variable:
        return abs(x) < math.inf if is_float(x.dtype) else full(x.shape, True)


@math_function
def isfinite(x: Operand) -> Variable:
    """Whether an element is neither infinite nor NaN."""
    return IsFinite()(as_variable(x))


@register
class IsClose(CompositeOp):
    type = "isclose"
    rtol: float = 1e-5
    atol: float = 1e-8
    equal_nan: bool = False

    def decompose(self, x: Variable, y: Variable) -> Variable:
        if self.rtol < 0 or self.atol < 0:
            raise ArgumentError(f"isclose cannot take the tolerances {self.rtol} and {self.atol}")
        close = x == y
        if self.rtol or self.atol:
            gap = abs(x - y)
            close = close | (isfinite(gap) & (gap <= self.atol + self.rtol * abs(y)))
        return close | (isnan(x) & isnan(y)) if self.equal_nan else close


@math_function
def isclose(
    x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Variable:
    """Whether `x` is within `atol + rtol * abs(y)` of `y`."""
    op = IsClose(rtol=rtol, atol=atol, equal_nan=equal_nan)
    return op(*promoted(x, y, floating=bool(rtol or atol)))


@register
class NanToNum(CompositeOp):
    """Numbers in place of NaN and the infinities."""

    type = "nan_to_num"
    nan: float = 0.0
    posinf: float | None = None
    neginf: float | None = None

    def decompose(self, x: Variable) -> Variable:
        if not is_float(x.dtype):
            return x
        largest = float(float_limits(x.dtype).max)
        result = where(isnan(x), self.nan, x)
        result = where(x == math.inf, largest if self.posinf is None else self.posinf, result)
        return where(x == -math.inf, -largest if self.neginf is None else self.neginf, result)


@math_function
def nan_to_num(
    x: Operand, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Variable:
    """Numbers in place of NaN and the infinities: by default 0 and the largest finite ones."""
    return NanToNum(nan=nan, posinf=posinf, neginf=neginf)(as_variable(x))


@register
class MaskedFill(CompositeOp):
    """`x`, with one value wherever a mask holds."""

    type = "masked_fill"

    def decompose(self, x: Variable, mask: Variable, value: Variable) -> Variable:
        require_dtype("the mask of masked_fill", "b", mask)
        if value.ndim:
            raise ShapeError(f"masked_fill takes one value, not {value}; use og.where")
        return where(mask, value, x)


@math_function
def masked_fill(x: Operand, mask: Operand, value: Operand) -> Variable:
    """`x`, with `value` wherever `mask` holds. The result has the dtype of `x`."""
    x = as_variable(x)
    fill = full((), value, x.dtype) if isinstance(value, (int, float)) else cast(value, x.dtype)
    return MaskedFill()(x, as_variable(mask), fill)


@register
class Lerp(CompositeOp):
    """Linear interpolation, measured from the nearer end so that both ends are exact."""

    type = "lerp"

    def decompose(self, start: Variable, end: Variable, weight: Variable) -> Variable:
        gap = end - start
        return where(abs(weight) < 0.5, start + weight * gap, end - (1 - weight) * gap)

    def grad(
        self, g: Variable, out: Variable, start: Variable, end: Variable, weight: Variable
    ) -> Gradients:
        return g * (1 - weight), g * weight, g * (end - start)


@math_function
def lerp(x: Operand, end: Operand, weight: Operand) -> Variable:
    """`x + weight * (end - x)`."""
    return Lerp()(*promoted(x, end, weight, floating=True))
