"""Emits a contraction of one row. It uses each weight once, so it only has to keep memory busy."""

from __future__ import annotations

from .....compiler.ir.loops import Buffer, Contraction, Kind, Sweep
from .....compiler.ir.sizes import typical
from .....framework.types.dims import Size, ceil_divide, maximum
from ..emitter import Emitter
from ..llvm import Value, element_of
from ..sweeps import Span, emit_sweep
from .sums import Sums

CHUNK_BYTES = 16 << 10  # of `b`, at least
FEWEST_CHUNKS = 16  # for each batch, if they are long enough
MOST_COLUMNS = 2048  # of a chunk
AHEAD = 2048  # how many bytes early `b` is asked for
CHAINS = 8  # of instructions that wait for each other


def emit_single_row(e: Emitter, k: Contraction) -> Size:
    """Gives the number of chunks."""
    f, width, how = e.f, k.panel_width, k.microkernel
    panel_bytes = max(typical(k.inner.extent), 1) * how.words * width * k.b.dtype.itemsize
    panels = max(CHUNK_BYTES // panel_bytes, typical(k.column.extent) // (width * FEWEST_CHUNKS), 1)
    breadth = min(panels, MOST_COLUMNS // width) * width
    across = maximum(ceil_divide(k.column.extent, breadth), 1)
    left = f.mul(f.binary("urem", e.chunk, e.size(across)), breadth)
    right = f.min(f.add(left, breadth), e.limit(k.column.extent))
    found, element = Buffer("sums", k.total.dtype, breadth, Kind.SCRATCH), element_of(k.total.dtype)
    e.addresses[k.total] = e.address(found, f.mul(left, -1))
    with e.scope({k.batch: f.binary("udiv", e.chunk, e.size(across))}):
        with f.loop(left, right, width) as column:
            sums = _panel(e, k, f.binary("udiv", column, width))
            for at, vector in zip(sums.columns, sums.totals()[0], strict=True):
                f.store(vector, f.offset(e.address(k.total, column), element, at))
        emit_sweep(
            e, Sweep((k.column,), k.epilogue), {k.column: Span(left, right, k.column.extent)}
        )
    return k.batch.extent * across


def _panel(e: Emitter, k: Contraction, panel: Value) -> Sums:
    f, how, line = e.f, k.microkernel, e.target.cache_line
    chains = CHAINS // 2 if how.nibbles else CHAINS  # Unpacking takes time, and registers.
    ways = max(chains // -(-k.panel_width // e.target.lanes(how.sums)), 1)
    sums = Sums(f, e.target, how, 1, k.panel_width, ways)
    start = f.add(e.first_lane(k.b_start), f.mul(panel, e.limit(k.panel_stride)))

    def steps(first: Value, count: int) -> None:
        offset = f.add(start, f.mul(first, e.limit(k.inner_stride)))
        b, scales = e.address(k.b, offset), None
        for at in range(0, count * how.words * k.panel_width * k.b.dtype.itemsize, line):
            f.prefetch(f.offset(b, "i8", AHEAD + at))
        if k.scales:
            scales = e.address(k.scales, f.binary("udiv", offset, how.words))
            f.prefetch(f.offset(scales, "i8", AHEAD // how.words))
        for at in range(count):
            with e.scope({k.inner: f.add(first, at)}):
                a = e.address(k.a.source, e.first_lane(k.a.at[0]))
            sums.step(
                [a], f.offset(b, element_of(k.b.dtype), f.mul(e.size(k.inner_stride), at)), scales
            )

    together = 1 if how.words > 1 or k.scales else ways
    middle = e.limit(k.inner.extent // together * together)
    with f.loop(0, middle, together) as step:
        steps(step, together)
    if k.inner.extent % together != 0:
        with f.loop(middle, e.limit(k.inner.extent)) as step:
            steps(step, 1)
    return sums
