"""The float32 functions that are written out inline, against float64."""

import math

import numpy as np
import pytest
from scipy import special

import opgraph as og

# Each with its reference, and its largest error in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 3),
    "tanh": (np.tanh, 2),
    "erf": (special.erf, 2),
    "erfc": (special.erfc, 8),
}
TINY, LARGEST = np.finfo(np.float32).smallest_normal, np.finfo(np.float32).max
# Where a function changes its method, or its result leaves float32's range.
EDGES = (0, TINY, 2**-24, 0.625, 0.7, 0.5**0.5, 1, 2**0.5, 4, 10, 10.0546, 10.4, 87.33655, 88.72284,
         89, 103.97208, 104, LARGEST, np.inf)  # fmt: skip


@pytest.fixture(scope="module")
def arguments():
    """Every 4,099th bit pattern, and all that lie near an edge or its negative."""
    edges = np.float32([*EDGES, *np.negative(EDGES)]).view(np.uint32).astype(np.int64)
    bits = [np.arange(0, 2**32, 4099), (edges[:, None] + np.arange(-500, 500)).ravel()]
    return np.concatenate(bits).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_its_bound(program, fed, feed, arguments, name):
    reference, bound = FUNCTIONS[name]
    (found,) = og.Executor().run(program, feed, [getattr(og, name)(fed("n", array=arguments))])
    with np.errstate(all="ignore"):
        exact = reference(arguments.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite, signed = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[signed]), np.signbit(rounded[signed]))
    unit = np.spacing(np.minimum(np.abs(rounded[finite]), np.float32(2.0**127)))
    error = np.abs(found[finite] - exact[finite]) / unit
    assert error.max() <= bound, arguments[finite][error.argmax()]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int64"])
def test_division_agrees_on_every_pair_of_special_values(fed, agree, dtype):
    if dtype.startswith("float"):
        values = [0.0, -0.0, 0.1, 1, -1, 3, -7.5, 1e30, 1e-30, np.inf, -np.inf, np.nan]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [n for n in (low, low + 1, -7, -1, 1, 2, 7, high) if n >= low and n]
    x, y = fed(array=np.array(values)[:, None], dtype=dtype), fed(array=values, dtype=dtype)
    agree(x // y, x % y, og.fmod(x, y), og.maximum(x, y), og.minimum(x, y), tolerance=0)


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_the_reference_error_functions_are_the_c_librarys(program, name):
    spread = np.random.default_rng(0).uniform(-29, 29, 20_000)
    x = np.concatenate([spread, 10.0 ** np.arange(-320, 3), [-0.0, np.inf, -np.inf, np.nan]])
    (found,) = og.Executor(compile=False).run(program, {}, [getattr(og, name)(x)])
    exact = np.array(list(map(getattr(math, name), x)))
    np.testing.assert_allclose(found, exact, rtol=2e-15, atol=2e-323)
    np.testing.assert_array_equal(np.signbit(found[:-1]), np.signbit(exact[:-1]))
