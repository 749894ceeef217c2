"""Exponentials, logarithms, powers, and the hyperbolic and error functions."""

from __future__ import annotations

import math

import numpy as np

from .....compiler.ir.expr import Expr, cast
from .....compiler.ir.terms import (
    absolute,
    add,
    at_most,
    bits,
    both,
    by_width,
    differ,
    divide,
    either,
    equal,
    floor,
    fma,
    fraction_bits,
    from_bits,
    greater,
    less,
    multiply,
    nearest,
    negative,
    polynomial,
    shift_left,
    shift_right,
    sqrt,
    subtract,
    where,
    with_sign_of,
)
from .....framework.types.dtypes import FLOAT32, FLOAT64, INT32

# Each from the constant term up. Those of float32 are minimax fits, and those of float64 Taylor or
# Chebyshev series.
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
_EXP_64 = tuple(1 / math.factorial(n) for n in range(18))
_ATANH_64 = tuple(2 / n for n in range(3, 23, 2))
_TANH_64 = (-0.3333333333333333, 0.1333333333333304, -0.05396825396789384,
            0.021869488518873555, -0.008863235100297065, 0.003592121713787555,
            -0.00145577511739838, 0.0005896591704308033, -0.00023758584039791723,
            9.256153036516744e-05, -3.1190227437815513e-05, 6.479872918951109e-06)  # fmt: skip
_ERF_64 = (0.12837916709551256, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
           0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707,
           -1.492473690741966e-05, 1.6447424703317362e-06, -1.6208483801871705e-07,
           1.3720064546777686e-08, -7.795898827002142e-10)  # fmt: skip
_SCALED_ERFC_64 = (
    0.3078220955665328, 0.5990076675876481, 1.01074215007238, 1.4733766496526481,
    1.8376724945473417, 1.9249846801188655, 1.6343937743230141, 1.040617372212065,
    0.3872988865355512, -0.056040959188195905, -0.17674039074846187, -0.0801399132533446,
    0.03284182429110537, 0.0489249588868122, 0.0025485230857186254, -0.022652182589811564,
    -0.0065343468476189576, 0.010410909142726703, 0.004403902321909627, -0.0048782154445654825,
    -0.0016957184352007623, 0.0017267579849875288,
)  # fmt: skip
# ln(2) in two parts. The first has so few bits that its multiples are exact.
_LN2, _LN2_64 = (
    (0.693359375, math.log(2) - 0.693359375),
    (0.6931471803691238, 1.9082149292705877e-10),
)
_HUGE = 2.0**28  # Its square hides a 1.


def _exp_parts(x: Expr, bias: int = 0, of_two: bool = False) -> tuple[Expr, Expr]:
    """The bits of a number near 1, and an integer that ends in the power of 2 to scale it by."""
    whole, power = nearest(x, 1 if of_two else 1 / math.log(2), bias)
    high, low = by_width(x, _LN2, _LN2_64)
    rest = (
        multiply(subtract(x, whole), high + low)
        if of_two
        else fma(whole, -low, fma(whole, -high, x))
    )
    return bits(polynomial(rest, by_width(x, _EXP, _EXP_64[:14]))), power


def _moderate_exp(x: Expr) -> Expr:
    """Only for `x` between -80 and 80. For a NaN it may give anything."""
    near_one, power = _exp_parts(x)
    return from_bits(add(near_one, shift_left(power, fraction_bits(x))))


def exp(x: Expr, of_two: bool = False) -> Expr:
    """The power of e, or of two."""
    low, high = (
        by_width(x, (-151, 129), (-1076, 1025)) if of_two else by_width(x, (-104, 89), (-746, 710))
    )
    # Underflow takes a slow path in many processors, and masked logits are common: avoid it.
    vanishes, shift = less(x, low), fraction_bits(x)
    x = where(vanishes, 0, at_most(x, high))
    near_one, power = _exp_parts(x, of_two=of_two)
    # The power of 2 goes in by halves, so that results reach down to 0 and up to infinity.
    half = shift_right(power, 1)
    scaled = from_bits(add(near_one, shift_left(half, shift)))
    other_half = add(shift_left(subtract(power, half), shift), by_width(x, 127, 1023) << shift)
    return where(differ(x, x), x, where(vanishes, 0, multiply(scaled, from_bits(other_half))))


def exp_up_to_one(x: Expr) -> Expr:
    """A quicker `exp`, for a float32 `x <= 0` or NaN. It gives 0 for what would not be normal."""
    near_one, power = _exp_parts(x, bias=127)
    found = multiply(from_bits(near_one), from_bits(shift_left(power, 23)))
    return where(less(x, -87), 0, found)


def one_plus_exp(x: Expr) -> Expr:
    """The bits of `1 + exp(x)`, as a sigmoid needs it, without the work for tiny powers."""
    x = at_most(where(less(x, -80), -80, x), by_width(x, 89, 710))
    near_one, power = _exp_parts(x, bias=by_width(x, 126, 1022))
    half_scale = from_bits(shift_left(power, fraction_bits(x)))
    return fma(add(from_bits(near_one), from_bits(near_one)), half_scale, 1)


def expm1(x: Expr) -> Expr:
    small = multiply(x, fma(x, polynomial(x, by_width(x, _EXPM1, _EXP_64[2:])), 1))
    return where(less(absolute(x), 0.7), small, subtract(exp(x), 1))


def log(x: Expr) -> Expr:
    shift, (high, low) = fraction_bits(x), by_width(x, _LN2, _LN2_64)
    tiny = less(x, float(np.finfo(x.dtype).smallest_normal))
    # Take out the power of 2 that leaves a number between the square roots of 1/2 and of 2.
    normal = bits(where(tiny, multiply(x, 2.0**shift), x))
    exponent = shift_right(subtract(normal, by_width(x, 0x3F3504F3, 0x3FE6A09E667F3BCD)), shift)
    rest = subtract(from_bits(subtract(normal, shift_left(exponent, shift))), 1)
    whole = cast(cast(where(tiny, subtract(exponent, shift), exponent), INT32), x.dtype)
    if x.dtype == FLOAT32:
        tail = fma(multiply(rest, rest), polynomial(rest, _LOG), multiply(whole, low))
    else:  # log(1 + r) is 2 atanh(s), in which 2 s = r - r s.
        s = divide(rest, add(rest, 2))
        square = multiply(s, s)
        tail = fma(
            s, fma(square, polynomial(square, _ATANH_64), negative(rest)), multiply(whole, low)
        )
    found = fma(whole, high, add(rest, tail))
    odd = where(equal(x, 0), -math.inf, where(less(x, 0), math.nan, x))
    return where(both(greater(x, 0), less(x, math.inf)), found, odd)


def log1p(x: Expr) -> Expr:
    """The logarithm of the rounded sum, corrected by how much the rounding changed it."""
    total = add(x, 1)
    kept = subtract(total, 1)
    found = multiply(log(total), where(equal(kept, x), 1, divide(x, kept)))
    return where(equal(total, 1), x, found)


def single_pow(x: Expr, y: Expr) -> Expr:
    """For float32. It works in float64, since `exp` magnifies its argument's rounding."""
    base, is_whole, half = absolute(x), equal(floor(y), y), multiply(y, 0.5)
    size = cast(exp(multiply(cast(y, FLOAT64), log(cast(base, FLOAT64)))), FLOAT32)
    size = where(either(equal(y, 0), both(equal(base, 1), either(is_whole, equal(x, 1)))), 1, size)
    signed = where(both(is_whole, differ(floor(half), half)), with_sign_of(size, x), size)
    is_root = both(both(less(x, 0), greater(x, -math.inf)), differ(floor(y), y))
    return where(is_root, math.nan, signed)


def tanh(x: Expr) -> Expr:
    size, square = absolute(x), multiply(x, x)
    small = fma(multiply(size, square), polynomial(square, by_width(x, _TANH, _TANH_64)), size)
    large = subtract(1, divide(2, add(_moderate_exp(multiply(at_most(size, 20), 2)), 1)))
    return with_sign_of(where(greater(size, 0.625), large, small), x)


def _halved_if_large(x: Expr) -> tuple[Expr, Expr]:
    """`exp(x) / 2` overflows later than `exp(x)`, so it is made of `exp(x / 2)`."""
    is_large = greater(size := absolute(x), 80)
    return is_large, where(is_large, multiply(size, 0.5), size)


def sinh(x: Expr) -> Expr:
    is_large, size = _halved_if_large(x)
    grown = expm1(size)
    small = multiply(add(grown, divide(grown, add(grown, 1))), 0.5)
    return with_sign_of(where(is_large, multiply(multiply(grown, 0.5), grown), small), x)


def cosh(x: Expr) -> Expr:
    is_large, size = _halved_if_large(x)
    half = multiply(grown := exp(size), 0.5)
    return where(is_large, multiply(half, grown), add(half, divide(0.5, grown)))


def _inverse(size: Expr, beyond_one: Expr) -> Expr:
    """`log(1 + beyond_one)`, which for a huge `size` is `log(2 * size)`."""
    is_huge = greater(size, _HUGE)
    found = log1p(where(is_huge, subtract(size, 1), beyond_one))
    return where(is_huge, add(found, math.log(2)), found)


def asinh(x: Expr) -> Expr:
    size, square = absolute(x), multiply(x, x)
    return with_sign_of(_inverse(size, add(size, divide(square, add(sqrt(add(square, 1)), 1)))), x)


def acosh(x: Expr) -> Expr:
    rest = subtract(x, 1)
    return where(less(x, 1), math.nan, _inverse(x, add(rest, sqrt(multiply(rest, add(x, 1))))))


def atanh(x: Expr) -> Expr:
    size = absolute(x)
    return with_sign_of(multiply(log1p(divide(add(size, size), subtract(1, size))), 0.5), x)


def erf(x: Expr) -> Expr:
    size = at_most(absolute(x), by_width(x, 4, 6))
    small = fma(size, polynomial(multiply(size, size), by_width(x, _ERF, _ERF_64)), size)
    rest = _moderate_exp(polynomial(size, _LOG_ERFC)) if x.dtype == FLOAT32 else _tail(size)
    return with_sign_of(where(greater(size, 1), subtract(1, rest), small), x)


def erfc(x: Expr) -> Expr:
    found = _tail(at_most(absolute(x), by_width(x, 10.4, 27.3)))
    return where(less(x, 0), subtract(2, found), found)


def _tail(x: Expr) -> Expr:
    """`erfc` of an `x` that is not negative."""
    pole, middle, series = by_width(x, (2, 0.5, _SCALED_ERFC), (4, 0.5625, _SCALED_ERFC_64))
    t = divide(pole, add(x, pole))
    # The square is split into an exact part and a small one, since exp magnifies its rounding.
    coarse = from_bits(both(bits(x), -(1 << by_width(x, 12, 27))))
    fine = multiply(subtract(coarse, x), add(coarse, x))
    scaled = multiply(t, polynomial(subtract(t, middle), series))
    scaled = multiply(scaled, polynomial(fine, by_width(x, _EXP, _EXP_64[:4])))
    return multiply(exp(negative(multiply(coarse, coarse))), scaled)
