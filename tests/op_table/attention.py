"""Rows for attention."""

import numpy as np

from . import INF, booleans, normal
from .functional import like_torch, refused

OP = "scaled_dot_product_attention"


def attention(query, key, value, mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    powers = np.exp(query @ np.swapaxes(key, -1, -2) * (scale or query.shape[-1] ** -0.5))
    if mask is not None:
        powers = powers * (mask if mask.dtype == bool else np.exp(mask))
    powers = np.tril(powers) if is_causal else powers
    return np.nan_to_num(powers / powers.sum(-1, keepdims=True)) @ value


INPUTS = [normal(2, 2, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 3)]
MASK = booleans(2, 1, 3, 5) & np.array([[True], [False], [True]])

ROWS = [
    like_torch(f"{OP}/causal", INPUTS, attention, {"is_causal": True}, named=[0, 1, 2]),
    like_torch(f"{OP}/masked", [*INPUTS, MASK], attention, {"scale": 0.7}),
    like_torch(
        f"{OP}/biased",
        [*INPUTS, normal(3, 5)],
        attention,
        edges=[[*INPUTS, np.where(MASK[0, 0], 0, -INF)]],
    ),
    like_torch(f"{OP}/broadcast", [INPUTS[0], normal(2, 1, 5, 4), normal(5, 2)], attention),
    like_torch(
        f"{OP}/named_keys",
        [normal(3, 4), normal(5, 4), normal(5, 2)],
        attention,
        named=[1, 2],
        edges=[[normal(3, 4), normal(0, 4), normal(0, 2)]],
    ),
    like_torch(f"{OP}/grouped", [normal(2, 4, 3, 4), *INPUTS[1:]], attention, {"enable_gqa": True}),
    like_torch(
        f"{OP}/adjoints",
        [normal(4, 3, 4), normal(2, 5, 4), normal(2, 5, 3), normal(3, 5)],
        attention,
        {"scale": 0.4, "enable_gqa": True},
        covers=["attention_adjoints"],
    ),
    refused(f"{OP}/heads", [normal(2, 4, 3, 4), *INPUTS[1:]], ["enable_gqa", "4 != 2"]),
    refused(f"{OP}/groups", [normal(2, 3, 3, 4), *INPUTS[1:]], ["3 heads"], enable_gqa=True),
    refused(f"{OP}/features", [normal(3, 4), normal(5, 3), normal(5, 2)], ["features", "4 != 3"]),
    refused(f"{OP}/lengths", [normal(3, 4), normal(5, 4), normal(4, 2)], ["length", "5 != 4"]),
    refused(f"{OP}/mask", [*INPUTS, booleans(5, 3)], ["mask", "[2, 2, 3, 5]"]),
    refused(f"{OP}/integer_mask", [*INPUTS, MASK.astype("int64")], ["mask", "floats"]),
]
