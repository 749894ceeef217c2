"""The special functions, where a plain formula would cancel or overflow."""

import numpy as np
import pytest

import opgraph as og

STEP = 2.0**-30


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: og.gradients(og.digamma(x), x)[0], [-1e-17, -1e-14], [1e34, 1e28]),
        (og.i0, [1e308, -1e308], [np.inf, np.inf]),
        (og.lgamma, [-1e308, -3, 0], [np.inf] * 3),
        (og.lgamma, [1 + STEP, 2 - STEP], [-5.375739784311044e-10, -3.9374859519130207e-10]),
    ],
    ids=["trigamma", "i0", "lgamma_poles", "lgamma_roots"],
)
def test_extreme_arguments(program, function, x, expected):
    (found,) = og.Executor(compile=False).run(program, {}, [function(og.constant(x, "float64"))])
    np.testing.assert_allclose(found, expected, 1e-13)
