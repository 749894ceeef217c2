"""Rows for `vmap`, the derivatives that use it, and what `recompute` makes of a scan."""

import numpy as np

import opgraph as og

from . import Case, normal


def halving(x):
    """Each row takes as many trips as it needs."""
    return og.while_loop(lambda h: og.max(abs(h)) > 0.4, lambda h: og.tanh(h) / 2, [x])[0]


def halving_in_numpy(x):
    while abs(x).max() > 0.4:
        x = np.tanh(x) / 2
    return x


def running(x, w):
    return og.scan(lambda h, row: (og.tanh(h * w + row),) * 2, og.zeros_like(w), x, recompute=True)


def running_in_numpy(x, w):
    states = [np.zeros_like(w)]
    for row in x:
        states.append(np.tanh(states[-1] * w + row))
    return states[-1], np.stack(states[1:])


ROWS = [
    Case(
        "vmap_with_a_shared_weight",
        lambda x, w: og.vmap(lambda row: og.softmax(row @ w))(x),
        [normal(3, 4), normal(4, 2)],
        lambda x, w: np.exp(x @ w) / np.exp(x @ w).sum(1, keepdims=True),
        named=[0],
        covers=["vmap"],
    ),
    Case(
        "vmap_of_a_while_loop",
        og.vmap(halving),
        [normal(3, 2) * [[0.1], [1], [9]]],
        lambda x: np.stack([*map(halving_in_numpy, x)]),
    ),
    Case(
        "jacobian",
        lambda x: og.jacobian(og.sin(x) * og.sum(x), x),
        [normal(3)],
        lambda x: np.diag(np.cos(x) * x.sum()) + np.sin(x)[:, None],
    ),
    Case("scan_in_chunks", running, [normal(5, 2), normal(2)], running_in_numpy),
]
