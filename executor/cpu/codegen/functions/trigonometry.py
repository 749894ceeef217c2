"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math

from .....compiler.ir.expr import Expr, cast, number
from .....compiler.ir.terms import (
    absolute,
    add,
    bits,
    both,
    by_width,
    divide,
    equal,
    fma,
    greater,
    less,
    multiply,
    nearest,
    negative,
    polynomial,
    sqrt,
    subtract,
    where,
    with_sign_of,
)
from .....framework.types.dtypes import FLOAT64

LARGEST_ANGLE = 1e6  # Beyond it, the multiples of the parts below are not exact.

# pi / 2 in parts of at most 33 bits.
_QUARTER_TURN = (
    1.5707963267341256,
    6.077100506303966e-11,
    2.0222662487111665e-21,
    8.4784276603689e-32,
)
# Each from the constant term up, in the square of the argument.
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 9))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(9))
_ATAN = (-0.333333318, 0.199995403, -0.142639498, 0.107436683, -0.0645171887)
_ATAN_64 = (-0.3333333333333333, 0.19999999999995516, -0.14285714284665682, 0.11111111015187018,
            -0.0909090457530649, 0.07692183125376892, -0.06664510525508936, 0.05858140904866328,
            -0.050854078345894844, 0.03923044778479309, -0.019175404711104935)  # fmt: skip


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The nearest number of quarter turns, and the sine and cosine of what that leaves of `x`."""
    whole, turns = nearest(rest := cast(x, FLOAT64), 2 / math.pi)
    for part in by_width(x, (_QUARTER_TURN[0], sum(_QUARTER_TURN[1:])), _QUARTER_TURN):
        rest = fma(whole, -part, rest)
    rest = cast(rest, x.dtype)
    square = multiply(rest, rest)
    sine = fma(multiply(rest, square), polynomial(square, by_width(x, _SIN[:4], _SIN)), rest)
    cosine = polynomial(square, by_width(x, _COS[:6], _COS))
    return cast(turns, bits(x).dtype), where(equal(x, 0), x, sine), cosine


def _sine(turns: Expr, sine: Expr, cosine: Expr) -> Expr:
    found = where(equal(both(turns, 1), 0), sine, cosine)
    return where(equal(both(turns, 2), 0), found, negative(found))


def sin(x: Expr) -> Expr:
    return _sine(*_reduced(x))


def cos(x: Expr) -> Expr:
    turns, sine, cosine = _reduced(x)
    return _sine(add(turns, 1), sine, cosine)


def tan(x: Expr) -> Expr:
    return divide(sin(x), cos(x))


def atan2(y: Expr, x: Expr) -> Expr:
    """The angle within an eighth of a turn, mirrored into its place."""
    across, up = absolute(x), absolute(y)
    is_steep = greater(up, across)
    slope = divide(where(is_steep, across, up), where(is_steep, up, across))
    slope = where(equal(up, across), where(equal(up, 0), 0, number(1, x.dtype)), slope)
    is_high = greater(slope, math.sqrt(2) - 1)
    t = where(is_high, divide(subtract(slope, 1), add(slope, 1)), slope)
    square = multiply(t, t)
    angle = fma(multiply(t, square), polynomial(square, by_width(x, _ATAN, _ATAN_64)), t)
    angle = where(is_high, add(angle, math.pi / 4), angle)
    angle = where(is_steep, subtract(math.pi / 2, angle), angle)
    return with_sign_of(where(less(bits(x), 0), subtract(math.pi, angle), angle), y)


def atan(x: Expr) -> Expr:
    return atan2(x, number(1, x.dtype))


def _other_side(x: Expr) -> Expr:
    return sqrt(multiply(subtract(1, x), add(1, x)))


def asin(x: Expr) -> Expr:
    return atan2(x, _other_side(x))


def acos(x: Expr) -> Expr:
    return atan2(_other_side(x), x)
