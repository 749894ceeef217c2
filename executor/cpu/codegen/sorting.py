"""Emits the stable sort of rows of int64 keys: a bottom-up merge sort of their positions."""

from __future__ import annotations

from ....compiler.ir.loops import Buffer, Kind, Sort
from ....framework.types import dims
from ....framework.types.dims import Size, ceil_divide
from ....framework.types.dtypes import INT64
from .emitter import Emitter
from .llvm import Function, Value

CHUNK_KEYS = 1024


def emit_sort(e: Emitter, kernel: Sort) -> Size:
    """Gives the number of chunks."""
    f, length = e.f, e.size(kernel.length)
    per_chunk = ceil_divide(CHUNK_KEYS, dims.maximum(kernel.length, 1))
    spare = e.argument(Buffer("spare", INT64, kernel.length, Kind.SCRATCH))
    first = f.mul(e.chunk, e.limit(per_chunk))
    with f.loop(first, f.min(f.add(first, e.limit(per_chunk)), e.limit(kernel.rows))) as row:
        keys, order = (e.address(b, f.mul(row, length)) for b in (kernel.keys, kernel.order))
        with f.loop(0, length) as at:
            f.store(at, f.offset(order, "i64", at), 8)
        run = f.cell(1)
        with f.forever() as done:  # Two passes a turn, so that the result ends where it began.
            f.jump(done, f.compare("sge", run.get(), length))
            _merge_runs(f, keys, order, spare, length, run.get())
            _merge_runs(f, keys, spare, order, length, f.mul(run.get(), 2))
            run.set(f.mul(run.get(), 4))
    return ceil_divide(kernel.rows, per_chunk)


def _merge_runs(
    f: Function, keys: Value, source: Value, target: Value, length: Value, run: Value
) -> None:
    with f.loop(0, length, f.mul(run, 2)) as start:
        middle, end = (f.min(f.add(start, f.mul(run, count)), length) for count in (1, 2))
        left, right = f.cell(start), f.cell(middle)
        with f.loop(start, end) as at:
            heads = [f.word(source, f.min(side.get(), f.sub(end, 1))) for side in (left, right)]
            in_order = f.compare("sle", *(f.word(keys, head) for head in heads))
            preferred = f.binary("or", in_order, f.compare("sge", right.get(), end))
            takes_left = f.binary("and", preferred, f.compare("slt", left.get(), middle))
            f.store(f.select(takes_left, *heads), f.offset(target, "i64", at), 8)
            left.set(f.select(takes_left, f.add(left.get(), 1), left.get()))
            right.set(f.select(takes_left, right.get(), f.add(right.get(), 1)))
