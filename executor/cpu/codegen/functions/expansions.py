"""Says which scalar functions are written out, and has those of division."""

from __future__ import annotations

from collections.abc import Callable

from .....compiler.ir.expr import Apply, Expr, apply, cast, number
from .....compiler.ir.terms import (
    absolute,
    add,
    bits,
    both,
    by_width,
    differ,
    divide,
    either,
    equal,
    floor,
    fma,
    from_bits,
    greater,
    less,
    multiply,
    negative,
    subtract,
    where,
    with_sign_of,
)
from .....framework.types.dtypes import FLOAT32, FLOAT64, is_float
from . import exponential, trigonometry


def _fmod(x: Expr, y: Expr) -> Expr:
    return apply("fmod", x, y)


def _short_fmod(x: Expr, y: Expr) -> Expr:
    """For a quotient below 2**24. Its product with each half of the divisor is then exact."""
    dividend, divisor = (cast(absolute(side), FLOAT64) for side in (x, y))
    count = negative(floor(divide(dividend, divisor)))
    if x.dtype == FLOAT32:
        return with_sign_of(cast(fma(count, divisor, dividend), FLOAT32), x)
    coarse = from_bits(both(bits(divisor), -(1 << 27)))
    rest = fma(count, subtract(divisor, coarse), fma(count, coarse, dividend))
    return with_sign_of(where(less(rest, 0), add(rest, divisor), rest), x)


def _overshoots(x: Expr, y: Expr) -> Expr:
    """Whether truncating `x / y` gives one more than rounding it down."""
    rest = _fmod(x, y)
    return both(differ(rest, 0), differ(less(rest, 0), less(y, 0)))


def _remainder(x: Expr, y: Expr) -> Expr:
    return where(_overshoots(x, y), add(_fmod(x, y), y), _fmod(x, y))


def _floor_divide(x: Expr, y: Expr) -> Expr:
    """Python's: the quotient that goes with the remainder, which `floor(x / y)` is not always."""
    nearly = divide(subtract(x, _fmod(x, y)), y)
    nearly = where(_overshoots(x, y), subtract(nearly, 1), nearly)
    below = floor(nearly)
    whole = where(greater(subtract(nearly, below), 0.5), add(below, 1), below)
    plain = divide(x, y)
    return where(equal(y, 0), plain, where(equal(nearly, 0), multiply(plain, 0), whole))


_WRITTEN_OUT: dict[str, Callable[..., Expr]] = {
    **{
        name: getattr(exponential, name) for name in ("exp", "expm1", "log", "log1p", "erf", "erfc")
    },
    **{
        name: getattr(exponential, name)
        for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
    },
    **{
        name: getattr(trigonometry, name)
        for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")
    },
    "fmod": _short_fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}
_FOR_FLOAT32 = _WRITTEN_OUT | {"pow": exponential.single_pow}


def expansion_of(x: Apply) -> Expr | None:
    if x.function == "pow" and is_float(x.dtype) and x.operands[0] is number(2, x.dtype):
        return exponential.exp(x.operands[1], of_two=True)
    for one, power in (x.operands, x.operands[::-1]) if x.function == "add" else ():
        if isinstance(power, Apply) and power.function == "exp" and one is number(1, x.dtype):
            return exponential.one_plus_exp(*power.operands)
    known = _FOR_FLOAT32 if x.dtype == FLOAT32 else _WRITTEN_OUT if is_float(x.dtype) else {}
    return known[x.function](*x.operands) if x.function in known else None


def needs_library(x: Apply) -> Expr | None:
    """Where its expansion does not hold, if it can fail at all."""
    size, last = absolute(x.operands[0]), absolute(x.operands[-1])
    if x.function == "fmod":
        is_huge = greater(add(size, last), by_width(x, 1e38, 1e308))
        return either(greater(size, multiply(last, 2.0**24)), is_huge)
    return (
        greater(size, trigonometry.LARGEST_ANGLE) if x.function in ("sin", "cos", "tan") else None
    )
