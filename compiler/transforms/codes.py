"""Rounds a matrix of weights to the codes and scales that `ops/linalg/narrow.py` describes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ...framework.types.dtypes import FLOAT32, INT8, Array, as_dtype, bfloat16
from ...ops.linalg.narrow import GROUP

Encoded = tuple[Array, Array | None]  # the codes and the scales


def _rounded(groups: Array, scales: Array, lowest: int, highest: int) -> Array:
    divisors = np.where(scales == 0, 1, scales).astype(FLOAT32)[..., None]
    return np.clip(np.rint(groups / divisors), lowest, highest).astype(INT8)


def _eight_bits(groups: Array) -> Encoded:
    scales = np.abs(groups).max((1, 2))[:, None] / 127
    return _rounded(groups, scales, -127, 127), scales


def _four_bits(groups: Array) -> Encoded:
    """A group's largest weight gets the code -8, whatever its sign, so that no code is wasted."""
    largest = np.take_along_axis(groups, np.abs(groups).argmax(2, keepdims=True), 2)[..., 0]
    scales = (largest / -8).astype(bfloat16())
    low, high = np.split(_rounded(groups, scales, -8, 7), 2, axis=2)
    return low & 15 | high << 4, scales


def _halves(groups: Array, dtype: str) -> Encoded:
    return groups.astype(as_dtype(dtype)), None


FORMATS: dict[str, Callable[[Array], Encoded]] = {
    "int8": _eight_bits,
    "int4": _four_bits,
    "bfloat16": partial(_halves, dtype="bfloat16"),
    "float16": partial(_halves, dtype="float16"),
}


def encoded(matrix: Array, format: str) -> Encoded:
    padded = np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % GROUP)])
    return FORMATS[format](padded.reshape(len(matrix), -1, GROUP))
