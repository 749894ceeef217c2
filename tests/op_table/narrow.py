"""Rows for codes that stand for floats."""

import numpy as np

import opgraph as og
from opgraph.framework.types.dtypes import INT8
from opgraph.ops.linalg.narrow import Dequantize, Quantize, RoundToBytes, UnpackNibbles

from . import INF, NAN, Case, Refusal, integers, normal

SCALES = np.array([[1, 2], [-4, 1], [0.5, 2]]) / 4
ZEROS = np.array([[-7, 0], [3, 1], [0, 7]], "int8")
CODES = integers(-128, 128, 3, 4, dtype="int8")


def spread(x, length):
    return x.repeat(5, 1)[:, :length]


def nibbles(codes):
    return (np.stack([codes % 16, codes // 16 % 16], -1).reshape(3, -1) + 8) % 16 - 8


def quantized(x):
    scales = og.constant(SCALES, x.dtype)
    return Quantize(dtype=INT8, axis=1, block=5)(x, scales, og.constant(ZEROS))


def dequantized(codes, scales):
    coding = Dequantize(dtype=scales.dtype, axis=1, block=5)
    return coding(UnpackNibbles()(codes), scales, og.constant(ZEROS))


STEPS = np.array([[0.125, 0.375, -0.125, 40, -40, 1.25, 1.75]] * 3)

ROWS = [
    Case(
        "quantize_linear",
        quantized,
        [STEPS],
        lambda x: np.int8(np.clip(np.rint(x / spread(SCALES, 7)) + spread(ZEROS, 7), -128, 127)),
        edges=[[np.resize([NAN, INF, -INF, 0], (3, 7))]],
        smooth=False,
    ),
    Case(
        "dequantize_linear",
        dequantized,
        [CODES, SCALES],
        lambda codes, scales: (nibbles(codes) - spread(ZEROS, 8)) * spread(scales, 8),
        covers=["unpack_nibbles"],
    ),
    Case(
        "round_to_bytes",
        lambda x: RoundToBytes(axes=(1,))(x, None, None),
        [np.array([[-55, 200, 1.25], [510, 7.5, 0], [0, 0, 0]])],
        lambda x: np.array([[-55, 200, 1.0], [510, 8, 0], [0, 0, 0]]),
        edges=[[np.array([[INF, 1, 2], [NAN, 0, 0], [255, 1, 2]])]],
        smooth=False,
        fixed=[0],
    ),
    Refusal("dequantize_linear/scales", dequantized, [CODES, normal(3, 3)], ["cannot apply"]),
    Refusal("unpack_nibbles/floats", lambda x: UnpackNibbles()(x), [normal(3)], ["int8 or uint8"]),
]
