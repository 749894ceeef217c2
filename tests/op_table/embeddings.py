"""Rows for embedding and embedding_bag."""

import numpy as np

import opgraph as og

from . import Refusal, integers, normal
from .functional import like_torch, refused


def embedding_bag(
    ids,
    table,
    offsets=None,
    mode="mean",
    per_sample_weights=1,
    include_last_offset=False,
    padding_idx=None,
):
    if offsets is None:
        offsets = np.arange(len(ids)) * ids.shape[1]
    rows = table[ids.ravel()] * np.reshape(per_sample_weights, (-1, 1))
    kept = ids.ravel() != (None if padding_idx is None else padding_idx % len(table))
    edges = list(offsets) if include_last_offset else [*offsets, ids.size]
    result = np.zeros((len(edges) - 1, table.shape[1]))
    for bag, run in enumerate(map(slice, edges, edges[1:])):
        if kept[run].any():
            result[bag] = getattr(np, mode)(rows[run][kept[run]], 0)
    return result


TABLE, TIES = normal(5, 3), integers(0, 2, 5, 3).astype("float64")
IDS, OFFSETS = np.array([2, 0, 2, 4, 1, 1, 3, 1]), np.array([0, 0, 4, 4, 6, 8])
ROWS_OF_IDS = np.array([[3, 0, 2], [1, 1, 1], [4, 1, 4]])
WEIGHTED = {"options": {"mode": "sum", "padding_idx": 1}, "keywords": ["per_sample_weights"]}

ROWS = [
    like_torch(
        "embedding",
        [ROWS_OF_IDS, TABLE],
        lambda ids, table: table[ids],
        named=[0],
        edges=[[ROWS_OF_IDS[:0], TABLE]],
    ),
    like_torch("embedding/0d", [np.array(3, "int32"), TABLE], lambda ids, table: table[ids]),
    like_torch(
        "embedding/padding",
        [IDS, TABLE],
        lambda ids, table, padding_idx: table[ids],
        {"padding_idx": -4},
        smooth=False,
        gradients=[np.outer([1, 0, 2, 1, 1], [1, 1, 1])],
    ),
    refused("embedding/id", [[0, 5], TABLE], ["id 5", "5 rows"]),
    refused("embedding/float_ids", [[0.0], TABLE], ["ids must be integers"]),
    refused("embedding/padding_idx", [IDS, TABLE], ["padding_idx 5"], padding_idx=5),
    refused("embedding/table", [IDS, normal(5)], ["table [rows, features]"]),
    *(
        like_torch(
            f"embedding_bag/{mode}_of_rows",
            [ROWS_OF_IDS, TABLE],
            embedding_bag,
            {"mode": mode, "padding_idx": padding},
            named=[0],
            edges=[[ROWS_OF_IDS, TIES]],
        )
        for mode, padding in [("sum", None), ("mean", None), ("max", 1)]
    ),
    *(
        like_torch(
            f"embedding_bag/{mode}_of_runs",
            [IDS, TABLE, OFFSETS],
            embedding_bag,
            {"mode": mode, "padding_idx": padding, "include_last_offset": mode == "sum"},
            named=[0],
            edges=[[IDS, TIES, OFFSETS], [IDS[:0], TABLE, 0 * OFFSETS]],
        )
        for mode, padding in [("sum", None), ("mean", -4), ("max", None)]
    ),
    like_torch(
        "embedding_bag/weighted_rows", [ROWS_OF_IDS, TABLE, normal(3, 3)], embedding_bag, **WEIGHTED
    ),
    like_torch(
        "embedding_bag/weighted_runs",
        [IDS, TABLE, OFFSETS, normal(8)],
        embedding_bag,
        named=[2],
        **WEIGHTED,
    ),
    refused("embedding_bag/id", [[[0, -1]], TABLE], ["id -1", "5 rows"]),
    refused("embedding_bag/rows_with_offsets", [ROWS_OF_IDS, TABLE, [0]], ["offsets must be None"]),
    refused("embedding_bag/no_offsets", [IDS, TABLE], ["1-D ids with 1-D offsets"]),
    refused("embedding_bag/empty_offsets", [IDS, TABLE, OFFSETS[:0]], ["too few offsets"], [2]),
    refused("embedding_bag/first_offset", [IDS, TABLE, [1, 3]], ["start at 0", "not 1"]),
    refused("embedding_bag/far_offset", [IDS, TABLE, [0, 9]], ["offset 9", "8 ids"]),
    refused("embedding_bag/mode", [ROWS_OF_IDS, TABLE], ["'min'", "'max'"], mode="min"),
    Refusal(
        "embedding_bag/weights",
        lambda ids, table, w: og.embedding_bag(ids, table, mode="sum", per_sample_weights=w),
        [ROWS_OF_IDS, TABLE, normal(3)],
        ["per_sample_weights", "[3, 3]"],
    ),
]
