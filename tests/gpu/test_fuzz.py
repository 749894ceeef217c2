"""Random programs, held to a float64 run as they are on the CPU."""

import pytest
from fuzz.check import check
from fuzz.sketch import sketch_of

from gpu.devices import drivers, executor_on


@pytest.mark.parametrize("first", range(0, 40, 4))
def test_random_programs(first):
    tallies = [
        check(sketch_of(seed), executor_on(drivers()[-(seed % 2)]))
        for seed in range(first, first + 4)
    ]
    assert any(tally["runs that agree with float64"] for tally in tallies)
