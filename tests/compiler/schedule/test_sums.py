"""Long float32 sums stay accurate in every direction. Equal terms are the worst case."""

import numpy as np
import pytest

import opgraph as og


def tenths(fed, shape, named):
    return fed(*("abcd"[: len(shape)] if named else shape), array=np.full(shape, 0.1))


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1_000_000,), (0,)),
        ((2, 500_000), (1,)),
        ((200_000, 5), (0,)),
        ((3, 100_000, 3), (1,)),
        ((16, 20_000, 2), (0, 1)),
        ((100_000, 3, 4), (0, 2)),
        ((2, 3, 100_000, 4), (0, 2)),
    ],
    ids=str,
)
def test_a_long_sum(fed, agree, shape, axes, named):
    agree(og.sum(tenths(fed, shape, named), axes), tolerance=2e-5)


@pytest.mark.parametrize("named", [False, True])
def test_a_column_sum_is_not_fused_into_rows_that_make_it_long(fed, agree, named):
    x = tenths(fed, (8, 100_000, 2), named)
    agree(og.sum(x, (1, 2)), og.sum(x, (0, 1)), tolerance=2e-5)


@pytest.mark.parametrize("named", [False, True])
def test_a_long_product(fed, agree, program, feed, named):
    x = tenths(fed, (500_000, 2), named)
    (found,) = og.Executor().run(program, feed, [og.transpose(x, [1, 0]) @ x])
    np.testing.assert_allclose(found, np.full((2, 2), 5000.0), 2e-5)


def test_a_long_running_sum(fed, program, feed):
    (found,) = og.Executor().run(program, feed, [og.cumsum(tenths(fed, (500_000,), False), 0)])
    np.testing.assert_allclose(found, np.arange(1, 500_001) / 10, 1e-6)
