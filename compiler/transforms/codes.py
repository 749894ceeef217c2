"""Rounds weights to the codes and scales that `ops/linalg/narrow.py` describes."""

from __future__ import annotations

import numpy as np

from ...framework.types.dtypes import FLOAT32, INT8, UINT8, Array, bfloat16

FORMATS = ("int8", "int4", "bfloat16", "float16")
GROUP = 32  # neighbours that share a scale in 4 bits
MIDDLE = 8  # the code of 0 in 4 bits


def _rounded(x: Array, scales: Array, lowest: int, highest: int) -> Array:
    return np.clip(np.rint(x / np.where(scales == 0, 1, scales).astype(FLOAT32)), lowest, highest)


def in_eight_bits(weight: Array, axis: int) -> tuple[Array, Array]:
    """The codes, and a scale for each position along `axis`."""
    others = tuple(x for x in range(weight.ndim) if x != axis)
    scales = np.abs(weight).max(others, keepdims=True) / 127
    return _rounded(weight, scales, -127, 127).astype(INT8), scales


def in_four_bits(rows: Array) -> tuple[Array, Array]:
    """Two codes in each byte, and a scale for each group. Rows are padded to whole groups.

    A group's largest weight gets the lowest code, whatever its sign, so that no code is wasted.
    """
    groups = np.pad(rows, [(0, 0), (0, -rows.shape[1] % GROUP)]).reshape(len(rows), -1, GROUP)
    largest = np.take_along_axis(groups, np.abs(groups).argmax(2, keepdims=True), 2)
    scales = (largest / -8).astype(bfloat16())
    codes = (_rounded(groups, scales, -8, 7) + MIDDLE).astype(UINT8).reshape(len(rows), -1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales[..., 0]
