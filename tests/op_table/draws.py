"""Rows for random draws. The seed is fixed, so each statistical test always gives one answer."""

import numpy as np
from scipy import stats

import opgraph as og

from . import Case, Refusal

MODEL = np.zeros((1000, 4))
WEIGHTS = np.tile([1.0, 0, 3, 6], (4000, 1))
LEVEL = 1e-3


def drawn(name, build, verify, inputs=(MODEL,)):
    return Case(name, build, inputs, None, named=[0], smooth=False, verify=verify)


def follows(distribution):
    def verify(outputs, inputs):
        (x,) = outputs
        assert (x.shape, x.dtype) == (inputs[0].shape, inputs[0].dtype)
        assert stats.kstest(x.ravel(), distribution.cdf).pvalue > LEVEL
        assert stats.pearsonr(x.ravel()[1:], x.ravel()[:-1]).pvalue > LEVEL

    return verify


def assert_frequencies(values, weights):
    counts, weights = np.bincount(values.ravel(), minlength=len(weights)), np.asarray(weights)
    assert not counts[weights == 0].any()
    expected = weights[weights > 0] / weights.sum() * values.size
    assert stats.chisquare(counts[weights > 0], expected).pvalue > LEVEL


def verify_integers(outputs, inputs):
    narrow, by_dim, wide = outputs
    assert (narrow.dtype, by_dim.dtype, by_dim.shape) == ("int8", "int64", (5000,))
    assert_frequencies(narrow + 2, [1] * 5)
    assert_frequencies(by_dim // 100, [1] * 10)
    assert_frequencies(wide % 4, [1] * 4)
    assert_frequencies(wide >> 60, [1] * 4)


def verify_bernoulli(outputs, inputs):
    (x,) = outputs
    assert x.dtype == inputs[0].dtype
    assert (x[:, 0].max(), x[:, 2].min()) == (0, 1)
    assert_frequencies(x[:, 1].astype(int), [3, 1])


def verify_permutation(outputs, inputs):
    np.testing.assert_array_equal(np.sort(outputs[0]), np.arange(1000), strict=True)
    assert stats.spearmanr(outputs[0], np.arange(1000)).pvalue > LEVEL


def verify_multinomial(outputs, inputs):
    repeated, distinct = outputs
    assert repeated.shape == (4000, 5)
    assert_frequencies(repeated, WEIGHTS[0])
    assert_frequencies(distinct[:, 0], WEIGHTS[0])
    assert (np.sort(distinct) == [0, 2, 3]).all()


ROWS = [
    drawn("rand", og.rand_like, follows(stats.uniform())),
    drawn("randn", og.randn_like, follows(stats.norm())),
    drawn("uniform", lambda x: og.uniform(x.shape, -2, 5, x.dtype), follows(stats.uniform(-2, 7))),
    drawn("normal", lambda x: og.normal(x + 3, 0.5), follows(stats.norm(3, 0.5))),
    drawn(
        "randint",
        lambda x: [
            og.randint_like(x, -2, 3, "int8"),
            og.randint(x.shape[0], [5000]),
            og.randint(0, 2**62, x.shape),
        ],
        verify_integers,
    ),
    drawn("bernoulli", og.bernoulli, verify_bernoulli, [np.tile([0, 0.25, 1], (2000, 1))]),
    drawn("randperm", lambda x: og.randperm(x.shape[0]), verify_permutation),
    drawn(
        "multinomial",
        lambda x: [og.multinomial(x, 5, replacement=True), og.multinomial(x, 3)],
        verify_multinomial,
        [WEIGHTS],
    ),
    Refusal("rand_of_integers", lambda: og.rand([2], "int64"), [], ["randint"]),
    Refusal("uniform_backwards", lambda: og.uniform([2], 1, 0), [], ["from 1 up to 0"]),
    Refusal("randint_of_no_range", lambda: og.randint(3, 3, [2]), [], ["from 3 up to 3"]),
    Refusal("randint_beyond_its_dtype", lambda: og.randint(0, 300, [2], "uint8"), [], ["299"]),
    Refusal("randint_beyond_bools", lambda: og.randint(0, 5, [2], "bool"), [], ["bool", "4"]),
    Refusal("randint_without_a_shape", lambda: og.randint(3), [], ["shape"]),
    Refusal("negative_deviation", lambda x: og.normal(0, x), [[1, -2.0]], ["deviation", "-2"]),
    Refusal("probability_above_one", og.bernoulli, [[0.5, 1.5]], ["probability", "1.5"]),
    Refusal("negative_weight", lambda x: og.multinomial(x, 1), [[1, -2.0]], ["weight", "-2"]),
    Refusal("too_few_weights", lambda x: og.multinomial(x, 4), [WEIGHTS[:1]], ["fewer than 4"]),
]
