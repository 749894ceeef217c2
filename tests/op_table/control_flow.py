"""Rows for cond, scan and while_loop."""

import numpy as np

import opgraph as og
from opgraph.framework.block import trace
from opgraph.ops.control.markers import ByMode, CustomGradient

from . import Case, Refusal, integers, normal


def recurrence(xs, h, w, b, reverse=False):
    def step(h, x):
        h = og.tanh(x + h @ w.T + b)
        return h, h * 2

    return og.scan(step, h, xs, reverse=reverse)


def recurrence_reference(xs, h, w, b, reverse=False):
    ys = np.zeros_like(xs)
    for t in range(len(xs))[:: -1 if reverse else 1]:
        h = np.tanh(xs[t] + h @ w.T + b)
        ys[t] = h * 2
    return h, ys


def swapping(xs, a, b):
    """The body gives its own inputs back, in another order and twice."""
    (a, b), (ys, zs) = og.scan(lambda c, x: ((c[1], c[0] * x), (c[0], c[0])), (a, b), xs)
    return a, b, ys, zs


def swapping_reference(xs, a, b):
    ys = np.zeros_like(xs)
    for t, x in enumerate(xs):
        ys[t], a, b = a, b, a * x
    return a, b, ys, ys


def products(xs, h):
    """Both sides of each product change from trip to trip."""
    return og.scan(lambda h, x: (og.tanh(h @ h + x @ x), h), h, xs)


def products_reference(xs, h):
    ys = np.zeros_like(xs)
    for t, x in enumerate(xs):
        ys[t], h = h, np.tanh(h @ h + x @ x)
    return h, ys


def lookups(ids, table):
    def step(h, i):
        return og.sin(h + og.index_select(table, 0, i)), None

    return og.scan(step, og.zeros([2, 3], table.dtype), ids)[0]


def lookups_reference(ids, table):
    h = np.zeros((2, 3))
    for i in ids:
        h = np.sin(h + table[i])
    return h


def growth(x, rate):
    return og.while_loop(
        lambda i, x: og.sum(x * x) < 50, lambda i, x: (i + 1, x * rate + og.sin(x) / 8), [0, x]
    )


def growth_reference(x, rate):
    i = 0
    while np.sum(x * x) < 50:
        i, x = i + 1, x * rate + np.sin(x) / 8
    return np.int64(i), x


def choice(x, y):
    return og.cond(og.sum(x) > 0, lambda: (og.sin(x) * y, 1.0), lambda: (x * x, og.sum(x)))


def choice_reference(x, y):
    return (np.sin(x) * y, np.float64(1)) if x.sum() > 0 else (x * x, x.sum())


RECURRENT = [normal(4, 2, 3), normal(2, 3), normal(3, 3), normal(3)]
NO_TRIPS = [normal(0, 2, 3), *RECURRENT[1:]]


def doubling_gradient(x):
    """The square of `x`, with a rule of its own, which is the true one."""
    rule = trace(lambda g, out, x: [2 * g * x], [(name, x.type) for name in ("g", "out", "x")])
    return CustomGradient(rule=rule, results=1)(og.stop_gradient(x * x), x)


ROWS = [
    Case("by_mode", lambda x: ByMode()(x * 2, x), [normal(3)], lambda x: x * 2),
    Case("custom_gradient", doubling_gradient, [normal(3)], np.square),
    Case("scan", recurrence, RECURRENT, recurrence_reference, named=[0], edges=[NO_TRIPS]),
    Case(
        "scan_in_reverse",
        lambda *inputs: recurrence(*inputs, reverse=True),
        RECURRENT,
        lambda *inputs: recurrence_reference(*inputs, reverse=True),
    ),
    Case("scan_of_nothing", recurrence, NO_TRIPS, recurrence_reference),
    Case(
        "scan_swapping", swapping, [normal(3, 2), normal(2), normal(2, seed=1)], swapping_reference
    ),
    Case("scan_of_products", products, [normal(3, 3, 3) / 2, normal(3, 3) / 2], products_reference),
    Case("scan_with_lookups", lookups, [integers(0, 4, 3, 2), normal(4, 3)], lookups_reference),
    Case(
        "while_loop",
        growth,
        [normal(3), 1.75],
        growth_reference,
        named=[0],
        edges=[[[9.0, 1.0], 1.75]],
    ),
    Case("cond_true", choice, [[1.0, 2.0], normal(2)], choice_reference, named=[0, 1]),
    Case("cond_false", choice, [[1.0, -2.0], normal(2)], choice_reference),
    Case(
        "cond_has_no_nan_from_the_other_branch",
        lambda x: og.cond(x > 0, lambda: og.log(x), lambda: x * 3),
        [0.0],
        lambda x: x * 3,
        smooth=False,
        gradients=[3],
    ),
    Refusal(
        "cond_of_two_shapes",
        lambda x, y: og.cond(True, lambda: x, lambda: y),
        [normal(2), normal(3)],
        ["branches must agree", "2 != 3"],
    ),
    Refusal(
        "scan_of_two_lengths",
        lambda x, y: og.scan(lambda c, xy: (c, xy[0] + xy[1]), None, (x, y))[1],
        [normal(2), normal(3)],
        ["scan cannot take its steps along", "!="],
        named=[0],
    ),
    Refusal(
        "while_loop_that_grows_a_variable",
        lambda x: og.while_loop(lambda x: og.sum(x) < 9, lambda x: og.concat([x, x]), [x]),
        [[1.0, 2.0]],
        ["loop variable 0 must keep its type"],
        named=[0],
    ),
    Refusal(
        "bad_index_on_a_later_trip",
        lookups,
        [[[0, 1], [2, 4]], normal(4, 3)],
        ["index 4 is out of range"],
    ),
]
