"""The kernel of attention itself."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from .....compiler.ir import expr
from .....compiler.ir.expr import Expr, Rewriter
from .....compiler.ir.index import Var
from .....compiler.ir.loops import ClaimedKernel, Sweep
from .....compiler.ir.terms import divide, equal, multiply, subtract, where
from .....framework.types.dims import Size
from .....framework.types.dtypes import FLOAT32
from ..emitter import Emitter
from ..functions.exponential import exp_up_to_one
from ..llvm import Value
from ..products.strips import ROWS
from ..sweeps import emit_sweep
from .blocks import NOTHING, BlockLoops, Blocks, Matrix, put, scratch


@dataclass(frozen=True, eq=False)
class Attend(BlockLoops):
    """For each group (a head of an example), the softmax-weighted sum of the values."""

    name: ClassVar[str] = "attention"
    products: ClassVar[tuple[int, int]] = (1, 1)
    most_queries: ClassVar[int] = 96 * ROWS

    def emit(self, emitter: Emitter, kernel: ClaimedKernel) -> Size:
        _Forward(emitter, self, kernel).emit()
        return self.group.extent * self.blocks


class _Forward(Blocks):
    def __init__(self, e: Emitter, loops: Attend, kernel: ClaimedKernel) -> None:
        super().__init__(e, loops, kernel, int(loops.feature.extent + loops.value_feature.extent))  # pyright: ignore[reportArgumentType]
        self._queries = self.matrix("queries", loops.most_queries, loops.feature)
        self._values = self.matrix("values", self.breadth, loops.value_feature)
        self._sums = self.matrix("sums", loops.most_queries, loops.value_feature)
        self._strip = Var(loops.query.extent)
        self._scores = self.tile("scores", ROWS)
        self._score = self._scores[loops.query.index - self._strip.index, self.column]
        self._peak, self._new_peak, self._total, self._shift, self._shrink = (
            expr.read(scratch(name, loops.most_queries), [self.row])
            for name in ("peak", "new peak", "total", "shift", "shrink")
        )

    def emit(self) -> None:
        e, f, loops = self.e, self.f, self.loops
        blocks, height = e.size(loops.blocks), e.size(loops.height)
        # Under a causal mask the first block has the least work, so it is left for the end.
        start = f.mul(f.sub(f.sub(blocks, 1), f.binary("urem", e.chunk, blocks)), height)
        stop = self.stop_of(loops.query, start, height)
        with e.scope({loops.group: f.binary("udiv", e.chunk, blocks), self.first_query: start}):
            self.pack(self._queries, self.given["query"], loops.query, loops.feature, (start, stop))
            with self.each(loops.query, start, f.add(start, height)):
                self._clear()
            with self.key_blocks(start, stop) as keys:
                transposed = self.transposed("key", loops.feature, keys)
                self.pack(self._values, self.given["value"], loops.key, loops.value_feature, keys)
                with self.each(self._strip, start, stop, ROWS) as strip:
                    seen = self.seen(strip, start, keys)
                    with f.when(f.compare("slt", *seen)):
                        self._attend(transposed, strip, f.min(f.add(strip, ROWS), stop), seen)
            with self.each(loops.query, start, stop):
                self._finish()

    def _clear(self) -> None:
        lowest, column = expr.number(-math.inf, FLOAT32), Var(self._sums.stride)
        stores = put(self._peak, lowest), put(self._new_peak, lowest), put(self._total, NOTHING)
        emit_sweep(self.e, Sweep((), stores))
        self.sweep(column, put(self._sums[self.row, column.index], NOTHING))

    def _attend(self, keys: Matrix, strip: Value, stop: Value, seen: tuple[Value, Value]) -> None:
        e, query, key, score = self.e, self.loops.query, self.loops.key, self._score
        with e.scope({query: strip, key: seen[0]}):
            self.dots(self._queries, keys, score, self._scores.stride, seen)
        with self.each(query, strip, stop):
            masked = self.score(score)
            stores = [put(score, masked)] * (masked is not score)
            self.sweep(key, *stores, put(self._new_peak, masked, "maximum"), within=seen)
        self._raise_peaks()
        with self.each(query, strip, stop):
            weight, column = exp_up_to_one(subtract(score, self._shift)), Var(self._sums.stride)
            self.sweep(
                key,
                put(score, self.dropped(weight)),
                put(self._total, weight, "add"),
                within=seen,
            )
            total = self._sums[self.row, column.index]
            self.sweep(column, put(total, multiply(total, self._shrink)))
        with e.scope({query: strip, key: seen[0]}):
            self.add_product(score, self._values, self._sums, self._scores.stride, seen)

    def _raise_peaks(self) -> None:
        """For the strip's rows at once."""
        shift, row = shift_for(self._new_peak), Var(ROWS)
        shrink = exp_up_to_one(subtract(self._peak, shift))
        stores = (
            *(put(self._shift, shift), put(self._shrink, shrink)),
            *(put(self._peak, self._new_peak), put(self._total, multiply(self._total, shrink))),
        )
        in_strip = Rewriter({self.loops.query: self._strip.index + row.index})
        self.sweep(row, *(store.rewritten(in_strip) for store in stores))

    def _finish(self) -> None:
        loops, share = self.loops, share_for(self._total)
        found = multiply(self._sums[self.row, loops.value_feature.index], share)
        self.sweep(loops.value_feature, put(self.results["out"], found))
        stores = (
            put(self.results["shift"], shift_for(self._peak)),
            put(self.results["share"], share),
        )
        emit_sweep(self.e, Sweep((), stores))


def shift_for(peak: Expr) -> Expr:
    return where(equal(peak, -math.inf), 0, peak)


def share_for(total: Expr) -> Expr:
    return divide(1, where(equal(total, 0), 1, total))  # A query may see no key.
