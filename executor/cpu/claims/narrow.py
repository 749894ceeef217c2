"""Multiplies by narrow weights as they lie in memory, and widens them only in registers."""

from __future__ import annotations

from collections.abc import Sequence

from ....compiler.ir.builder import StageBuilder
from ....compiler.ir.expr import cast, position
from ....compiler.ir.index import Var, flatten
from ....compiler.ir.loops import Strided
from ....compiler.ir.stages import Stage
from ....compiler.ir.terms import shift_left, shift_right
from ....compiler.target import Claim
from ....framework.types.dtypes import FLOAT32, INT16, INT32
from ....ops.linalg.narrow import GROUP, NarrowProduct
from ..codegen.dots import Dots

MOST_GROUPS = 2**31 // (GROUP * 128 * 128) - 1  # so that a sum of int8 products fits in int32


class WidenedInRegisters(Claim):
    name, op, place = "narrow weights", NarrowProduct, "cpu"

    def refusal(self, op: NarrowProduct, fixed: Sequence[bool]) -> str | None:
        x, codes, *_ = op.inputs
        if op.outputs[0].dtype != FLOAT32:
            return "it is for float32"
        if not all(type(size) is int and size for size in codes.shape):
            return "it needs weights of a fixed size"
        if x.dtype != FLOAT32 and int(codes.shape[1]) > MOST_GROUPS:
            return "its sums could overflow"
        return None

    def lower(
        self, b: StageBuilder, op: NarrowProduct, x: Stage, codes: Stage, scales: Stage | None
    ) -> Stage:
        dots = Dots(*map(Var, (x.shape[0], *codes.shape[:2], 2, GROUP // 2)))
        row, column, group = dots.row.index, dots.column.index, dots.group.index
        steps = dots.group, dots.half, dots.lane
        dtype, bits = (FLOAT32, INT32) if x.dtype == FLOAT32 else (INT16, INT16)
        if codes.shape[2] == GROUP:
            code = codes[column, group, flatten(steps[1:])]
        else:
            spare = 8 * bits.itemsize - 4
            lift = cast(position(dots.half.index * -4 + spare), bits)
            pair = cast(codes[column, group, dots.lane.index], bits)
            code = shift_right(shift_left(pair, lift), spare)
        wide = x if x.dtype == dtype else b.compute(x.shape, lambda i: cast(x[i], dtype))
        operands = {"x": wide[row, flatten(steps)], "code": cast(code, dtype)}
        if scales:
            operands["scale"] = cast(scales[column, group], FLOAT32)
        out = b.empty(op.outputs[0].shape, FLOAT32)
        b.kernel(dots, operands, {"out": out[row, column]}, {"x": Strided((dots.row, *steps))})
        return out
