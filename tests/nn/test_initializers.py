"""Each initializer against the distribution that it names."""

import numpy as np
import pytest
from scipy import stats

import opgraph as og
from opgraph.initializer import (
    Constant,
    KaimingNormal,
    KaimingUniform,
    Normal,
    TruncatedNormal,
    Uniform,
    XavierNormal,
    XavierUniform,
)

SHAPE, FAN_IN, FAN_OUT = [100, 50, 2, 2], 200, 400


def within(bound):
    return stats.uniform(-bound, 2 * bound)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("initializer", "distribution"),
    [
        (Uniform(-1, 3), stats.uniform(-1, 4)),
        (Normal(1, 2), stats.norm(1, 2)),
        (TruncatedNormal(), stats.truncnorm(-2, 2)),
        (TruncatedNormal(std=0.02), stats.truncnorm(-100, 100, 0, 0.02)),
        (TruncatedNormal(1, 0.5, 6, 7), stats.truncnorm(10, 12, 1, 0.5)),
        (XavierUniform(2), within(2 * np.sqrt(6 / (FAN_IN + FAN_OUT)))),
        (XavierNormal(), stats.norm(0, np.sqrt(2 / (FAN_IN + FAN_OUT)))),
        (KaimingUniform(np.sqrt(5)), within(1 / np.sqrt(FAN_IN))),
        (KaimingNormal(mode="fan_out", nonlinearity="relu"), stats.norm(0, np.sqrt(2 / FAN_OUT))),
    ],
)
def test_distribution(program, initializer, distribution, dtype):
    values = program.scope[og.create_parameter(SHAPE, dtype, initializer=initializer)].ravel()
    low, high = distribution.support()
    assert values.dtype == dtype
    assert low <= values.min()
    assert values.max() <= high
    assert stats.kstest(values, distribution.cdf).statistic < 0.015


def test_constant(program):
    assert program.scope[og.create_parameter([2], initializer=Constant(3))].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Uniform(1, 0), "upper bound b must be at least 1"),
        (lambda: Normal(std=-1), "std must be at least 0"),
        (lambda: TruncatedNormal(std=0), "above 0"),
        (lambda: KaimingNormal(mode="in"), "mode must be one of"),
        (lambda: og.create_parameter([3], initializer=XavierUniform()), "two axes or more"),
    ],
)
def test_mistakes_are_named(program, make, message):
    with pytest.raises(og.Error, match=message):
        make()
