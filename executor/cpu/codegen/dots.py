"""Emits a product as dot products of rows, so that its weights need no packed copy.

A *tile* is a few rows of x by a few rows of weights. Each pair keeps a vector of partial sums, in
the same order whatever the tile, so a row's bits do not depend on the rows beside it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ....compiler.ir.expr import reads_of
from ....compiler.ir.index import Var, count_of
from ....compiler.ir.loops import ClaimedKernel
from ....compiler.ir.sizes import surely_at_most, typical
from ....framework.types.dims import Shape, Size, ceil_divide
from ....framework.types.dtypes import FLOAT32
from .emitter import Emitter, Lanes
from .llvm import Function, Value, constant

ROWS, COLUMNS = 96, 48  # of a chunk
FEWEST_CHUNKS = 8  # One row uses each weight once, so its chunks are long, which streams best.
AHEAD = 4096  # how many bytes early the weights are asked for


@dataclass(frozen=True, eq=False)
class Dots:
    """For each row and column, `out` is the sum of `x * code * scale` over group, half and lane.

    `x` and `code` are both float32 or both int16. The optional `scale` is one for a whole group.
    """

    name: ClassVar[str] = "dot products"
    row: Var
    column: Var
    group: Var
    half: Var
    lane: Var

    @property
    def extents(self) -> Shape:
        return self.row.extent, self.column.extent, count_of([self.group, self.half, self.lane])

    @property
    def operations(self) -> Size:
        return 2 * count_of([self.row, self.column, self.group, self.half, self.lane])

    def emit(self, emitter: Emitter, kernel: ClaimedKernel) -> Size:
        e, f, columns = emitter, emitter.f, int(self.column.extent)
        height, width, breadth = 4, e.target.registers // 8, COLUMNS
        if surely_at_most(self.row.extent, 1):
            height, width, breadth = 1, 4, 4 * -(-columns // (4 * FEWEST_CHUNKS))
        across = ceil_divide(columns, breadth)
        top = f.mul(f.binary("udiv", e.chunk, e.size(across)), ROWS)
        left = f.mul(f.binary("urem", e.chunk, e.size(across)), breadth)
        bottom = f.min(f.add(top, ROWS), e.size(self.row.extent))
        right = f.min(f.add(left, breadth), columns)

        def tile(first: Value, count: int, stop: Value) -> list[Value]:
            """A short one repeats its last member."""
            return [f.min(f.add(first, step), f.sub(stop, 1)) for step in range(count)]

        with f.loop(top, bottom, height) as row, f.loop(left, right, width) as column:
            self._tile(e, kernel, tile(row, height, bottom), tile(column, width, right))
        return across * ceil_divide(self.row.extent, ROWS)

    def _tile(
        self, e: Emitter, kernel: ClaimedKernel, rows: Sequence[Value], columns: Sequence[Value]
    ) -> None:
        f, given, length = e.f, kernel.operands, int(self.lane.extent)
        in_floats = given["x"].dtype == FLOAT32
        count = min(e.target.vector_bytes // given["x"].dtype.itemsize, length)
        element = "float" if in_floats or "scale" in given else "i32"
        zeros = constant(0, element, count if in_floats else count // 2)
        sums = {pair: f.cell(zeros) for pair in itertools.product(rows, columns)}

        def each(name: str, var: Var, places: Sequence[Value]) -> dict[Value, Value]:
            found = {}
            for at in places:
                with e.scope({var: at}):
                    found[at] = e.value(given[name])
            return found

        with f.loop(0, e.limit(self.group.extent)) as group, e.scope({self.group: group}):
            if len(rows) == 1:
                self._prefetch(e, kernel, columns, group)
            scales = each("scale", self.column, columns) if "scale" in given else {}
            for half, lane in itertools.product(range(2), range(0, length, count)):
                step = {self.half: constant(half), self.lane: constant(lane)}
                with e.scope(step, Lanes(self.lane, count)):
                    codes, xs = each("code", self.column, columns), each("x", self.row, rows)
                for (row, column), total in sums.items():
                    total.set(_added(f, total.get(), xs[row], codes[column], scales.get(column)))
        out = kernel.results["out"]
        for (row, column), total in sums.items():
            with e.scope({self.row: row, self.column: column}):
                e.store(out.source, out.at[0], _sum_of_lanes(f, total.get()))

    def _prefetch(
        self, e: Emitter, kernel: ClaimedKernel, columns: Sequence[Value], group: Value
    ) -> None:
        """As many bytes as a turn uses, but in the order of memory."""
        f, (codes,) = e.f, reads_of([kernel.operands["code"]])
        size = typical(codes.at[0].stride(self.group) or 0) * codes.dtype.itemsize * len(columns)
        first = dict.fromkeys((self.group, self.half, self.lane), constant(0))
        with e.scope(first | {self.column: columns[0]}):
            start = e.address(codes.source, e.first_lane(codes.at[0]))
        for offset in range(AHEAD, AHEAD + size, e.target.cache_line):
            f.prefetch(f.offset(start, "i8", f.add(f.mul(group, size), offset)))


def _added(f: Function, total: Value, x: Value, code: Value, scale: Value | None) -> Value:
    scale = scale and f.splat(scale, total.lanes)
    if x.is_float:
        return f.intrinsic("fmuladd", x, f.binary("fmul", code, scale) if scale else code, total)
    # LLVM knows this sum of neighbouring products as `pmaddwd`, which cannot saturate here.
    products = f.mul(*(f.convert("sext", side, "i32") for side in (x, code)))
    pairs = f.add(*(f.shuffle(products, products, range(at, x.lanes, 2)) for at in (0, 1)))
    if scale is None:
        return f.add(total, pairs)
    return f.intrinsic("fmuladd", f.convert("sitofp", pairs, "float"), scale, total)


def _sum_of_lanes(f: Function, x: Value) -> Value:
    while x.lanes > 1:
        middle = x.lanes // 2
        low, high = (f.shuffle(x, x, range(start, start + middle)) for start in (0, middle))
        x = f.binary("fadd" if x.is_float else "add", low, high)
    return x if x.is_float else f.convert("sitofp", x, "float")
