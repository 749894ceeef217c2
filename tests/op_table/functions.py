"""Rows for the functions of one element, comparisons and logic."""

import numpy as np
from scipy import special

import opgraph as og

from . import (
    INF,
    NAN,
    SPECIAL,
    Case,
    Refusal,
    alike,
    all_pairs,
    booleans,
    integers,
    normal,
    positive,
    same_name,
    uniform,
)

X, POSITIVE, SMALL = normal(19), positive(19), uniform(-0.9, 0.9, 19)
POWERS = np.arange(-20.0, 40)


def unary(name, x=X, reference=None):
    return same_name(name, [x], reference, named=[0], edges=[[SPECIAL]])


def exact_logarithms(outputs, inputs):
    np.testing.assert_array_equal(outputs[0], POWERS)
    np.testing.assert_array_equal(outputs[1], np.arange(10))


def comparisons(m, x, y):
    return [x == y, x != y, x < y, x <= y, x > y, x >= y]


def logic(m, x, y):
    return [m.logical_and(x, y), m.logical_or(x, y), m.logical_xor(x, y), m.logical_not(x)]


ROWS = [
    *map(unary, ["abs", "sign", "exp", "exp2", "expm1", "square", "sin", "cos", "atan"]),
    *map(unary, ["sinh", "cosh", "tanh", "asinh"]),
    *(unary(name, POSITIVE) for name in ["log", "log2", "log10", "sqrt", "reciprocal"]),
    *(unary(name, SMALL) for name in ["log1p", "tan", "asin", "acos", "atanh"]),
    unary("acosh", POSITIVE + 1),
    unary("rsqrt", POSITIVE, lambda x: x**-0.5),
    unary("erf", X, special.erf),
    unary("erfc", X, special.erfc),
    same_name("atan2", [normal(5, 3), normal(3)], named=[0], edges=[all_pairs()]),
    alike(
        "tails_keep_their_digits",
        lambda m, x, y: [
            m.expm1(x) / x,
            m.log1p(x) / x,
            m.tanh(x) / x,
            m.erf(x) / x,
            m.log(m.erfc(y)),
        ],
        [[1e-20, -1e-20], [8.0]],
        lambda x, y: [x / x, x / x, x / x, special.erf(x) / x, np.log(special.erfc(y))],
        smooth=False,
        fixed=[0, 1],
    ),
    Case(
        "logarithms_of_powers",
        lambda x, y: [og.log2(x), og.log10(y)],
        [2**POWERS, 10.0 ** np.arange(10)],
        None,
        verify=exact_logarithms,
        fixed=[0, 1],
    ),
    alike(
        "functions_of_integers_give_float32",
        lambda m, x: [m.exp(x), m.sin(x), m.sqrt(x)],
        [integers(0, 5, 4)],
        lambda x: [f(np.float32(x)) for f in (np.exp, np.sin, np.sqrt)],
    ),
    same_name("clip", [normal(6, 3), normal(3) - 1, normal(6, 1) + 0.5], named=[0, 2]),
    alike(
        "clip_on_its_bounds",
        lambda m, x, y: [
            m.clip(x, y, None),
            m.clip(x, None, y),
            m.clip(x, y, -y),
            m.clip(x, -1, 1.5),
        ],
        all_pairs(),
        smooth=False,
    ),
    alike("clip_of_integers", lambda m, x: m.clip(x, 0, 3), [integers(-5, 9, 9, dtype="int16")]),
    alike(
        "kinds_of_number",
        lambda m, x: [m.isnan(x), m.isinf(x), m.isfinite(x)],
        [SPECIAL],
        named=[0],
        edges=[[integers(0, 5, 3)], [booleans(3)]],
        smooth=False,
    ),
    alike(
        "isclose",
        lambda m, x, y: [m.isclose(x, y), m.isclose(x, y, 0.3, 0.1, True)],
        all_pairs(),
        named=[0, 1],
        smooth=False,
    ),
    alike(
        "nan_to_num",
        lambda m, x: m.nan_to_num(x, nan=1.0, posinf=2.0, neginf=-3.0),
        [[NAN, INF, -INF, 0.5]],
        named=[0],
    ),
    alike("nan_to_num_by_default", lambda m, x: m.nan_to_num(x), [X], edges=[[SPECIAL]]),
    same_name(
        "lerp", [normal(5, 3), normal(3), uniform(0, 1, 5, 1)], lambda a, b, w: a + w * (b - a)
    ),
    same_name("where", [booleans(5, 1), normal(5, 3), normal(3)], named=[0, 1]),
    alike(
        "masked_fill",
        lambda m, x, mask, value: [m.masked_fill(x, mask, value), m.masked_fill(x, mask, -1e4)],
        [normal(5, 3), booleans(3), 2.0],
        lambda x, mask, value: [np.where(mask, value, x), np.where(mask, -1e4, x)],
        named=[0],
    ),
    alike(
        "comparisons",
        comparisons,
        all_pairs(),
        named=[0, 1],
        edges=[all_pairs([False, True])],
        smooth=False,
    ),
    alike("comparisons_of_unsigned", comparisons, all_pairs(np.uint8([0, 1, 200]))),
    Case(
        "comparison_beyond_a_dtype",
        lambda x: [x < 300, x > -1],
        [np.uint8([0, 255])],
        lambda x: [[True, True]] * 2,
    ),
    alike(
        "logic", logic, all_pairs(), named=[0, 1], edges=[all_pairs([False, True])], smooth=False
    ),
    alike(
        "bits",
        lambda m, x, y: [x & y, x | y, x ^ y, ~x],
        [integers(-99, 99, 5, 3), integers(-99, 99, 3)],
        named=[0],
        edges=[all_pairs([False, True])],
    ),
    alike(
        "shifts",
        lambda m, x, y: [x << y, x >> y],
        all_pairs(np.array([-70, -1, 0, 1, 5, 63, 64])),
        edges=[all_pairs(np.int8([-70, -1, 0, 3, 7, 8])), all_pairs(np.uint8([0, 3, 8, 200]))],
    ),
    Refusal("clip_without_bounds", og.clip, [X], ["min, max or both"]),
    Refusal("where_on_floats", og.where, [X, X, X], ["condition", "bools"]),
    Refusal("masked_fill_by_floats", lambda x: og.masked_fill(x, x, 0), [X], ["mask", "bools"]),
    Refusal("masked_fill_with_many", lambda x: og.masked_fill(x, x > 0, x), [X], ["one value"]),
    Refusal(
        "masked_fill_of_integers_with_infinity",
        lambda x: og.masked_fill(x, x > 0, -INF),
        [[1]],
        ["int64", "-inf"],
    ),
    Refusal("bits_of_floats", og.bitwise_and, [X, X], ["bitwise_and", "float32"]),
    Refusal("shift_of_floats", lambda x: x << 1, [X], ["bitwise_left_shift", "integers"]),
    Refusal("negative_tolerance", lambda x: og.isclose(x, x, -1), [X], ["tolerances", "-1"]),
]
