"""Rows for arithmetic, rounding and powers."""

import numpy as np

import opgraph as og

from . import (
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
)

X, ROW, COLUMN = normal(5, 3), normal(3), normal(5, 1)
SIGNED = [np.array([9, -9, 9, -9, -8, 0, 2**53 + 3]), np.array([4, 4, -4, -4, 4, 5, 2])]
NARROW = [integers(-128, 128, 20, dtype="int8"), integers(1, 100, 20, seed=1, dtype="int8")]
EXPONENTS = (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5, 5, -3.0)


def binary(name, reference=None, inputs=(X, ROW), **options):
    return same_name(name, inputs, reference, named=[0], edges=[all_pairs()], **options)


def aligned(name, operation):
    """`y` against the rows, the middle axes and the last axis, and with trailing 1s."""
    function = getattr(og, f"elementwise_{name}")

    def expected(x, rows, middle, last):
        shaped = rows.reshape(-1, 1, 1, 1), middle.reshape(3, 4, 1), last, last
        return [operation(x, y) for y in shaped]

    return Case(
        f"elementwise_{name}",
        lambda x, rows, middle, last: [
            function(x, rows, axis=0),
            function(x, middle, axis=1),
            function(x, last),
            function(x, og.reshape(last, [2, 1, 1]), axis=3),
        ],
        [normal(2, 3, 4, 2), positive(2), positive(3, 4), positive(2, seed=1)],
        expected,
        torch=lambda torch, *tensors: expected(*tensors),
        named=[0, 1],
    )


def divisions(m, x, y):
    rounded = [m.divide(x, y, rounding_mode=mode) for mode in ("floor", "trunc")]
    return [*rounded, m.remainder(x, y), m.fmod(x, y)]


def divided_exactly(x, y):
    return [x // y, (x - np.fmod(x, y)) // y, x % y, np.fmod(x, y)]


ROWS = [
    binary("add"),
    binary("subtract", inputs=(COLUMN, ROW)),
    binary("multiply"),
    binary("divide"),
    binary("maximum"),
    binary("minimum"),
    binary("logaddexp"),
    binary("pow", inputs=(positive(5, 3), ROW)),
    same_name("negative", [X], named=[0], edges=[[SPECIAL]]),
    alike(
        "alpha",
        lambda m, x, y: [m.add(x, y, alpha=2.5), m.sub(x, y, alpha=3)],
        [X, ROW],
        lambda x, y: [x + 2.5 * y, x - 3 * y],
    ),
    alike(
        "operators_with_numbers",
        lambda m, x: [2 - x, 3 / x, x * 0.1 + 1, 2**x, x % 0.7, +x, abs(-x)],
        [X],
    ),
    alike(
        "of_nothing_and_of_one_number",
        lambda m, x, y: [x * y, y + y],
        [normal(0, 3), normal()],
        named=[0],
    ),
    alike(
        "integers_wrap", lambda m, x, y: [x + y, x - y, x * y, -x, abs(x), m.maximum(x, y)], NARROW
    ),
    alike("bools", lambda m, x, y: [x + y, x * y, m.minimum(x, y)], all_pairs([False, True])),
    alike(
        "promotion",
        lambda m, i, u, b, f: [i + u, i * 2.5, i / u, b + 1, f + i, u * b],
        [np.int8([1, -2]), np.uint8([200, 4]), booleans(2), np.float32([0.5, 2])],
        lambda i, u, b, f: [i + u, i * np.float32(2.5), np.float32(i / u), b + 1, f + i, u * b],
        smooth=False,
    ),
    Case(
        "maximum_splits_ties_under_broadcasting",
        og.maximum,
        [[[1.0, 2.0], [1.0, 5.0]], [1.0, 3.0]],
        np.maximum,
        smooth=False,
        gradients=[[[0.5, 0], [0.5, 1]], [1, 1]],
    ),
    Case(
        "minimum_splits_ties_under_broadcasting",
        og.minimum,
        [[[1.0], [4.0]], [1.0, 4.0, 4.0]],
        np.minimum,
        smooth=False,
        gradients=[[[2.5], [1]], [1.5, 0.5, 0.5]],
    ),
    aligned("add", lambda x, y: x + y),
    aligned("sub", lambda x, y: x - y),
    aligned("mul", lambda x, y: x * y),
    aligned("div", lambda x, y: x / y),
    Case(
        "elementwise_mul_of_a_column",
        lambda x, y: [og.elementwise_mul(x, y), og.elementwise_mul(x[:, 0], y)],
        [normal(3, 3), normal(3, 1)],
        lambda x, y: [x * y, x[:, 0] * y[:, 0]],
    ),
    alike(
        "rounding",
        lambda m, x: [m.floor(x), m.ceil(x), m.round(x), m.trunc(x)],
        [X * 4],
        named=[0],
        edges=[[SPECIAL]],
    ),
    alike(
        "round_to_decimals",
        lambda m, x: [m.round(x, decimals=1), m.round(x, decimals=-1), m.frac(x)],
        [[12.25, -7.125, 155.5]],
        lambda x: [[12.2, -7.1, 155.5], [10.0, -10.0, 160.0], [0.25, -0.125, 0.5]],
        smooth=False,
    ),
    alike(
        "rounding_of_integers", lambda m, x: [m.floor(x), m.round(x)], SIGNED[:1], lambda x: [x, x]
    ),
    alike("divisions", divisions, [X * 4, ROW], divided_exactly, named=[0], edges=[all_pairs()]),
    alike("divisions_of_integers", divisions, SIGNED, divided_exactly, edges=[NARROW]),
    Case(
        "division_of_the_lowest_integer",
        lambda x, y: [x // y, x % y],
        [[-(2**63)], [-1]],
        lambda x, y: [x, [0]],
    ),
    alike("no_integers_divided_by_zero", lambda m, x, y: x // y, [integers(0, 1, 0), 0]),
    *(
        alike(f"pow_{e}", lambda m, x, e=e: x**e, [positive(5)], named=[0], edges=[[SPECIAL]])
        for e in EXPONENTS
    ),
    alike(
        "pow_of_integers",
        lambda m, x, y: [m.pow(x, y), x**2, x**7, x**0.5],
        [[2, -3, 1, -1, -1, 5, 0], [10, 3, -2, -3, -4, -1, 0]],
        lambda x, y: [[1024, -27, 1, -1, 1, 0, 1], x**2, x**7, np.float32(x) ** 0.5],
    ),
    Case(
        "square_is_twice_differentiable_at_zero",
        lambda x: og.gradients(og.square(x), x),
        [[0.0, 3.0]],
        lambda x: [2 * x],
        gradients=[[2, 2]],
    ),
    Refusal("add_of_other_shapes", og.add, [normal(2, 3), normal(4)], ["broadcast", "3 != 4"]),
    Refusal("named_dim_fed_as_one", og.add, [normal(1), normal(4)], ["declared as 1"], named=[0]),
    Refusal("subtract_of_bools", og.subtract, [booleans(2)] * 2, ["subtract", "bool"]),
    Refusal("float_alpha", lambda x: og.add(x, x, alpha=0.5), SIGNED[:1], ["alpha", "int64"]),
    Refusal("rounding_mode", lambda x: og.div(x, x, rounding_mode="up"), [X], ["'up'", "floor"]),
    Refusal("remainder_by_zero", og.remainder, [[5, 6], [1, 0]], ["integer division by zero"]),
    Refusal("fmod_by_a_literal_zero", lambda x: og.fmod(x, 0), [[5]], ["integer division by zero"]),
    Refusal("negative_power_of_integers", lambda x: x**-1, [[5]], ["integers", "-1", "cast"]),
    Refusal("floor_of_bools", og.floor, [booleans(2)], ["floor", "bool"]),
    Refusal("misaligned", lambda x, y: og.elementwise_mul(x, y, 0), [X, ROW], ["axis 0", "3 != 5"]),
    Refusal("aligned_past_the_end", lambda x: og.elementwise_add(x, x, 1), [X], ["too many dims"]),
    Refusal("aligned_from_the_back", lambda x: og.elementwise_sub(x, x, -2), [X], ["axis -2"]),
]
