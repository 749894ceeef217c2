"""Numbers and arrays that no dtype of ours matches exactly."""

import math

import numpy as np
import pytest

import opgraph as og


@pytest.mark.parametrize(
    ("declared", "operand", "dtype"),
    [
        ("float32", np.float16([0.5, 2048]), "float32"),
        ("float64", np.float16([0.5, 2048]), "float64"),
        ("int8", np.uint16([1, 2**16 - 1]), "int32"),
        ("int32", np.uint32([1, 2**32 - 1]), "int64"),
        ("int64", np.uint64([1, 2**63 - 1]), "int64"),
    ],
)
def test_an_array_is_widened_to_hold_its_values(exe, declared, operand, dtype):
    with og.program_guard(og.Program()) as program:
        total = og.data("x", [2], declared) + operand
    (found,) = exe.run(program, {"x": [0, 0]}, [total])
    assert (found.dtype, found.tolist()) == (dtype, operand.tolist())


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("operand", [10**400, -(10**5000), np.uint64([2**63])], ids=range(3))
def test_a_number_beyond_every_dtype_is_refused(dtype, operand):
    with og.program_guard(og.Program()), pytest.raises(og.DTypeError, match="no dtype can hold"):
        og.data("x", [1], dtype) + operand


@pytest.mark.parametrize("convert", [float, int, math.sqrt])
def test_a_variable_is_no_python_number(convert):
    with og.program_guard(og.Program()), pytest.raises(og.ProgramError, match="until a run"):
        convert(og.data("x", []))


def test_an_array_is_cast_to_integers_as_a_variable_is(exe):
    values = np.float32([1e30, np.nan, 2.0**31, -2.5])
    with og.program_guard(og.Program()) as program:
        both = [og.cast(x, "int32") for x in (values, og.constant(values))]
    assert [x.tolist() for x in exe.run(program, {}, both)] == [[0, 0, -(2**31), -2]] * 2


@pytest.mark.parametrize(
    ("dtype", "mask"), [("float64", [[0.1, 0.3]]), ("float32", np.float64([[0.1, 0.3]]))]
)
def test_an_attention_mask_takes_the_dtype_of_the_scores(dtype, mask):
    with og.program_guard(og.Program()):
        x = og.data("x", [2, 2], dtype)
        held = og.scaled_dot_product_attention(x, x, x, mask).op.inputs[3].op.value
    np.testing.assert_array_equal(held, np.array(mask, dtype), strict=True)


def test_without_tolerances_isclose_tells_large_integers_apart(exe):
    with og.program_guard(og.Program()) as program:
        close = og.isclose(og.data("x", [2], "int64"), 2**40, rtol=0, atol=0)
    assert exe.run(program, {"x": [2**40, 2**40 + 1]}, [close])[0].tolist() == [True, False]
