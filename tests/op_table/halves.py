"""Runs a row of the op table in half precision, and measures errors in that dtype's last place."""

import numpy as np

import opgraph as og
from opgraph.framework.types.dtypes import float_limits, is_float

from . import Case, normal, rows
from .harness import Built, dtypes_of, in_dtype


def half_cases():
    """The rows with float inputs. Draws are left out: in float64 they are other numbers."""
    found = rows(Case).items()
    return {key: case for key, case in found if len(dtypes_of(case)) > 1 and case.reference}


def rounded_inputs(case, half):
    """The inputs in `half`, and the same values in float64."""
    with np.errstate(over="ignore"):
        arrays = in_dtype(case.inputs, half)
    return arrays, [x.astype("float64") if x.dtype == half else x for x in arrays]


def cotangent(shape):
    """Values that both halves hold exactly."""
    return np.round(normal(*shape, seed=9) * 16) / 16


def outputs_and_gradients(case, arrays, compile=False):
    built = Built(case, arrays)
    outputs = built.run(arrays, built.outputs)
    targets = [
        (x, found) for x, found in zip(built.outputs, outputs, strict=True) if is_float(x.dtype)
    ]
    inputs = [x for i, x in enumerate(built.inputs) if is_float(x.dtype) and i not in case.fixed]
    gradients = []
    if targets and inputs:
        with og.program_guard(built.program):
            seeds = [cotangent(found.shape) for _, found in targets]
            found = og.gradients([x for x, _ in targets], inputs, seeds)
            gradients = [
                og.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)
            ]
    return built.run(arrays, built.outputs + gradients, compile)


def error_in_places(found, exact, half):
    """The largest error, in last places of the largest value. NaN if only one side is finite."""
    if not is_float(found.dtype):
        return 0 if np.array_equal(found, exact) else np.inf
    with np.errstate(over="ignore"):  # A value beyond the dtype's range must be infinite.
        exact = np.where(np.isinf(exact.astype(half)), exact.astype(half).astype("float64"), exact)
    found, finite = found.astype("float64"), np.isfinite(exact)
    if not np.array_equal(found[~finite], exact[~finite], equal_nan=True):
        return np.nan
    size = max(np.abs(exact[finite]).max(initial=0), 2.0**-14)
    return (
        np.abs(found[finite] - exact[finite]).max(initial=0) / size / float(float_limits(half).eps)
    )
