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
