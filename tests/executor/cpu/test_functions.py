"""The functions that are written out inline, against wider floats."""

import math
from fractions import Fraction

import numpy as np
import pytest

import opgraph as og

# Each with its reference, and its largest error in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 3),
    "tanh": (np.tanh, 2),
    "erf": (np.vectorize(math.erf), 2),
    "erfc": (np.vectorize(math.erfc), 8),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "tan": (np.tan, 4),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "atan": (np.arctan, 3),
    "sinh": (np.sinh, 3),
    "cosh": (np.cosh, 3),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 4),
}
WIDER = {"float32": np.float64, "float64": np.longdouble}
# Where a function changes its method, or its result leaves the range of floats.
EDGES = (0, 2**-24, 2**0.5 - 1, 0.625, 0.7, 0.5**0.5, 1, 2**0.5, 4, 6, 10, 10.0546, 10.4, 20, 27.2,
         80, 87.33655, 88.72284, 89, 89.41599, 103.97208, 104, 126, 128, 150, 708.4, 709.7827,
         710.4758, 745.133, 1024, 1075, 1e6, 2**28, np.inf,
         *np.pi / 2 * np.array([0.5, 1, 2, 29, 12345, 636_619]))  # fmt: skip


def arguments(dtype):
    """Bit patterns from all over, usual numbers, and all that lie near an edge or its negative."""
    rng, limits, bits = np.random.default_rng(0), np.finfo(dtype), f"u{np.dtype(dtype).itemsize}"
    edges = np.array([*EDGES, limits.smallest_normal, limits.max], dtype)
    near = np.append(edges, -edges).view(bits)[:, None] + np.arange(-500, 500).astype(bits)
    usual = (rng.normal(size=200_000) * 10 ** rng.uniform(-1, 3, 200_000)).astype(dtype)
    spread = rng.integers(np.iinfo(bits).max, size=300_000, dtype=bits)
    return np.concatenate([spread.view(dtype), usual, near.ravel().view(dtype)])


def assert_within(found, exact, bound, *arguments):
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
    finite, signed = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[signed]), np.signbit(rounded[signed]))
    unit = np.spacing(np.minimum(np.abs(rounded[finite]), np.finfo(found.dtype).max / 1.5))
    error = np.abs(found[finite] - exact[finite]) / unit
    assert error.max() <= bound, [x[finite][error.argmax()] for x in arguments]


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_its_bound(program, fed, feed, name, dtype):
    (reference, bound), x = FUNCTIONS[name], arguments(dtype)
    (found,) = og.Executor().run(program, feed, [getattr(og, name)(fed("n", array=x, dtype=dtype))])
    with np.errstate(all="ignore"):
        assert_within(found, reference(x.astype(WIDER[dtype])), bound, x)


@pytest.mark.parametrize(("base", "lowest", "highest"), [(2, -1074, 1023), (10, -307, 308)])
def test_a_logarithm_is_exact_at_the_powers_of_its_base(program, fed, feed, base, lowest, highest):
    exponents = range(lowest, highest + 1)
    x = fed("n", array=np.array([float(Fraction(base) ** n) for n in exponents]), dtype="float64")
    (found,) = og.Executor().run(program, feed, [getattr(og, f"log{base}")(x)])
    assert found.tolist() == list(exponents)


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("integer", ["int64", "int32", "int8"])
def test_a_cast_truncates_small_and_large_floats_alike(program, fed, feed, dtype, integer):
    x = arguments(dtype)
    x = x[np.abs(x) < 2.0**63]
    (found,) = og.Executor().run(program, feed, [og.cast(fed("n", array=x, dtype=dtype), integer)])
    np.testing.assert_array_equal(found, x.astype("int64").astype(integer))


@pytest.mark.parametrize("dtype", WIDER)
def test_one_plus_exp_has_the_bits_of_its_two_steps(program, fed, feed, dtype):
    x, run = fed("n", array=arguments(dtype), dtype=dtype), og.Executor().run
    (power,), (found,) = (run(program, feed, [y]) for y in (og.exp(x), 1 + og.exp(x)))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, 1 + power)


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize(
    ("name", "reference", "bound"),
    [("pow", np.power, 1), ("atan2", np.arctan2, 4), ("fmod", np.fmod, 0)],
)
def test_a_function_of_two_is_within_its_bound(program, fed, feed, name, reference, bound, dtype):
    special = np.array([0, 1e-45, 0.5, 1, 2, 3, 2**24 - 1, 2**24, 1e38, np.inf, np.nan], dtype)
    pairs = np.meshgrid(*[np.append(special, -special)] * 2)
    usual = arguments(dtype)[250_000:500_000]
    x, y = map(np.append, pairs, (usual, np.roll(usual, 1)))
    result = getattr(og, name)(*(fed("n", array=side, dtype=dtype) for side in (x, y)))
    (found,) = og.Executor().run(program, feed, [result])
    with np.errstate(all="ignore"):
        assert_within(found, reference(x.astype(WIDER[dtype]), y), bound, x, y)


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
