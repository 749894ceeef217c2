"""Emits a contraction: a matrix product or a convolution, `a @ b`, with its epilogue.

The result is cut into rectangular chunks, which threads take. Within a chunk, the inner sum goes in
blocks, so that the part of `b` in use stays in cache. For each block, a routine from `strips`
multiplies a *strip* of a few rows of `a` by it. The epilogue runs on a strip once its sums are
whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from .....compiler.ir.expr import loaded_values
from .....compiler.ir.index import Var
from .....compiler.ir.loops import Buffer, Contraction, Kind, Sweep
from .....compiler.ir.sizes import few, typical
from .....compiler.microkernel import Microkernel
from .....framework.types import dims
from .....framework.types.dims import Shape, Size, ceil_divide
from .....framework.types.dtypes import INT64
from ..emitter import Emitter
from ..llvm import Value, constant, element_of
from ..sweeps import Span, emit_sweep
from .routine import DEEPEST, LOOKAHEAD, deepest
from .strips import ROWS, Strip

LARGEST_BLOCK = 256 << 10  # of `b`, in bytes. It stays in the second cache while the strips pass.
STREAMED_BYTES = 1536  # of `b` for each row: while one small block is used, the next one arrives
MOST_ROWS, MOST_COLUMNS = 32 * ROWS, 512  # of a chunk
CHUNK_WORK = 400_000  # multiplications that pay for handing a chunk to another thread
LONGEST_PREFETCHED = 512  # of the rows of `a`, in bytes


@dataclass(frozen=True)
class Tiling:
    """What decides how a contraction is cut into chunks, once a run's sizes are known."""

    extents: Shape  # the parts of all batches, the rows, the columns, and a part's inner loop
    panel_width: int
    microkernel: Microkernel
    streams_b: bool
    block_bytes: int

    @property
    def depth(self) -> Size:
        """The length of a block of the inner loop. This does decide how sums round."""
        length, most = self.extents[3], deepest(self.microkernel)
        return dims.maximum(ceil_divide(length, dims.maximum(ceil_divide(length, most), 1)), 1)

    @property
    def symbols(self) -> frozenset[str]:
        return dims.symbols_of(self.extents)


@dataclass(frozen=True)
class _Range:
    start: Value
    stop: Value


class ContractionEmitter:
    def __init__(self, e: Emitter, kernel: Contraction) -> None:
        self._e, self._f, self._k = e, e.f, kernel
        self._tiling = Tiling(
            (
                kernel.part.extent * kernel.batch.extent,
                kernel.row.extent,
                kernel.column.extent,
                kernel.inner_per_part,
            ),
            *(kernel.panel_width, kernel.microkernel, kernel.streams_b),
            min(e.target.second_cache // 2, LARGEST_BLOCK),
        )
        self._dtype, self._element = kernel.a.dtype, element_of(kernel.a.dtype)
        self._height = kernel.microkernel.rows
        index = kernel.a.at[0]
        self._row_offset = index.part(lambda atom: kernel.row in atom.variables)
        self._inner_offset = index.part(lambda atom: kernel.inner in atom.variables)
        self._a_start = index - self._row_offset - self._inner_offset
        self._sums = Buffer("sums", kernel.total.dtype, MOST_ROWS * MOST_COLUMNS, Kind.SCRATCH)
        self._offsets = e.argument(Buffer("offsets", INT64, DEEPEST + LOOKAHEAD, Kind.SCRATCH))
        self._rows = e.f.local(f"[{self._height} x ptr]")
        steps = (abs(typical(scale)) for scale in self._inner_offset.terms.values())
        room = e.target.first_cache * 2 // 3  # A panel of `b` passes through the rest.
        self._a_is_large = typical(kernel.a.source.size) * self._dtype.itemsize > room
        copies = (
            kernel.microkernel.depth == 1
            and min(steps, default=1) * self._dtype.itemsize >= e.target.cache_line
            and self._a_is_large
            and typical(kernel.column.extent) > 2 * kernel.panel_width
        )
        step = kernel.panel_width * kernel.microkernel.words * kernel.b.dtype.itemsize
        self._lines = -(-step // e.target.cache_line)  # of `b`, in a step
        strips = max(min(few(kernel.row.extent), MOST_ROWS // 4) // self._height, 1)
        prefetches = -(-self._lines // strips) * kernel.streams_b
        self._strip = Strip(
            kernel.microkernel, self._height, kernel.panel_width, copies, prefetches
        )

    def _number(self, name: str) -> Value:
        return self._e.argument((self._tiling, name))

    def _range(self, start: Value, length: Value | int, limit: Value | int) -> _Range:
        return _Range(start, self._f.min(self._f.add(start, length), limit))

    def _length(self, span: _Range) -> Value:
        return self._f.sub(span.stop, span.start)

    @contextmanager
    def _in_chunk(self, chunk: Value) -> Iterator[tuple[_Range, _Range, _Range]]:
        """Sets the batch and the part, and yields the rows, the columns and the inner steps."""
        e, f, k = self._e, self._f, self._k
        part, numbers = chunk, []
        batches = dims.maximum(k.batch.extent, 1)
        for count in (self._number("across"), self._number("down"), e.size(batches)):
            numbers.append(f.binary("urem", part, count))
            part = f.binary("udiv", part, count)

        def share(number: Value, length: Value, var: Var) -> _Range:
            return self._range(f.mul(number, length), length, e.limit(var.extent))

        columns = share(numbers[0], self._number("breadth"), k.column)
        rows = share(numbers[1], self._number("height"), k.row)
        with e.scope({k.batch: numbers[2], k.part: part}):
            yield rows, columns, share(part, e.size(k.inner_per_part), k.inner)

    def _b_at(self, column: Value, step: Value, in_scales: bool = False) -> Value:
        e, f, k = self._e, self._f, self._k
        skipped = f.mul(f.binary("udiv", column, k.panel_width), e.limit(k.panel_stride))
        offset = f.add(
            e.first_lane(k.b_start), f.add(skipped, f.mul(step, e.limit(k.inner_stride)))
        )
        if in_scales and k.scales:
            return e.address(k.scales, f.binary("udiv", offset, k.microkernel.words))
        return e.address(k.b, offset)

    def emit(self) -> Tiling:
        following = Value("ptr", 1, "null")
        if self._k.streams_b:
            with self._in_chunk(self._f.add(self._e.chunk, 1)) as (_, columns, inner):
                following = self._b_at(columns.start, inner.start)
        with self._in_chunk(self._e.chunk) as ranges:
            self._chunk(*ranges, following)
        return self._tiling

    def _chunk(self, rows: _Range, columns: _Range, inner: _Range, following: Value) -> None:
        """`following` is where the next chunk starts in `b`."""
        e, f, k = self._e, self._f, self._k
        a = e.address(k.a.source, e.first_lane(self._a_start))
        strips = f.ceil_divide(self._length(rows), self._height)
        turns = f.mul(strips, max(self._strip.prefetches, 1))
        pace = f.binary("udiv", f.add(turns, self._lines * e.target.cache_line - 1), turns)
        panels = f.ceil_divide(self._length(columns), k.panel_width)
        depth, breadth = e.size(self._tiling.depth), self._number("breadth")
        # With one block, each strip is finished at once, so all of them use the same sums.
        row_stride = f.select(f.compare("sle", self._length(inner), depth), constant(0), breadth)
        # An empty sum still takes one turn, which writes its zeros.
        stop = f.max(inner.stop, f.add(inner.start, 1))
        with f.loop(inner.start, stop, depth) as start:
            block = self._range(start, depth, inner.stop)
            adds = f.compare("ne", start, inner.start)
            ends = f.compare("sge", block.stop, inner.stop)
            self._fill_offsets(block)
            b_block = self._b_at(columns.start, start)
            scales = [self._b_at(columns.start, start, in_scales=True)] if k.scales else []
            ahead = f.cell(f.select(ends, following, self._b_at(columns.start, block.stop)))
            with f.loop(rows.start, rows.stop, self._height) as row:
                strip = self._range(row, self._height, rows.stop)
                sums = e.address(self._sums, f.mul(f.sub(row, rows.start), row_stride))
                self._fill_rows(a, strip)
                self._prefetch_rows(a, strip.stop)
                with f.when(ends):
                    self._prefetch_epilogue(strip, columns)
                f.call(
                    self._routine(self._length(strip)), "void",
                    self._rows, self._offsets, self._length(block),
                    b_block, e.size(k.inner_stride), e.size(k.panel_stride), panels,
                    sums, breadth, adds, ahead.get(), pace, *scales,
                )  # fmt: skip
                walked = f.mul(f.mul(pace, depth), self._strip.prefetches)
                ahead.set(f.offset(ahead.get(), "i8", walked))
                with f.when(ends):
                    self._epilogue(sums, strip, columns)

    def _fill_offsets(self, block: _Range) -> None:
        e, f = self._e, self._f
        with f.loop(block.start, block.stop) as step, e.scope({self._k.inner: step}):
            entry = f.offset(self._offsets, "i64", f.sub(step, block.start))
            f.store(e.first_lane(self._inner_offset), entry, 8)

    def _row_of(self, a: Value, row: Value) -> Value:
        with self._e.scope({self._k.row: row}):
            return self._f.offset(a, self._element, self._e.first_lane(self._row_offset))

    def _fill_rows(self, a: Value, strip: _Range) -> None:
        """The spare rows of a short strip repeat its last one."""
        f = self._f
        with f.loop(0, self._height) as turn:
            row = f.min(f.add(strip.start, turn), f.sub(strip.stop, 1))
            f.store(self._row_of(a, row), f.offset(self._rows, "ptr", turn), 8)

    def _prefetch_rows(self, a: Value, first: Value) -> None:
        """Short rows end before the processor has noticed that they are being read."""
        e, f, k = self._e, self._f, self._k
        size = k.length * self._dtype.itemsize
        short = isinstance(size, int) and size <= LONGEST_PREFETCHED
        in_order = self._inner_offset == k.inner.index * k.microkernel.depth
        if not short or not in_order or not self._a_is_large:
            return
        with f.loop(first, f.min(f.add(first, self._height), e.limit(k.row.extent))) as row:
            start = self._row_of(a, row)
            for offset in range(0, typical(size), e.target.cache_line):
                f.prefetch(f.offset(start, "i8", offset))

    def _prefetch_epilogue(self, strip: _Range, columns: _Range) -> None:
        """Its large arrays then arrive while the strip is multiplied, and not afterwards."""
        e, f, k = self._e, self._f, self._k
        places = [(x.source, x.at[0]) for store in k.epilogue for x in store.reads]
        places += [(store.buffer, store.index) for store in k.epilogue]
        for buffer, index in dict.fromkeys(places):
            is_large = typical(buffer.size) * buffer.dtype.itemsize > e.target.second_cache // 2
            if not is_large or index.stride(k.column) != 1 or loaded_values([index]):
                continue
            line = e.target.cache_line // buffer.dtype.itemsize
            with (
                f.loop(strip.start, strip.stop) as row,
                f.loop(columns.start, columns.stop, line) as column,
                e.scope({k.row: row, k.column: column}),
            ):
                f.prefetch(e.address(buffer, e.first_lane(index)))

    def _routine(self, count: Value) -> Value:
        """The last strip may be short, and then has a routine with fewer rows."""
        e, f, extent = self._e, self._f, self._k.row.extent
        routine = e.argument(self._strip, "ptr")
        for rows in () if self._k.microkernel.on_tiles else (4, 2):
            if not isinstance(extent, int) or rows - 2 < extent % self._height <= rows:
                shorter = e.argument(replace(self._strip, rows=rows, copies=False), "ptr")
                routine = f.select(f.compare("sle", count, rows), shorter, routine)
        return routine

    def _epilogue(self, sums: Value, strip: _Range, columns: _Range) -> None:
        e, f, k = self._e, self._f, self._k
        with f.loop(strip.start, strip.stop) as row, e.scope({k.row: row}):
            shift = f.sub(f.mul(f.sub(row, strip.start), self._number("breadth")), columns.start)
            e.addresses[k.total] = f.offset(sums, element_of(k.total.dtype), shift)
            span = Span(columns.start, columns.stop, k.column.extent)
            emit_sweep(e, Sweep((k.column,), k.epilogue), {k.column: span})
