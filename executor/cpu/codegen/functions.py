"""Scalar functions written out in simpler ones, so that they run on vectors.

The float32 ones are minimax polynomials, within a few units in the last place, and exact about NaN,
the infinities and the zeros. All others are calls into the C library, lane by lane.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ....compiler.ir.expr import Apply, Expr, apply, cast, number
from ....framework.types.dtypes import FLOAT32, INT32, Number, is_float

# Each from the constant term up.
_EXP = (1, 1, 0.499999934, 0.166665205, 0.0416683899, 0.00836873577, 0.00138145577)
_EXPM1 = (0.5, 0.166666725, 0.0416666186, 0.00833260188, 0.00138904849, 2.0100566e-4, 2.47807693e-5)
_LOG = (-0.499999883, 0.333333256, -0.250015858, 0.200019777, -0.166090231, 0.141817616,
        -0.132434294, 0.129048155, -0.0762098778)  # fmt: skip
_TANH = (-0.333332839, 0.133314912, -0.0537434953, 0.020650579, -0.00571703656)
_ERF = (0.12837917, -0.376126258, 0.112835851, -0.0268538119, 0.00518832756, -8.01019252e-4,
        7.85385769e-5)  # fmt: skip
_LOG_ERFC = (1.8804023e-4, -1.12957842, -0.633219893, -0.108418577, 0.0252082567, -0.00420456187,
             4.41336377e-4, -2.168685e-5)  # fmt: skip
_SCALED_ERFC = (0.510791354, 0.687160695, 0.558943512, 0.145767398, -0.172044459, -0.103623161,
                0.0979884653, 0.0533715332, -0.0758595136, -0.0125435398, 0.0361388905)  # fmt: skip
_LN2_HIGH = 0.693359375  # has so few bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it leaves a float's nearest integer in the low bits.

Term = Expr | Number


def _function(name: str) -> Callable[..., Expr]:
    def call(*operands: Term) -> Expr:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Expr))
        return apply(name, *(x if isinstance(x, Expr) else number(x, dtype) for x in operands))

    return call


add, subtract, multiply, divide = map(_function, ("add", "subtract", "multiply", "divide"))
less, greater, equal, differ = map(_function, ("less", "greater", "equal", "not_equal"))
fma, where, negative, absolute = map(_function, ("multiply_add", "where", "negative", "abs"))
both, floor, fmod = map(_function, ("bitwise_and", "floor", "fmod"))
shift_left, shift_right = map(_function, ("bitwise_left_shift", "bitwise_right_shift"))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = number(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _bits(x: Expr) -> Expr:
    return cast(x, INT32, "bitcast")


def _from_bits(x: Expr) -> Expr:
    return cast(x, FLOAT32, "bitcast")


def _with_sign_of(size: Expr, x: Expr) -> Expr:
    return _from_bits(apply("bitwise_or", _bits(size), both(_bits(x), -(2**31))))


def _at_most(x: Expr, limit: Number) -> Expr:
    """`minimum` in one instruction, since the limit is no NaN."""
    return where(less(limit, x), limit, x)


def _exp_parts(x: Expr, bias: int = 0) -> tuple[Expr, Expr]:
    """The bits of a number near 1, and an integer that ends in the power of 2 to scale it by."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER + bias)
    whole = subtract(shifted, _ROUNDER + bias)
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return _bits(_polynomial(rest, _EXP)), _bits(shifted)


def _moderate_exp(x: Expr) -> Expr:
    """Only for `x` between -80 and 80. For a NaN it may give anything."""
    near_one, power = _exp_parts(x)
    return _from_bits(add(near_one, shift_left(power, 23)))


def _exp(x: Expr) -> Expr:
    # Underflow takes a slow path in many processors, and masked logits are common: avoid it.
    vanishes = less(x, -104)
    x = where(vanishes, 0, _at_most(x, 89))
    near_one, power = _exp_parts(x)
    # The power of 2 goes in by halves, so that results reach down to 0 and up to infinity.
    half = shift_right(power, 1)
    scaled = _from_bits(add(near_one, shift_left(half, 23)))
    other_half = _from_bits(add(shift_left(subtract(power, half), 23), 127 << 23))
    return where(differ(x, x), x, where(vanishes, 0, multiply(scaled, other_half)))


def exp_up_to_one(x: Expr) -> Expr:
    """A quicker `exp`, for `x <= 0` or NaN. It gives 0 where the result would not be normal."""
    near_one, power = _exp_parts(x, bias=127)
    found = multiply(_from_bits(near_one), _from_bits(shift_left(power, 23)))
    return where(less(x, -87), 0, found)


def _expm1(x: Expr) -> Expr:
    small = multiply(x, fma(x, _polynomial(x, _EXPM1), 1))
    return where(less(absolute(x), 0.7), small, subtract(_exp(x), 1))


def _log(x: Expr) -> Expr:
    tiny = less(x, 2.0**-126)
    # Take out the power of 2 that leaves a number between the square roots of 1/2 and of 2.
    bits = _bits(where(tiny, multiply(x, 2.0**23), x))
    exponent = shift_right(subtract(bits, 0x3F3504F3), 23)
    rest = subtract(_from_bits(subtract(bits, shift_left(exponent, 23))), 1)
    whole = cast(where(tiny, subtract(exponent, 23), exponent), FLOAT32)
    tail = fma(multiply(rest, rest), _polynomial(rest, _LOG), multiply(whole, _LN2_LOW))
    found = fma(whole, _LN2_HIGH, add(rest, tail))
    odd = where(equal(x, 0), -math.inf, where(less(x, 0), math.nan, x))
    return where(both(greater(x, 0), less(x, math.inf)), found, odd)


def _log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, corrected by how much the rounding changed it."""
    total = add(x, 1)
    kept = subtract(total, 1)
    found = multiply(_log(total), where(equal(kept, x), 1, divide(x, kept)))
    return where(equal(total, 1), x, found)


def _tanh(x: Expr) -> Expr:
    size, square = absolute(x), multiply(x, x)
    small = fma(multiply(size, square), _polynomial(square, _TANH), size)
    large = subtract(1, divide(2, add(_moderate_exp(multiply(_at_most(size, 10), 2)), 1)))
    return _with_sign_of(where(greater(size, 0.625), large, small), x)


def _erf(x: Expr) -> Expr:
    size = _at_most(absolute(x), 4)
    small = fma(size, _polynomial(multiply(size, size), _ERF), size)
    large = subtract(1, _moderate_exp(_polynomial(size, _LOG_ERFC)))
    return _with_sign_of(where(greater(size, 1), large, small), x)


def _erfc(x: Expr) -> Expr:
    size = _at_most(absolute(x), 10.4)
    t = divide(2, add(size, 2))
    # The square is split into an exact part and a small one, since exp magnifies its rounding.
    coarse = _from_bits(both(_bits(size), -(1 << 12)))
    fine = multiply(subtract(coarse, size), add(coarse, size))
    scaled = multiply(t, _polynomial(subtract(t, 0.5), _SCALED_ERFC))
    scaled = multiply(scaled, _polynomial(fine, _EXP))
    found = multiply(_exp(negative(multiply(coarse, coarse))), scaled)
    return where(less(x, 0), subtract(2, found), found)


def _overshoots(x: Expr, y: Expr) -> Expr:
    """Whether truncating `x / y` gives one more than rounding it down."""
    rest = fmod(x, y)
    return both(differ(rest, 0), differ(less(rest, 0), less(y, 0)))


def _remainder(x: Expr, y: Expr) -> Expr:
    return where(_overshoots(x, y), add(fmod(x, y), y), fmod(x, y))


def _floor_divide(x: Expr, y: Expr) -> Expr:
    """Python's: the quotient that goes with the remainder, which `floor(x / y)` is not always."""
    nearly = divide(subtract(x, fmod(x, y)), y)
    nearly = where(_overshoots(x, y), subtract(nearly, 1), nearly)
    below = floor(nearly)
    whole = where(greater(subtract(nearly, below), 0.5), add(below, 1), below)
    plain = divide(x, y)
    return where(equal(y, 0), plain, where(equal(nearly, 0), multiply(plain, 0), whole))


_FOR_FLOAT32 = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "erfc": _erfc,
}
_FOR_FLOATS = {"remainder": _remainder, "floor_divide": _floor_divide}


def expansion_of(x: Apply) -> Expr | None:
    if x.dtype == FLOAT32 and x.function in _FOR_FLOAT32:
        return _FOR_FLOAT32[x.function](*x.operands)
    if is_float(x.dtype) and x.function in _FOR_FLOATS:
        return _FOR_FLOATS[x.function](*x.operands)
    return None
