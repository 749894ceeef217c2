"""Emits contractions: matrix products and convolutions, as one register-tiled template.

`a` is read in place. Its address is the sum of a row's offset and an inner offset, and the
kernel tabulates both, so transposes and windows all run on one shared strip routine. That routine
keeps a tile of 6 rows by a few vectors in registers, broadcasting `a` and loading panels of `b`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...compiler.index import Var
from ...compiler.loops import Buffer, Contraction, Kind, Sweep
from ...framework import dims
from ...framework.dims import Size, ceil_divide, evaluate
from ...framework.dtypes import INT64, DType
from .emitter import Emitter
from .host import Machine
from .llvm import Function, Value, constant, element_of, module_text
from .sweeps import Span, emit_sweep

ROWS = 6
DEEPEST = 384  # of a block of the inner loop: a strip of `a` then stays in the first cache
BLOCK_BYTES = 192 << 10  # of `b`, which stays in the second cache while the strips pass
MOST_ROWS = 32 * ROWS
CHUNK_WORK = 400_000  # multiplications that pay for handing a chunk to another thread
CHUNKS_PER_THREAD = 8


@dataclass(frozen=True)
class Strip:
    """The shared routine for `rows` rows. Kernels get its address as an argument."""

    dtype: DType
    rows: int
    width: int

    def text(self, machine: Machine) -> str:
        f = Function(
            "kernel", ["ptr", "ptr", "i64", "ptr", "i64", "i64", "i64", "ptr", "i64", "i1"]
        )
        row_table, offsets, depth, b, inner_stride, panel_stride, panels, c, c_stride, adds = (
            f.parameters
        )
        element, size, lanes = (
            element_of(self.dtype),
            self.dtype.itemsize,
            machine.lanes(self.dtype),
        )
        columns = range(0, self.width, lanes)
        rows = [f.word(row_table, row, "ptr") for row in range(self.rows)]
        with f.loop(0, panels) as panel:
            tile = [[f.cell(constant(0, element, lanes)) for _ in columns] for _ in rows]
            cursor = f.cell(f.offset(b, element, f.mul(panel, panel_stride)))
            with f.loop(0, depth) as step:
                offset = f.word(offsets, step)
                vectors = [
                    f.load(f.offset(cursor.get(), element, at), element, lanes, size)
                    for at in columns
                ]
                for row, sums in zip(rows, tile, strict=True):
                    factor = f.splat(
                        f.load(f.offset(row, element, offset), element, 1, size), lanes
                    )
                    for total, loaded in zip(sums, vectors, strict=True):
                        total.set(f.intrinsic("fmuladd", factor, loaded, total.get()))
                cursor.set(f.offset(cursor.get(), element, inner_stride))
            corner = f.offset(c, element, f.mul(panel, self.width))
            places = [
                (total, f.offset(f.offset(corner, element, f.mul(c_stride, row)), element, at))
                for row, sums in enumerate(tile)
                for total, at in zip(sums, columns, strict=True)
            ]
            with f.when(adds):
                for total, address in places:
                    total.set(f.binary("fadd", f.load(address, element, lanes, size), total.get()))
            for total, address in places:
                f.store(total.get(), address, size)
        return module_text(f)


@dataclass(frozen=True, eq=False)
class Tiling:
    """How a contraction is cut into chunks. It changes no bit, so it may depend on the threads."""

    kernel: Contraction

    @property
    def depth(self) -> Size:
        """The length of a block of the inner loop. This does decide how sums round."""
        length = self.kernel.inner_per_part
        return dims.maximum(ceil_divide(length, dims.maximum(ceil_divide(length, DEEPEST), 1)), 1)

    @property
    def symbols(self) -> frozenset[str]:
        k = self.kernel
        return dims.symbols_of(var.extent for var in (k.part, k.batch, k.row, k.column, k.inner))

    def numbers(self, sizes: Mapping[str, int], threads: int) -> dict[str, int]:
        k, width = self.kernel, self.kernel.panel_width
        rows, columns, inner = (
            evaluate(s, sizes) for s in (k.row.extent, k.column.extent, k.inner_per_part)
        )
        groups = evaluate(k.part.extent * k.batch.extent, sizes)
        strips, panels = -(-rows // ROWS), -(-columns // width)
        widest = max(BLOCK_BYTES // (evaluate(self.depth, sizes) * width * k.b.dtype.itemsize), 1)
        widest = min(widest, 512 // width)
        down, across = max(-(-rows // MOST_ROWS), 1), max(-(-panels // widest), 1)
        wanted = min(
            CHUNKS_PER_THREAD * threads if threads > 1 else 1,
            groups * rows * columns * inner // CHUNK_WORK,
        )
        while groups * down * across < wanted and (down < strips or across < panels):
            if across < panels and (down >= strips or columns / across > rows / down):
                across += 1
            else:
                down += 1
        height, breadth = max(-(-strips // down), 1) * ROWS, max(-(-panels // across), 1) * width
        down, across = -(-rows // height), -(-columns // breadth)
        return {
            "height": height,
            "breadth": breadth,
            "down": down,
            "across": across,
            "chunks": groups * down * across,
        }


def emit_contraction(e: Emitter, kernel: Contraction) -> Tiling:
    tiling = Tiling(kernel)
    _ContractionEmitter(e, kernel, tiling).emit()
    return tiling


class _ContractionEmitter:
    def __init__(self, e: Emitter, kernel: Contraction, tiling: Tiling) -> None:
        self._e, self._f, self._k, self._tiling = e, e.f, kernel, tiling
        self._dtype, self._element = kernel.b.dtype, element_of(kernel.b.dtype)
        index = kernel.a.at[0]
        self._row_offset = index.part(lambda atom: kernel.row in atom.variables)
        self._inner_offset = index.part(lambda atom: kernel.inner in atom.variables)
        self._a_start = index - self._row_offset - self._inner_offset
        self._sums = Buffer("sums", self._dtype, MOST_ROWS * 512, Kind.SCRATCH)
        self._rows = e.f.local(f"[{ROWS} x ptr]")

    def _number(self, name: str) -> Value:
        return self._e.argument((self._tiling, name))

    def _block(self, number: Value, length: Value, var: Var) -> tuple[Value, Value]:
        start = self._f.mul(number, length)
        return start, self._f.min(self._f.add(start, length), self._e.limit(var.extent))

    def emit(self) -> None:
        e, f, k = self._e, self._f, self._k
        rest, numbers = e.chunk, []
        for count in (
            self._number("across"),
            self._number("down"),
            e.size(dims.maximum(k.batch.extent, 1)),
        ):
            numbers.append(f.binary("urem", rest, count))
            rest = f.binary("udiv", rest, count)
        left, right = self._block(numbers[0], self._number("breadth"), k.column)
        top, bottom = self._block(numbers[1], self._number("height"), k.row)
        first, last = self._block(rest, e.size(k.inner_per_part), k.inner)
        with e.scope({k.batch: numbers[2], k.part: rest}):
            a = e.address(k.a.source, e.first_lane(self._a_start))
            panel = f.binary("udiv", left, k.panel_width)
            b = e.address(
                k.b, f.add(e.first_lane(k.b_start), f.mul(panel, e.limit(k.panel_stride)))
            )
            depth = e.size(self._tiling.depth)
            one_block = f.compare("sle", f.sub(last, first), depth)
            # An empty sum still takes one turn, which writes its zeros.
            with f.loop(first, f.intrinsic("smax", last, f.add(first, 1)), depth) as start:
                stop = f.min(f.add(start, depth), last)
                offsets = self._inner_offsets(start, stop)
                block = f.offset(b, self._element, f.mul(start, e.limit(k.inner_stride)))
                with f.loop(top, bottom, ROWS) as row:
                    # With one block, each strip is finished at once, so all use the same memory.
                    held = f.select(
                        one_block, constant(0), f.mul(f.sub(row, top), self._number("breadth"))
                    )
                    sums = e.address(self._sums, held)
                    end = f.min(f.add(row, ROWS), bottom)
                    self._strip(
                        a,
                        offsets,
                        f.sub(stop, start),
                        block,
                        sums,
                        (row, end),
                        f.sub(right, left),
                        f.compare("ne", start, first),
                    )
                    with f.when(f.compare("sge", stop, last)):
                        self._epilogue(sums, (row, end), Span(left, right, k.column.extent))

    def _inner_offsets(self, start: Value, stop: Value) -> Value:
        e, f = self._e, self._f
        table = e.argument(Buffer("offsets", INT64, DEEPEST, Kind.SCRATCH))
        with f.loop(start, stop) as step, e.scope({self._k.inner: step}):
            f.store(e.first_lane(self._inner_offset), f.offset(table, "i64", f.sub(step, start)), 8)
        return table

    def _strip(
        self,
        a: Value,
        offsets: Value,
        depth: Value,
        b: Value,
        sums: Value,
        rows: tuple[Value, Value],
        columns: Value,
        adds: Value,
    ) -> None:
        e, f, k, (row, end) = self._e, self._f, self._k, rows
        with f.loop(0, ROWS) as turn, e.scope({k.row: f.min(f.add(row, turn), f.sub(end, 1))}):
            f.store(
                f.offset(a, self._element, e.first_lane(self._row_offset)),
                f.offset(self._rows, "ptr", turn),
                8,
            )
        routine = e.argument(Strip(self._dtype, ROWS, k.panel_width), "ptr")
        extent = k.row.extent
        for height in (
            4,
            2,
        ):  # The last strip may be short, and its spare rows repeat its last one.
            if not isinstance(extent, int) or height - 2 < extent % ROWS <= height:
                shorter = e.argument(Strip(self._dtype, height, k.panel_width), "ptr")
                routine = f.select(f.compare("sle", f.sub(end, row), height), shorter, routine)
        panels = f.binary("udiv", f.add(columns, k.panel_width - 1), k.panel_width)
        strides = e.size(k.inner_stride), e.size(k.panel_stride)
        f.call(
            routine,
            "void",
            self._rows,
            offsets,
            depth,
            b,
            *strides,
            panels,
            sums,
            self._number("breadth"),
            adds,
        )

    def _epilogue(self, sums: Value, rows: tuple[Value, Value], columns: Span) -> None:
        e, f, k = self._e, self._f, self._k
        with f.loop(*rows) as row, e.scope({k.row: row}):
            shift = f.sub(f.mul(f.sub(row, rows[0]), self._number("breadth")), columns.start)
            e.addresses[k.total] = f.offset(sums, self._element, shift)
            emit_sweep(e, Sweep((k.column,), k.epilogue), {k.column: columns})
