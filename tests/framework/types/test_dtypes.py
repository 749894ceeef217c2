"""Promotion by PyTorch's rules, and the casts that lose nothing."""

import numpy as np
import pytest

import opgraph as og
from opgraph.framework.types.dtypes import cast_without_loss


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("int64[2]", "float32[2]", "float32"),
        ("uint8[2]", "int8[2]", "int16"),
        ("bool[2]", "int8[2]", "int8"),
        ("float32[2]", "float64[2]", "float64"),
        ("float32[2]", "float64", "float32"),
        ("int32[2]", "float64", "float64"),
        ("uint8[2]", "int64", "uint8"),
        ("int32", "int64", "int64"),
        ("float16[2]", "bfloat16[2]", "float32"),
        ("bfloat16[2]", "float64[2]", "float64"),
        ("bfloat16[2]", "int64[2]", "bfloat16"),
        ("float16[2]", "float32", "float16"),
        ("bfloat16[2]", np.ones(2), "bfloat16"),
        ("float16[2]", 0.5, "float16"),
        ("int8[2]", 3, "int8"),
        ("int64[2]", 0.5, "float32"),
        ("float64", 0.5, "float64"),
        ("bool[2]", 3, "int64"),
        ("float32[2]", np.ones(2), "float32"),
        ("float32[2]", np.float64(2), "float32"),
    ],
    ids=str,
)
def test_promotion(program, first, second, expected):
    def operand(name, given):
        if not isinstance(given, str):
            return given
        return og.data(name, [2] if "[" in given else [], given.removesuffix("[2]"))

    x, y = operand("x", first), operand("y", second)
    assert (x * y).dtype == (y * x).dtype == expected


def test_division_of_integers_gives_floats(program, evaluate):
    result = evaluate(og.data("x", [1], "int64") / 2, x=[3])
    assert (result.dtype, result.tolist()) == ("float32", [1.5])


@pytest.mark.parametrize("dtype", ["V2", "complex64", "uint32", "floaty", object])
def test_an_unsupported_dtype_is_refused(program, dtype):
    with pytest.raises(og.DTypeError, match="not supported; use one of bool, uint8"):
        og.data("x", [1], dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "survives"),
    [
        ([0.1], "float32", True),
        ([3.0], "int64", True),
        ([0, 1], "bool", True),
        ([2048], "float16", True),
        ([2049], "float16", False),
        ([2**16], "float16", False),
        ([2**24], "float32", True),
        ([2**24 + 1], "float32", False),
        ([2**63 - 1], "float64", False),
        ([0.5], "int64", False),
        ([np.nan], "int64", False),
        ([2.0**63], "int64", False),
        ([2], "bool", False),
        ([-1], "uint8", False),
        (np.array([2**63], "uint64"), "int64", False),
        ([1j], "float32", False),
        (["1"], "int64", False),
    ],
    ids=str,
)
def test_cast_without_loss(values, dtype, survives):
    converted = cast_without_loss(np.asarray(values), np.dtype(dtype))
    if survives:
        np.testing.assert_array_equal(converted, np.array(values, dtype), strict=True)
    else:
        assert converted is None
