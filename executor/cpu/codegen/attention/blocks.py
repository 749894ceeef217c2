"""What both kernels of attention do: the loops over blocks and strips, packing, and products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .....compiler.ir import expr
from .....compiler.ir.expr import Expr, Read, Rewriter
from .....compiler.ir.index import ZERO, Index, Var
from .....compiler.ir.loops import TILE, Buffer, ClaimedKernel, Kind, Store, Sweep
from .....compiler.microkernel import Microkernel
from .....framework.lowering import Combiner
from .....framework.types import dims
from .....framework.types.dims import Size, ceil_divide
from .....framework.types.dtypes import FLOAT32, INT64
from ....attention import Loops, Scoring
from ..emitter import Emitter
from ..llvm import Value, constant
from ..products.strips import ROWS, Strip
from ..sweeps import Span, emit_sweep

MOST_KEYS = 576
NOTHING = expr.number(0, FLOAT32)


@dataclass(frozen=True, eq=False)
class BlockLoops(Loops):
    most_queries: ClassVar[int]  # of a block. They pay for packing the keys.

    @property
    def height(self) -> Size:
        """That of a block of queries."""
        blocks = dims.maximum(ceil_divide(self.query.extent, self.most_queries), 1)
        return dims.maximum(ceil_divide(self.query.extent, blocks * ROWS), 1) * ROWS

    @property
    def blocks(self) -> Size:
        return ceil_divide(self.query.extent, self.height)


@dataclass(frozen=True)
class Matrix:
    """Floats in panels of `width` columns. It is row-major if `panel_stride` is that too."""

    buffer: Buffer
    stride: int
    width: int
    panel_stride: int
    start: Index = ZERO

    @property
    def panels(self) -> int:
        return self.stride // self.width

    def __getitem__(self, at: tuple[Index, Index]) -> Read:
        row, column = at
        panels = column // self.width * self.panel_stride + column % self.width
        inside = column if self.panel_stride == self.width else panels
        return expr.read(self.buffer, [self.start + row * self.stride + inside])


def scratch(name: str, size: int) -> Buffer:
    return Buffer(name, FLOAT32, size, Kind.SCRATCH)


def put(place: Read, value: Expr, combiner: Combiner | None = None) -> Store:
    return Store(place.source, place.at[0], value, combiner)


class Blocks(Scoring):
    def __init__(self, e: Emitter, loops: BlockLoops, kernel: ClaimedKernel, per_key: int) -> None:
        """Each key of a block takes `per_key` floats of scratch."""
        self.e, self.f, self.loops = e, e.f, loops
        self.given, self.results = kernel.operands, kernel.results
        self.width = e.target.panel_width(FLOAT32, loops.key.extent)
        unit = math.lcm(self.width, ROWS)
        fitting = e.target.second_cache // 2 // (4 * per_key)
        self.breadth = max(min(fitting, MOST_KEYS) // unit, 1) * unit  # of a block of keys
        self.first_query, self.first_key = Var(loops.query.extent), Var(loops.key.extent)
        self.row = loops.query.index - self.first_query.index
        self.column = loops.key.index - self.first_key.index
        self._ranges = self.f.local(f"[{2 * loops.most_queries // ROWS} x i64]")
        self._row_table = self.f.local(f"[{ROWS} x ptr]")

    def matrix(self, name: str, rows: int, feature: Var) -> Matrix:
        width = self.e.target.panel_width(FLOAT32, feature.extent)
        stride = int(ceil_divide(feature.extent, width)) * width
        return Matrix(scratch(name, rows * stride), stride, width, width)

    def tile(self, name: str, rows: int) -> Matrix:
        stride = self.breadth + self.e.target.cache_line // 4  # Its rows share no cache set.
        return Matrix(scratch(name, rows * stride), stride, self.width, self.width)

    def sweep(self, var: Var, *stores: Store, within: tuple[Value, Value] | None = None) -> None:
        spans = {var: Span(*within, var.extent)} if within else None
        emit_sweep(self.e, Sweep((var,), stores), spans)

    def address(self, x: Read) -> Value:
        return self.e.address(x.source, self.e.first_lane(x.at[0]))

    def rounded_up(self, x: Value, unit: int) -> Value:
        return self.f.mul(self.f.ceil_divide(x, unit), unit)

    # Loops

    @contextmanager
    def each(
        self, var: Var, start: Value | int, stop: Value | int, step: int = 1
    ) -> Iterator[Value]:
        with self.f.loop(start, stop, step) as at, self.e.scope({var: at}):
            yield at

    def stop_of(self, var: Var, start: Value, length: Value | int) -> Value:
        return self.f.min(self.f.add(start, length), self.e.limit(var.extent))

    def _range_of(self, strip: Value, start: Value) -> list[Value]:
        """Where the first and the last key of the strip that begins at that query are kept."""
        number = self.f.binary("udiv", self.f.sub(strip, start), ROWS)
        return [
            self.f.offset(self._ranges, "i64", self.f.add(self.f.mul(number, 2), n)) for n in (0, 1)
        ]

    @contextmanager
    def key_blocks(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """The blocks of keys that the queries from `start` to `stop` see. They are whole panels."""
        e, f, key = self.e, self.f, self.loops.key
        lowest, highest = f.cell(e.size(key.extent)), f.cell(0)
        with f.loop(start, stop, ROWS) as strip:
            first, last = f.cell(e.size(key.extent)), f.cell(0)
            with self.each(self.loops.query, strip, f.min(f.add(strip, ROWS), stop)):
                first.set(f.min(first.get(), e.value(self.given["first"])))
                last.set(f.max(last.get(), e.value(self.given["last"])))
            low = f.sub(first.get(), f.binary("urem", first.get(), self.width))
            high = f.min(self.rounded_up(last.get(), self.width), e.limit(key.extent))
            for value, place in zip((low, high), self._range_of(strip, start), strict=True):
                f.store(value, place, 8)
            lowest.set(f.min(lowest.get(), low))
            highest.set(f.max(highest.get(), high))
        with self.each(self.first_key, lowest.get(), highest.get(), self.breadth) as block:
            yield block, f.min(f.add(block, self.breadth), highest.get())

    def seen(self, strip: Value, start: Value, keys: tuple[Value, Value]) -> tuple[Value, Value]:
        """Those of `keys` that a strip sees."""
        low, high = (self.f.load(place, "i64", 1, 8) for place in self._range_of(strip, start))
        return self.f.max(low, keys[0]), self.f.min(high, keys[1])

    # Packing

    def pack(
        self, matrix: Matrix, x: Expr, row: Var, feature: Var, span: tuple[Value, Value]
    ) -> None:
        """Copy rows of `x`, with zeros up to whole strips and panels."""
        f, spare, column = self.f, Var(matrix.stride - feature.extent), Var(matrix.stride)
        local, count = Var(2**62), f.sub(span[1], span[0])
        with self.each(local, 0, count) as at, self.e.scope({row: f.add(span[0], at)}):
            self.sweep(feature, put(matrix[local.index, feature.index], x))
            self.sweep(spare, put(matrix[local.index, spare.index + feature.extent], NOTHING))
        with self.each(local, count, self.rounded_up(count, ROWS)):
            self.sweep(column, put(matrix[local.index, column.index], NOTHING))

    def transposed(self, name: str, feature: Var, keys: tuple[Value, Value]) -> Matrix:
        """A block of the keys or the values, with a row for each feature."""
        features, key = int(feature.extent), self.loops.key  # pyright: ignore[reportArgumentType]
        size = features * self.width
        matrix = Matrix(scratch(name, features * self.breadth), self.width, self.width, size)
        panel, lane = Var(self.breadth // self.width), Var(self.width)
        column = panel.index * self.width + lane.index
        at = self.first_key.index + column
        value = Rewriter({key: at})(self.given[name])
        if dims.exact_quotient(key.extent, self.width) is None:
            value = expr.guard([at * -1 + key.extent - 1], value, NOTHING)
        with self.each(panel, 0, self.panels(keys)):
            store = put(matrix[feature.index, column], value)
            emit_sweep(
                self.e, Sweep((feature, lane), (store,), tiled=features >= TILE <= self.width)
            )
        return matrix

    def panels(self, keys: tuple[Value, Value]) -> Value:
        return self.f.ceil_divide(self.f.sub(keys[1], keys[0]), self.width)

    # Products

    def multiply(
        self,
        a: Value,
        steps: tuple[int, int],
        depth: Value | int,
        b: Matrix,
        corner: Value,
        sums: Value,
        sums_stride: int,
        panels: Value | None = None,
    ) -> None:
        """A strip of `a`, with these steps for a row and for a term, times `b` from `corner` on.

        It sets so many `panels` of the sums, or without that adds to all of them.
        """
        e, f = self.e, self.f
        for row in range(ROWS):
            f.store(f.offset(a, "float", row * steps[0]), f.offset(self._row_table, "ptr", row), 8)
        deepest = max(self.breadth, self.loops.most_queries)
        offsets = np.arange(depth if isinstance(depth, int) else deepest)
        table = Buffer("offsets", INT64, offsets.size, Kind.LITERAL, offsets * steps[1])
        f.call(
            e.argument(Strip(Microkernel(FLOAT32, FLOAT32, FLOAT32), ROWS, b.width), "ptr"), "void",
            self._row_table, e.argument(table, "ptr"), depth,
            corner, b.stride, b.panel_stride, panels or b.panels,
            sums, sums_stride, constant(panels is None, "i1"), corner, 0,
        )  # fmt: skip

    def dots(
        self, rows: Matrix, columns: Matrix, tile: Read, stride: int, seen: tuple[Value, Value]
    ) -> None:
        """Each row of the strip in scope, times each column from the key in scope on."""
        a, depth = self.address(rows[self.row, ZERO]), columns.panel_stride // columns.width
        corner = self.address(columns[ZERO, self.column])
        self.multiply(
            a,
            (rows.stride, 1),
            depth,
            columns,
            corner,
            self.address(tile),
            stride,
            self.panels(seen),
        )

    def add_product(
        self, tile: Read, b: Matrix, sums: Matrix, stride: int, seen: tuple[Value, Value]
    ) -> None:
        """Add the strip in scope of a tile, times the rows of `b` from the key in scope on."""
        corner, place = self.address(b[self.column, ZERO]), self.address(sums[self.row, ZERO])
        depth = self.f.sub(seen[1], seen[0])
        self.multiply(self.address(tile), (stride, 1), depth, b, corner, place, sums.stride)
