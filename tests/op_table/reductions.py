"""Rows for reductions, running sums and products, and sorting."""

import numpy as np
from scipy import special

import opgraph as og

from . import INF, NAN, Case, Refusal, alike, booleans, integers, normal, same_name

X, MATRIX = normal(4, 3, 5), normal(4, 5)
TIES = np.array([[2.0, 0, 2, -2, 1], [0, 0, 0, 0, 0], [3, 0, 0, 4, 0], [-1, -1, 5, -1, 5]])
ODD = np.array([[1, NAN, 3, NAN, 0], [INF, 1, INF, 2, 0], [-INF] * 5, [-INF, 0, INF, -0.0, 1]])
EMPTY = normal(0, 5)


def reduction(name, reference=None, edges=(), smooth=True):
    """Over a middle axis, and over two that are apart."""

    def expression(function, x):
        return [function(x, axis=1), function(x, axis=(-1, 0), keepdims=True)]

    return alike(
        name,
        lambda m, x: expression(getattr(m, name), x),
        [X],
        lambda x: expression(reference or getattr(np, name), x),
        named=[0],
        edges=[[edge] for edge in edges],
        smooth=smooth,
    )


def norm(p):
    def expected(x):
        return [np.linalg.norm(x, p, 1), np.linalg.norm(x.ravel(), p).reshape(1, 1)]

    return alike(
        f"norm_{p}",
        lambda m, x: [m.norm(x, p, 1), m.norm(x, p, (0, 1), True)],
        [MATRIX],
        expected,
        named=[0],
        edges=[[TIES]],
    )


def sample(function):
    return lambda x, **options: function(x, ddof=1, **options)


def by_order(x, axis, sign, count=None):
    order = np.argsort(sign * x, axis, stable=True).take(range(count or x.shape[axis]), axis)
    return [np.take_along_axis(x, order, axis), order]


ROWS = [
    reduction("sum", edges=[ODD, EMPTY]),
    reduction("mean", edges=[ODD, EMPTY]),
    reduction("amax", edges=[TIES, ODD]),
    reduction("amin", edges=[TIES, ODD]),
    reduction("var", sample(np.var), [TIES, ODD]),
    reduction("std", sample(np.std), [TIES]),
    reduction("logsumexp", special.logsumexp, [ODD, EMPTY, TIES * 500]),
    reduction("any", edges=[TIES, ODD, EMPTY], smooth=False),
    reduction("all", edges=[TIES, ODD, EMPTY], smooth=False),
    alike("of_everything", lambda m, x: [m.sum(x), m.mean(x), m.max(x), m.min(x), m.prod(x)], [X]),
    alike(
        "of_one_number",
        lambda m, x: [m.sum(x, 0), m.amax(x, -1), m.prod(x, 0), m.argmax(x, 0), m.logsumexp(x, 0)],
        [1.5],
        lambda x: [x, x, x, 0, x],
    ),
    alike(
        "of_integers",
        lambda m, x: [m.sum(x, 0), m.prod(x, 1), m.amax(x, 1), m.cumsum(x, 1), m.cumprod(x, 0)],
        [integers(-100, 100, 4, 5, dtype="int8")],
        edges=[[booleans(4, 5)]],
    ),
    Case(
        "long_column_sum",
        lambda x: [og.sum(x, 0), og.cumsum(x, 0)[-1]],
        [np.full((50_000, 2), 0.1)],
        lambda x: [[5000.0, 5000.0]] * 2,
        fixed=[0],
    ),
    alike(
        "var_corrections",
        lambda m, x: [m.var(x), m.var(x, 0, False), m.std(x, 1, correction=0.5)],
        [MATRIX],
        lambda x: [x.var(ddof=1), x.var(0), x.std(1, ddof=0.5)],
    ),
    Case(
        "std_of_equal_values",
        lambda x: og.std(x, 1),
        [np.full((1, 7), 30000.1)],
        lambda x: np.zeros(1),
        smooth=False,
        gradients=[np.zeros((1, 7))],
    ),
    Case("var_about_a_large_mean", og.var, [[8192.0, 8193, 8191, 8196]], sample(np.var), fixed=[0]),
    Case("var_of_one_value", og.var, [[2.0]], lambda x: NAN, smooth=False),
    *map(norm, [2, 1, 0, 0.5, 1.5, 3, INF, -INF]),
    same_name("count_nonzero", [TIES], lambda x: np.sum(x != 0), smooth=False),
    alike(
        "prod",
        lambda m, x: [m.prod(x, 1), m.prod(x, 0, keepdims=True)],
        [MATRIX],
        named=[0],
        edges=[[TIES], [EMPTY]],
    ),
    Case("prod_of_two_axes", lambda x: og.prod(x, (2, 0)), [X], lambda x: x.prod((2, 0))),
    alike("prod_at_zeros", lambda m, x: m.prod(x, 1), [TIES]),
    alike(
        "cumsum",
        lambda m, x: [m.cumsum(x, 0), m.cumsum(x, -1)],
        [MATRIX],
        named=[0],
        edges=[[ODD], [EMPTY], [2.0]],
    ),
    alike(
        "cumprod",
        lambda m, x: [m.cumprod(x, 0), m.cumprod(x, -1)],
        [MATRIX],
        named=[0],
        edges=[[TIES], [EMPTY]],
    ),
    alike("cumprod_at_zeros", lambda m, x: m.cumprod(x, 1), [TIES]),
    *(
        alike(
            name,
            lambda m, x, name=name: [
                getattr(m, name)(x, **options)
                for options in ({}, {"axis": 0}, {"axis": -1, "keepdims": True}, {"keepdims": True})
            ],
            [TIES],
            named=[0],
            edges=[[ODD], [integers(0, 3, 4, 5, dtype="uint8")]],
            smooth=False,
        )
        for name in ("argmax", "argmin")
    ),
    Case(
        "argmax_of_nan",
        lambda x: [og.argmax(x, 1), og.argmin(x, 1)],
        [ODD],
        lambda x: [[1, 0, 0, 2], [1, 4, 0, 0]],
        smooth=False,
    ),
    alike(
        "sort",
        lambda m, x: [*m.sort(x, stable=True), *m.sort(x, axis=0, descending=True, stable=True)],
        [MATRIX],
        lambda x: by_order(x, -1, 1) + by_order(x, 0, -1),
        named=[0],
        edges=[[TIES], [ODD], [EMPTY], [2.0], [booleans(4, 5)]],
    ),
    alike(
        "argsort",
        lambda m, x: [
            m.argsort(x, stable=True),
            m.argsort(x, axis=1, descending=True, stable=True),
        ],
        [integers(-9, 9, 2, 70, dtype="int32")],
        lambda x: [by_order(x, 1, 1)[1], by_order(x, 1, -1)[1]],
        named=[0],
    ),
    alike(
        "topk",
        lambda m, x: [*m.topk(x, 2), *m.topk(x, 3, 0, False)],
        [MATRIX],
        lambda x: by_order(x, -1, -1, 2) + by_order(x, 0, 1, 3),
        named=[0],
    ),
    Refusal("axis_out_of_range", lambda x: og.sum(x, -4), [X], ["axis -4", "rank 3"]),
    Refusal("max_of_two_tensors", og.max, [X, X], ["og.maximum"]),
    Refusal("axis_twice", lambda x: og.mean(x, (0, -3)), [X], ["twice"]),
    Refusal("mean_of_integers", og.mean, [[1, 2]], ["mean", "floats", "cast"]),
    Refusal("std_of_integers", og.std, [[1, 2]], ["std", "floats"]),
    Refusal("max_of_a_fed_nothing", lambda x: og.max(x, 0), [EMPTY], ["size 0"], named=[0]),
    Refusal("argmax_of_nothing", og.argmax, [EMPTY], ["argmax", "size 0"], named=[0]),
    Refusal("two_corrections", lambda x: og.var(x, 0, True, correction=1), [X], ["not both"]),
    Refusal("nuclear_norm", lambda x: og.norm(x, "nuc"), [MATRIX], ["'nuc'"]),
    Refusal("topk_of_too_few", lambda x: og.topk(x, 5, 0), [MATRIX], ["topk", "5 > 4"], named=[0]),
]
