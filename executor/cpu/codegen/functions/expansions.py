"""Says which scalar functions are written out, and has those of division."""

from __future__ import annotations

import math
from collections.abc import Callable

from .....compiler.ir.expr import Apply, Expr, apply, cast
from .....framework.types.dtypes import FLOAT32, FLOAT64, is_float
from . import exponential, trigonometry
from .terms import (
    absolute,
    add,
    both,
    differ,
    divide,
    either,
    equal,
    floor,
    greater,
    less,
    multiply,
    subtract,
    where,
    with_sign_of,
)


def _fmod(x: Expr, y: Expr) -> Expr:
    return apply("fmod", x, y)


def _single_fmod(x: Expr, y: Expr) -> Expr:
    """For float32, with a quotient below 2**24. Each step is then exact in float64."""
    dividend, divisor = (cast(absolute(side), FLOAT64) for side in (x, y))
    rest = subtract(dividend, multiply(floor(divide(dividend, divisor)), divisor))
    return with_sign_of(cast(rest, FLOAT32), x)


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
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}
_FOR_FLOAT32 = _WRITTEN_OUT | {"pow": exponential.single_pow, "fmod": _single_fmod}


def expansion_of(x: Apply) -> Expr | None:
    known = _FOR_FLOAT32 if x.dtype == FLOAT32 else _WRITTEN_OUT if is_float(x.dtype) else {}
    return known[x.function](*x.operands) if x.function in known else None


def needs_library(x: Apply) -> Expr | None:
    """Where its expansion does not hold, if it can fail at all."""
    size, last = absolute(x.operands[0]), absolute(x.operands[-1])
    if x.function == "fmod":
        return either(greater(size, multiply(last, 2.0**24)), equal(last, math.inf))
    return (
        greater(size, trigonometry.LARGEST_ANGLE) if x.function in ("sin", "cos", "tan") else None
    )
