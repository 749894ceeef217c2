"""A few random programs, and that the checker of them can fail. More: see tests/fuzz."""

import numpy as np
import pytest
from fuzz.check import assert_as_close, check_seed


@pytest.mark.parametrize("first", range(0, 24, 4))
def test_random_programs_agree_with_the_reference_kernels(first):
    assert sum(map(check_seed, range(first, first + 4))) > 0


@pytest.mark.parametrize("found", [[1.001, np.inf], [np.nan, np.inf], [1, np.nan], [1, -np.inf]])
def test_the_comparison_sees_a_wrong_number(found):
    expected = np.array([1, np.inf])
    with pytest.raises(AssertionError, match="1 of 2 are wrong"):
        assert_as_close(np.array(found), expected, expected, "x")
