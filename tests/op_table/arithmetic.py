"""Rows for arithmetic."""

import numpy as np

import opgraph as og

from . import Case, Refusal, all_pairs, normal

ROWS = [
    Case(
        "maximum",
        og.maximum,
        [normal(5, 3), normal(3)],
        np.maximum,
        torch=lambda torch, x, y: torch.maximum(x, y),
        named=[0],
        edges=[all_pairs()],
    ),
    Case(
        "maximum_splits_ties_under_broadcasting",
        og.maximum,
        [[[1.0, 2.0], [1.0, 5.0]], [1.0, 3.0]],
        np.maximum,
        smooth=False,
        gradients=[[[0.5, 0], [0.5, 1]], [1, 1]],
    ),
    Refusal("add_of_other_shapes", og.add, [normal(2, 3), normal(4)], ["broadcast", "3 != 4"]),
]
