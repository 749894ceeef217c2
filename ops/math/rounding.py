"""Rounding to whole numbers, and division that rounds."""

from __future__ import annotations

from ...framework import CompositeOp, Gradients, Variable, register
from ...framework.types.dtypes import Array, ArrayModule, is_float, is_integer
from ...framework.types.shapes import as_int
from ..operands import Operand, as_variable, promoted, require_dtype
from ..tensor.checks import check
from ..tensor.creation import identity, zeros_like
from .elementwise import BinaryOp, UnaryOp, where
from .weak import math_function


class RoundingOp(UnaryOp):
    is_cheap = True

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return zeros_like(x)


@register
class Floor(RoundingOp):
    type = "floor"


def _rounded(op: RoundingOp, x: Operand) -> Variable:
    x = as_variable(x)
    return identity(x) if is_integer(x.dtype) else op(x)


@math_function
def floor(x: Operand) -> Variable:
    """Rounds down."""
    return _rounded(Floor(), x)


@register
class Ceil(RoundingOp):
    type = "ceil"


@math_function
def ceil(x: Operand) -> Variable:
    """Rounds up."""
    return _rounded(Ceil(), x)


@register
class Round(RoundingOp):
    """Rounds to the nearest whole number, and halves to the even one."""

    type = "round"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.rint(x)


@math_function
def round(x: Operand, decimals: int = 0) -> Variable:
    """Rounds to `decimals` places, and halves to the even digit."""
    if as_int(decimals, "decimals") == 0:
        return _rounded(Round(), x)
    x, scale = as_variable(x), 10.0 ** abs(decimals)
    require_dtype("round with decimals", "f", x)
    return round(x * scale) / scale if decimals > 0 else round(x / scale) * scale


@register
class Trunc(RoundingOp):
    type = "trunc"


@math_function
def trunc(x: Operand) -> Variable:
    """Rounds towards 0."""
    return _rounded(Trunc(), x)


@math_function
def frac(x: Operand) -> Variable:
    """What `trunc` cuts off."""
    x = as_variable(x)
    return x - trunc(x)


@register
class FloorDivide(BinaryOp):
    """The quotient, rounded down. Integers give 0 for a divisor of 0."""

    type = "floor_divide"
    needs_numpy = True
    kinds = "if"

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return zeros_like(x), zeros_like(y)


def _divisible(x: Operand, y: Operand) -> tuple[Variable, Variable]:
    """The operands of a division, which fails the run if an integer is divided by 0."""
    dividend, divisor = promoted(x, y)
    if is_integer(divisor.dtype) and not (isinstance(y, int) and y):
        dividend = check(dividend, divisor != 0, "integer division by zero, of {value}")
    return dividend, divisor


@math_function
def floor_divide(x: Operand, y: Operand) -> Variable:
    """The quotient rounded down, as by `//`. Dividing integers by 0 fails the run."""
    return FloorDivide()(*_divisible(x, y))


@register
class Remainder(BinaryOp):
    """What `floor_divide` leaves. It has the divisor's sign."""

    type = "remainder"
    needs_numpy = True
    kinds = "if"

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        rest = xp.remainder(x, y)
        if not is_float(x.dtype):
            return rest
        return xp.where(rest == 0, xp.copysign(rest, x), rest)  # PyTorch's zero, and not NumPy's

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g, -g * (x // y)


@math_function
def remainder(x: Operand, y: Operand) -> Variable:
    """The remainder with the sign of `y`, as by `%`."""
    return Remainder()(*_divisible(x, y))


@register
class Fmod(CompositeOp):
    """What division towards 0 leaves. It has the dividend's sign."""

    type = "fmod"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        if is_float(require_dtype(self.type, "if", x, y)):
            rest = abs(x) % abs(y)  # Exact, which adding the divisor back would not be.
            return where(rest == abs(x), x, where(x < 0, -rest, rest))  # -0.0 is not below 0.
        rest = x % y
        return where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return g, -g * trunc(x / y)


@math_function
def fmod(x: Operand, y: Operand) -> Variable:
    """The remainder with the sign of `x`, as in C."""
    return Fmod()(*promoted(x, y))


@register
class TruncDivide(CompositeOp):
    """The quotient, rounded towards 0."""

    type = "trunc_divide"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        return trunc(x / y) if is_float(x.dtype) else FloorDivide()(x - fmod(x, y), y)

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        return zeros_like(x), zeros_like(y)
