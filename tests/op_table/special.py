"""Rows for the special functions."""

import numpy as np
import scipy.special

import opgraph as og

from . import INF, NAN, Case, normal, uniform


def special(name, reference, x, edges):
    def theirs(torch, x):
        return getattr(torch.special, "gammaln" if name == "lgamma" else name)(x)

    return Case(name, getattr(og, name), [x], reference, theirs, [0], [[np.array(edges)]])


AROUND_POLES = np.concatenate([uniform(0.05, 30, 12), [-0.3, -1.5, -7.25]])
ROWS = [
    special("lgamma", scipy.special.gammaln, AROUND_POLES, [1, 2, 1e-3, 1e20, NAN]),
    special("digamma", scipy.special.digamma, AROUND_POLES, [1, 1e-3, 1e20, NAN]),
    special("erfinv", scipy.special.erfinv, uniform(-0.97, 0.97, 15), [0, 1, -1, 2, 1e-20, NAN]),
    special("ndtri", scipy.special.ndtri, uniform(0.02, 0.98, 15), [0, 1, 0.5, -1, 1e-3, NAN]),
    special("i0", scipy.special.i0, 3 * normal(15), [0, 25, -1e-3, NAN]),
    Case(
        "logcumsumexp",
        lambda x: og.logcumsumexp(x, 1),
        [3 * normal(3, 5)],
        lambda x: np.logaddexp.accumulate(x, 1),
        lambda torch, x: torch.logcumsumexp(x, 1),
        named=[0],
        edges=[[np.array([[0, 100, -INF, 0, -100]])]],
    ),
]
