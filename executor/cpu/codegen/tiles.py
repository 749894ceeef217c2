"""Emits a transposing copy: square tiles are loaded along one loop, and stored along the other."""

from __future__ import annotations

from contextlib import ExitStack

from ....compiler.ir.index import Var
from ....compiler.ir.loops import TILE, Sweep
from ....compiler.ir.sizes import typical
from ....framework.types.dtypes import FLOAT32
from .emitter import Emitter, Lanes
from .llvm import Function, Value


def emit_tiles(e: Emitter, sweep: Sweep) -> None:
    f, (store,), (source, target) = e.f, sweep.stores, sweep.variables
    side = min(e.target.lanes(FLOAT32), TILE)
    starts: dict[Var, Value] = {}
    e.hoist([store.value], [store.index])
    # With the shorter loop inside, both halves of each cache line are used while it is at hand.
    with ExitStack() as loops:
        for var in sorted(sweep.variables, key=lambda var: -typical(var.extent)):
            start = loops.enter_context(f.loop(0, e.limit(var.extent), side))
            # The last tile overlaps the one before it, which does a copy no harm.
            starts[var] = f.min(start, e.limit(var.extent - side))
        rows = []
        for step in range(side):
            with e.scope(starts | {target: f.add(starts[target], step)}, Lanes(source, side)):
                rows.append(f.splat(e.value(store.value), side))
        for step, column in enumerate(_transposed(f, rows)):
            with e.scope(starts | {source: f.add(starts[source], step)}, Lanes(target, side)):
                e.store(store.buffer, store.index, column)


def _transposed(f: Function, rows: list[Value]) -> list[Value]:
    """4 or 8 vectors. All shuffles but the last stay within 4 lanes, where they are cheap."""
    side = len(rows)

    def interleaved(x: Value, y: Value, half: int) -> Value:
        lanes = [group + half + step for group in range(0, side, 4) for step in (0, 1)]
        return f.shuffle(x, y, [lane + offset for lane in lanes for offset in (0, side)])

    for _ in range(2):
        rows = [
            interleaved(rows[group + step], rows[group + step + 2], half)
            for group in range(0, side, 4)
            for step in (0, 1)
            for half in (0, 2)
        ]
    if side == 4:
        return rows
    picks = [[half + lane + offset for offset in (0, side) for lane in range(4)] for half in (0, 4)]
    return [f.shuffle(rows[step], rows[step + 4], pick) for pick in picks for step in range(4)]
