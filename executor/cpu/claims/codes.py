"""Rounds to codes in few instructions, and lets the products that read them back multiply those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import Expr, Read, Rewriter, cast, number
from ....compiler.ir.narrow import dequantized, is_nibble
from ....compiler.ir.stages import Codes, Stage
from ....compiler.ir.terms import add, divide, less, nearest, subtract, where
from ....compiler.target import Claim
from ....framework.lowering import Indices
from ....framework.types.dtypes import FLOAT32, INT32, computing_dtype
from ....ops.linalg.narrow import CodingOp, Dequantize, Quantize


def _element(op: CodingOp, x: Stage, i: Indices) -> Expr:
    """The scale or the zero of the element at `i`."""
    place = [at // op.block if axis == op.axis and op.block else at for axis, at in enumerate(i)]
    return _unpacked(x[place[: len(x.shape)]])


def _unpacked(x: Expr) -> Expr:
    """A nibble as its formula, which tells its range, and needs no array of bytes."""
    if isinstance(x, Read) and x.source.element and is_nibble(x.source.element):
        return Rewriter(x.source.binding(x.at))(x.source.element)
    return x


class KeptNarrow(Claim):
    name, op, place = "kept narrow", Dequantize, "cpu"

    def refusal(self, op: Dequantize, fixed: Sequence[bool]) -> str | None:
        if computing_dtype(op.dtype) not in (FLOAT32, INT32) or op.inputs[0].dtype.itemsize > 2:
            return "it is for narrow codes of halves, float32 or int32"
        return "it is empty" if 0 in op.outputs[0].shape else None

    def lower(
        self,
        b: StageBuilder,
        op: Dequantize,
        codes: Stage,
        scales: Stage | None,
        zeros: Stage | None,
    ) -> Stage:
        def parts(i: Indices) -> Codes:
            zero, scale = (x and _element(op, x, i) for x in (zeros, scales))
            return Codes(_unpacked(codes[i]), zero, scale)

        return dequantized(b, codes.shape, op.dtype, parts)


class RoundedByAdding(Claim):
    name, op, place = "rounded by adding", Quantize, "cpu"

    def refusal(self, op: Quantize, fixed: Sequence[bool]) -> str | None:
        fits = all(x.dtype == FLOAT32 for x in op.inputs[:2]) and op.dtype.itemsize <= 2
        return None if fits else "it is for narrow codes of float32"

    def lower(
        self, b: StageBuilder, op: Quantize, x: Stage, scales: Stage, zeros: Stage | None
    ) -> Stage:
        def code(i: Indices) -> Expr:
            zero = _element(op, zeros, i) if zeros else number(0, op.dtype)
            ends = np.iinfo(op.dtype)
            low, high = (subtract(end, cast(zero, FLOAT32)) for end in (ends.min, ends.max))
            steps = divide(x[i], _element(op, scales, i))
            steps = where(less(low, steps), steps, low)
            return add(cast(nearest(where(less(steps, high), steps, high), 1)[1], op.dtype), zero)

        return b.compute(x.shape, code)
