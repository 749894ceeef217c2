"""Emits sweeps as loops whose innermost one runs on vectors, and row kernels of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ....compiler.ir import expr
from ....compiler.ir.expr import Guard, Read, Reduction, Rewriter, cost_of, walk
from ....compiler.ir.index import ZERO, Loaded, Var, count_of
from ....compiler.ir.loops import CHUNK, RowKernel, Store, Sweep
from ....compiler.ir.sizes import typical
from ....framework.types.dims import Dim, Size, is_at_most, symbol
from ....framework.types.dtypes import FLOAT32, FLOAT64, DType
from . import arithmetic
from .emitter import Emitter, Lanes
from .llvm import Cell, Value, constant, vector
from .tiles import emit_tiles

AHEAD = 32  # rows by which a scatter prefetches its targets
BLOCK = 2048  # A float32 sum moves into its float64 total after this many elements.


@dataclass(frozen=True)
class Span:
    """The part of its range that a variable runs through."""

    start: Value | int
    stop: Value | int
    extent: Size  # of the whole range. Only the part at its end is no multiple of the vector width.


ANY_EXTENT = symbol("any")  # for a span that may have any length


def emit_row_kernel(e: Emitter, kernel: RowKernel) -> None:
    f, row = e.f, kernel.row
    if kernel.chunks == 1:
        rows = Span(0, e.limit(row.extent), row.extent)
    else:
        start = f.mul(e.chunk, e.limit(kernel.rows_per_chunk))
        stop = f.min(f.add(start, e.limit(kernel.rows_per_chunk)), e.limit(row.extent))
        rows = Span(start, stop, row.extent)
    with e.scope({CHUNK: e.chunk}):
        for sweep in kernel.prologue:
            emit_sweep(e, sweep)
        if any(row in sweep.variables for sweep in kernel.sweeps):
            emit_sweep(e, kernel.sweeps[0], {row: rows})
            return
        with f.loop(rows.start, rows.stop) as number, e.scope({row: number}):
            for sweep in kernel.sweeps:
                emit_sweep(e, sweep)


def emit_sweep(e: Emitter, sweep: Sweep, spans: Mapping[Var, Span] | None = None) -> None:
    with e.scope():  # What it loads may change afterwards.
        if sweep.tiled:
            emit_tiles(e, sweep)
        else:
            _SweepEmitter(e, sweep, spans or {}).level(0)


def _wide(store: Store) -> DType:
    dtype = store.buffer.dtype
    return FLOAT64 if dtype == FLOAT32 and store.combiner == "add" else dtype


class _SweepEmitter:
    def __init__(self, e: Emitter, sweep: Sweep, spans: Mapping[Var, Span]) -> None:
        self._e, self._f, self._sweep, self._spans = e, e.f, sweep, spans
        self._roots = [root for store in sweep.stores for root in store.roots]
        self._totals: dict[Store, Cell] = {}  # of stores whose index ignores the loops now open

    def level(self, depth: int) -> None:
        e, loops = self._e, self._sweep.variables[depth:]
        if not loops:
            self._body({})
            return
        begun = [
            store
            for store in self._sweep.stores
            if store.combiner
            and store not in self._totals
            and store.index.variables.isdisjoint(loops)
        ]
        for store in begun:
            self._totals[store] = self._f.cell(self._neutral(store, _wide(store)))
        e.hoist(self._roots, [store.index for store in self._sweep.stores])
        var = loops[0]
        span = self._spans.get(var) or Span(0, e.limit(var.extent), var.extent)
        if len(loops) > 1:
            with self._f.loop(span.start, span.stop) as step, e.scope({var: step}):
                self.level(depth + 1)
        else:
            self._prefetch_target(var)
            self._innermost(var, span)
        for store in begun:
            total = self._totals.pop(store).get()
            self._write(store, arithmetic.cast(self._f, total, _wide(store), store.buffer.dtype))

    def _prefetch_target(self, column: Var) -> None:
        """No processor can foresee which rows a scatter will touch, but its indices say so."""
        e, f, sweep, store = self._e, self._f, self._sweep, self._sweep.stores[0]
        scattered = store.index.part(lambda atom: isinstance(atom, Loaded)).variables
        rows = [var for var in sweep.variables if var in scattered]
        if not rows or column in scattered or not isinstance(column.extent, int):
            return
        ahead = -(-AHEAD // max(typical(count_of(rows[1:])), 1))
        later = f.min(f.add(e.first_lane(rows[0].index), ahead), e.limit(rows[0].extent - 1))
        stand_in = Var(rows[0].extent)
        index = Rewriter({rows[0]: stand_in.index, column: ZERO}).index(store.index)
        with e.scope({stand_in: later}):
            start = e.address(store.buffer, e.first_lane(index))
        size = min(column.extent * store.buffer.dtype.itemsize, 256)
        for offset in range(0, size, self._e.target.cache_line):
            f.prefetch(f.offset(start, "i8", offset))

    def _neutral(self, store: Store, dtype: DType, lanes: int = 1) -> Value:
        assert store.combiner is not None
        return self._f.splat(self._e.value(expr.neutral(store.combiner, dtype)), lanes)

    def _combined(self, store: Store, dtype: DType, x: Value, y: Value) -> Value:
        assert store.combiner is not None
        lanes = max(x.lanes, y.lanes)
        operands = [self._f.splat(side, lanes) for side in (x, y)]
        return arithmetic.apply(self._f, store.combiner, dtype, operands)

    def _write(self, store: Store, value: Value) -> None:
        if store.combiner and not store.starts:
            old = self._e.load(store.buffer, store.index)
            value = self._combined(store, store.buffer.dtype, old, value)
        self._e.store(store.buffer, store.index, value)

    def _body(self, running: Mapping[Store, Cell]) -> None:
        values = [self._e.value(store.value) for store in self._sweep.stores]
        for store, value in zip(self._sweep.stores, values, strict=True):
            if store not in running:
                self._write(store, value)
                continue
            total = running[store].get()
            combined = self._combined(store, store.buffer.dtype, total, value)
            mask = self._e.lanes.mask
            running[store].set(self._f.select(mask, combined, total) if mask else combined)

    def _widths(self, var: Var) -> tuple[int, int]:
        """The lanes of one register, and those of the main loop, which LLVM splits into several."""
        if var in self._sweep.ordered:
            return 1, 1
        moving = [x for x in walk(self._roots) if var in x.variables]
        stores = self._sweep.stores
        floats = [x.dtype for x in (*moving, *(s.buffer for s in stores)) if x.dtype.kind == "f"]
        lanes = min(map(self._e.target.lanes, floats or [FLOAT32]))
        indices = [*(x.at[0] for x in moving if isinstance(x, Read)), *(s.index for s in stores)]
        if any(index.stride(var) not in (0, 1) for index in indices):
            return lanes, lanes
        # Several registers at once hide the latency of a chain, if there are enough to go round.
        cost = cost_of(x for x in self._roots if var in x.variables)
        if any(isinstance(x, Reduction) for x in moving):
            return lanes, 4 * lanes
        registers = 4 if cost <= 32 and len(self._totals) <= 2 else 2 if cost <= 60 else 1
        return lanes, lanes * registers

    def _innermost(self, var: Var, span: Span) -> None:
        if var in self._sweep.ordered and (previous := self._previous(var)):
            self._running_scan(var, span, previous)
            return
        f, widens = self._f, any(_wide(store) != store.buffer.dtype for store in self._totals)
        if not widens or is_at_most(span.extent, 2 * BLOCK):
            self._segments(var, span)
            return
        with f.loop(span.start, span.stop, BLOCK) as start:
            self._segments(var, Span(start, f.min(f.add(start, BLOCK), span.stop), span.extent))

    def _previous(self, var: Var) -> Guard | None:
        """Where a cumulative sum, or its like, reads what the step before has stored."""
        store, *others = self._sweep.stores
        before = expr.read(store.buffer, [Rewriter({var: var.index - 1}).index(store.index)])
        guards = (x for x in store.value.operands if isinstance(x, Guard) and not others)
        return next(
            (x for x in guards if (x.value, *x.conditions) == (before, var.index - 1)), None
        )

    def _running_scan(self, var: Var, span: Span, previous: Guard) -> None:
        """That stays in a register, since a load would have to wait for the store."""
        e, (store,) = self._e, self._sweep.stores
        last = self._f.cell(e.value(previous.otherwise))
        with (
            self._f.loop(span.start, span.stop) as step,
            e.scope({var: step, previous: last.get()}),
        ):
            last.set(value := e.value(store.value))
            self._write(store, value)

    def _segments(self, var: Var, span: Span) -> None:
        """The main loop, then the rest: in narrower vectors if its size is known, or masked."""
        f, (lanes, widest) = self._f, self._widths(var)
        if isinstance(span.start, int) and isinstance(span.stop, int):
            middle = span.stop - (span.stop - span.start) % widest
            self._vector_loop(var, span.start, middle, widest)
            while left := span.stop - middle:
                # Across a branch, LLVM takes a long vector apart unless its size is a power of 2.
                width = left if left <= lanes else 1 << left.bit_length() - 1
                self._vector_loop(var, middle, middle := middle + width, width)
            return
        stop = span.stop if isinstance(span.stop, Value) else constant(span.stop)
        middle = f.sub(stop, f.binary("urem", f.sub(stop, span.start), widest))
        self._vector_loop(var, span.start, middle, widest)
        # Masked stores are slow on some processors, so a known remainder gets its own vector.
        known, last = span.extent % lanes, stop
        if known and isinstance(known, int):
            last = f.sub(stop, f.binary("urem", f.sub(stop, middle), lanes))
        if widest > lanes or isinstance(known, Dim):
            with f.when(f.compare("slt", middle, last)):
                self._vector_loop(var, middle, last, lanes, isinstance(known, Dim))
        if known and isinstance(known, int):
            with f.when(f.compare("slt", last, stop)):
                self._vector_loop(var, last, stop, known)

    def _vector_loop(
        self, var: Var, start: Value | int, stop: Value | int, width: int, ragged: bool = False
    ) -> None:
        """Each total gets a vector of running results, and takes those in at the end."""
        if isinstance(start, int) and isinstance(stop, int) and start >= stop:
            return
        f, mask = self._f, None
        running = {x: f.cell(self._neutral(x, x.buffer.dtype, width)) for x in self._totals}
        with f.loop(start, stop, width) as step:
            if ragged and isinstance(stop, Value):
                left = f.convert("trunc", f.sub(stop, step), "i32")
                mask = f.compare("sgt", f.splat(left, width), vector(range(width)))
            with self._e.scope({var: step}, Lanes(var, width, mask)):
                self._body(running)
        for store, cell in running.items():
            dtype, wide, total = store.buffer.dtype, _wide(store), self._totals[store]
            found = arithmetic.cast(f, self._across_lanes(store, cell.get()), dtype, wide)
            total.set(self._combined(store, wide, total.get(), found))

    def _across_lanes(self, store: Store, x: Value) -> Value:
        dtype = store.buffer.dtype
        while x.lanes > 1:
            half = 1 << (x.lanes - 1).bit_length() - 1
            padding = self._neutral(store, dtype, x.lanes)
            picks = [min(lane, x.lanes) for lane in range(2 * half)]
            low, high = (self._f.shuffle(x, padding, part) for part in (picks[:half], picks[half:]))
            x = self._combined(store, dtype, low, high)
        return x
