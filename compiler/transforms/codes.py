"""Rounds weights to the codes and scales that `ops/linalg/narrow.py` describes."""

from __future__ import annotations

import numpy as np

from ...framework.types.dtypes import FLOAT32, INT8, UINT8, Array, bfloat16

FORMATS = ("int8", "int4", "bfloat16", "float16")
GROUP = 32  # neighbours that share a scale in 4 bits
MIDDLE = 8  # the code of 0 in 4 bits
LARGEST_CODES = np.linspace(-8.75, -7, 8, dtype=FLOAT32)  # before they are rounded
PIECE = 1024  # groups that are searched at once, in the cache


def _rounded(x: Array, scales: Array, lowest: int, highest: int) -> Array:
    return np.clip(np.rint(x / np.where(scales == 0, 1, scales).astype(FLOAT32)), lowest, highest)


def in_eight_bits(weight: Array, shared: tuple[int, ...]) -> tuple[Array, Array]:
    """The codes, and scales that are the same along the `shared` axes."""
    scales = np.abs(weight).max(shared, keepdims=True) / 127
    return _rounded(weight, scales, -127, 127).astype(INT8), scales


def in_four_bits(rows: Array) -> tuple[Array, Array]:
    """Two codes in each byte, and a scale for each group. Rows are padded to whole groups."""
    groups = np.pad(rows, [(0, 0), (0, -rows.shape[1] % GROUP)]).reshape(-1, GROUP)
    pieces = np.split(groups, range(PIECE, len(groups), PIECE))
    scales = np.concatenate([_best_scales(piece) for piece in pieces]).astype(bfloat16())
    codes = (_rounded(groups, scales, -8, 7) + MIDDLE).astype(UINT8).reshape(len(rows), -1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.reshape(len(rows), -1)


def _best_scales(groups: Array) -> Array:
    """A group's largest weight gets a code near -8, whatever its sign, so that none is wasted.

    Each such choice of codes gets the scale with the least squared error, in which large weights
    count for more. The best of those wins.
    """
    largest = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1)
    units = groups / np.where(largest == 0, 1, largest)
    codes = np.clip(np.rint(units * LARGEST_CODES[:, None, None]), -8, 7)
    weighted = codes * units**2
    along, squares = (np.vecdot(weighted, x) for x in (units, codes))
    scales = along / np.maximum(squares, 1)
    return largest * np.take_along_axis(scales, (scales * along).argmax(0, keepdims=True), 0).T
