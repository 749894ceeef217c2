"""The kernel of attention's adjoints, which computes each tile's weights again."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from .....compiler.ir.index import ZERO, Var, count_of
from .....compiler.ir.loops import ClaimedKernel, Sweep
from .....compiler.ir.terms import multiply, subtract
from .....framework.types.dims import Size
from ..emitter import Emitter
from ..functions.exponential import exp_up_to_one
from ..llvm import Value
from ..products.strips import ROWS
from ..sweeps import ANY_EXTENT, emit_sweep
from .blocks import NOTHING, BlockLoops, Blocks, Matrix, put


@dataclass(frozen=True, eq=False)
class AttendAdjoints(BlockLoops):
    """The gradients of `Attend`. Each `part` takes some blocks of a group's queries.

    Results: `for_query`, optionally `for_bias`, and each part's `for_key` and `for_value`. Those
    two are row-major, with `ROWS` rows to spare and whole panels of columns.
    """

    name: ClassVar[str] = "attention's adjoints"
    products: ClassVar[tuple[int, int]] = (3, 2)
    most_queries: ClassVar[int] = 32 * ROWS
    part: Var

    def emit(self, emitter: Emitter, kernel: ClaimedKernel) -> Size:
        _Backward(emitter, self, kernel).emit()
        return count_of([self.group, self.part])


class _Backward(Blocks):
    loops: AttendAdjoints

    def __init__(self, e: Emitter, loops: AttendAdjoints, kernel: ClaimedKernel) -> None:
        features = int(2 * loops.feature.extent + loops.value_feature.extent)  # pyright: ignore[reportArgumentType]
        super().__init__(e, loops, kernel, features + 2 * loops.most_queries)
        self._queries = self.matrix("queries", loops.most_queries, loops.feature)
        self._cotangents = self.matrix("cotangents", loops.most_queries, loops.value_feature)
        self._for_queries = self.matrix("for queries", loops.most_queries, loops.feature)
        self._keys = self.matrix("keys", self.breadth, loops.feature)
        self._weights, self._for_scores = (
            self.tile(x, loops.most_queries) for x in ("weights", "for scores")
        )
        self._for_keys, self._for_values = (
            replace(like, buffer=self.results[name].source, start=self.results[name].at[0])
            for name, like in (("for_key", self._queries), ("for_value", self._cotangents))
        )

    def emit(self) -> None:
        e, f, loops = self.e, self.f, self.loops
        parts, height = e.size(loops.part.extent), e.size(loops.height)
        part, key = f.binary("urem", e.chunk, parts), Var(loops.key.extent + ROWS)
        with e.scope({loops.group: f.binary("udiv", e.chunk, parts), loops.part: part}):
            for sums in (self._for_keys, self._for_values):
                column = Var(sums.stride)
                emit_sweep(e, Sweep((key, column), (put(sums[key.index, column.index], NOTHING),)))
            # Parts take turns, so that a causal mask leaves each about as much work.
            with f.loop(
                f.mul(part, height), e.limit(loops.query.extent), f.mul(parts, height)
            ) as start:
                self._query_block(start, self.stop_of(loops.query, start, height))

    def _query_block(self, start: Value, stop: Value) -> None:
        f, loops, given, queries = self.f, self.loops, self.given, (start, stop)
        with self.e.scope({self.first_query: start}):
            self.pack(self._queries, given["query"], loops.query, loops.feature, queries)
            self.pack(
                self._cotangents, given["cotangent"], loops.query, loops.value_feature, queries
            )
            self.pack(self._for_queries, NOTHING, loops.query, loops.feature, queries)
            with self.key_blocks(start, stop) as keys:
                self.pack(self._keys, given["key"], loops.key, loops.feature, keys)
                transposed = (
                    self.transposed("key", loops.feature, keys),
                    self.transposed("value", loops.value_feature, keys),
                )
                with f.loop(start, stop, ROWS) as strip:
                    rows, seen = (
                        (strip, f.min(f.add(strip, ROWS), stop)),
                        self.seen(strip, start, keys),
                    )
                    with f.when(f.compare("slt", *seen)):
                        self._strip(*transposed, rows, seen)
                    self._clear_around(rows, seen, keys)
                with self.each(loops.key, *keys, ROWS) as strip:
                    self._key_strip(queries, (strip, f.min(f.add(strip, ROWS), keys[1])))
            with self.each(loops.query, start, stop):
                found = self._for_queries[self.row, loops.feature.index]
                self.sweep(loops.feature, put(self.results["for_query"], found))

    def _strip(
        self, keys: Matrix, values: Matrix, rows: tuple[Value, Value], seen: tuple[Value, Value]
    ) -> None:
        """Fill the strip's weights and its scores' gradients, and pass those to its queries."""
        loops, given, stride = self.loops, self.given, self._weights.stride
        first, second = (x[self.row, self.column] for x in (self._weights, self._for_scores))
        with self.e.scope({loops.query: rows[0], loops.key: seen[0]}):
            self.dots(self._queries, keys, first, stride, seen)
            self.dots(self._cotangents, values, second, stride, seen)
        weight = multiply(
            exp_up_to_one(subtract(self.score(first), given["shift"])), given["share"]
        )
        for_score = self.for_score(weight, second)
        stores = [put(first, self.dropped(weight)), put(second, for_score)]
        if "for_bias" in self.results:
            stores.append(put(self.results["for_bias"], for_score))
        with self.each(loops.query, *rows):
            self.sweep(loops.key, *stores, within=seen)
        with self.e.scope({loops.query: rows[0], loops.key: seen[0]}):
            self.add_product(second, self._keys, self._for_queries, stride, seen)

    def _clear_around(
        self, rows: tuple[Value, Value], seen: tuple[Value, Value], keys: tuple[Value, Value]
    ) -> None:
        """A strip of keys reads whole columns, also where some queries have not seen it."""
        f, key = self.f, Var(ANY_EXTENT)
        end = f.add(keys[0], self.rounded_up(f.sub(keys[1], keys[0]), ROWS))
        column = key.index - self.first_key.index
        stores = [put(x[self.row, column], NOTHING) for x in (self._weights, self._for_scores)]
        with self.each(self.loops.query, *rows):
            for span in (
                (keys[0], f.min(seen[0], end)),
                (f.max(seen[1], keys[0]), end),
            ):
                self.sweep(key, *stores, within=span)

    def _key_strip(self, queries: tuple[Value, Value], keys: tuple[Value, Value]) -> None:
        """Add to the gradients of some keys and their values, from the queries that see them."""
        f, first, last = self.f, self.f.cell(queries[1]), self.f.cell(queries[0])
        with (
            f.loop(*queries, ROWS) as strip,
            f.when(f.compare("slt", *self.seen(strip, queries[0], keys))),
        ):
            first.set(f.min(first.get(), strip))
            last.set(f.min(f.add(strip, ROWS), queries[1]))
        depth, key = f.sub(last.get(), first.get()), self.loops.key.index
        with f.when(f.compare("sgt", depth, 0)), self.e.scope({self.loops.query: first.get()}):
            for tile, b, sums in (
                (self._weights, self._cotangents, self._for_values),
                (self._for_scores, self._queries, self._for_keys),
            ):
                a, corner, place = map(
                    self.address, (tile[self.row, self.column], b[self.row, ZERO], sums[key, ZERO])
                )
                self.multiply(a, (1, tile.stride), depth, b, corner, place, sums.stride)
