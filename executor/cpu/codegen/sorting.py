"""Emits the stable order of rows of int64 keys: all of it, or only its first positions.

A row's keys go into a list of candidates, each with its position. When the list is full it is
sorted and cut, and from then on only keys below the last that was kept get in. So selecting a few
of many costs little more than reading them. A short list is sorted by insertion, and a long one by
radix, on as many bytes as its keys differ in.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ....compiler.ir import expr
from ....compiler.ir.expr import Expr, Read
from ....compiler.ir.index import Var, flatten
from ....compiler.ir.loops import Buffer, ClaimedKernel, Kind, Sort
from ....framework.types import dims
from ....framework.types.dims import Shape, Size, ceil_divide
from ....framework.types.dtypes import INT64
from .emitter import Emitter, Lanes
from .llvm import Value, constant, vector

CHUNK_KEYS = 4096
LONGEST_INSERTED = 40
FEWEST_SIFTED = 12
SCANNED = 16  # keys at once
HIGHEST = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Select:
    """For each `row`, the `position`s of the least keys, by their `rank`.

    With the operand "rank", it finds only the position of the key that has that rank.
    """

    name: ClassVar[str] = "selection"

    row: Var
    position: Var
    rank: Var

    @property
    def operations(self) -> Size:
        return 0

    @property
    def extents(self) -> Shape:
        return self.row.extent, self.position.extent, self.rank.extent

    def emit(self, emitter: Emitter, kernel: ClaimedKernel) -> Size:
        key, rank = kernel.operands["key"], kernel.operands.get("rank")
        return _SortEmitter(emitter, self, rank).emit(key, kernel.results["order"])


def emit_sort(e: Emitter, kernel: Sort) -> Size:
    """Gives the number of chunks."""
    loops = Select(Var(kernel.rows), Var(kernel.length), Var(kernel.length))
    key = expr.read(kernel.keys, [flatten([loops.row, loops.position])])
    return _SortEmitter(e, loops).emit(
        key, expr.read(kernel.order, [flatten([loops.row, loops.rank])])
    )


class _SortEmitter:
    """A list is an array of pairs: a key, and its position."""

    def __init__(self, e: Emitter, loops: Select, rank: Expr | None = None) -> None:
        self._e, self._f, self._loops, self._rank = e, e.f, loops, rank
        length, wanted = loops.position.extent, loops.rank.extent
        self._full = dims.minimum(length, dims.maximum(4 * wanted, LONGEST_INSERTED - SCANNED))
        self._full = length if rank else self._full
        pairs = 2 * (self._full + SCANNED)
        self._list, self._spare = (
            e.f.cell(e.argument(Buffer(name, INT64, pairs, Kind.SCRATCH)))
            for name in ("list", "spare")
        )

    def emit(self, key: Expr, order: Read) -> Size:
        e, f, loops = self._e, self._f, self._loops
        length, wanted = e.size(loops.position.extent), e.size(loops.rank.extent)
        per_chunk = ceil_divide(CHUNK_KEYS, dims.maximum(loops.position.extent, 1))
        first = f.mul(e.chunk, e.limit(per_chunk))
        stop = f.min(f.add(first, e.limit(per_chunk)), e.limit(loops.row.extent))
        with (
            f.when(f.compare("sgt", wanted, 0)),
            f.loop(first, stop) as row,
            e.scope({loops.row: row}),
        ):
            e.hoist([key], order.at)
            count, limit = f.cell(0), f.cell(HIGHEST)
            with f.loop(0, length, SCANNED) as start:
                count.set(self._take_in(key, start, count.get(), limit.get()))
                is_last = f.compare("sge", f.add(start, SCANNED), length)
                with f.when(
                    f.binary("or", is_last, f.compare("sge", count.get(), e.size(self._full)))
                ):
                    (self._pick if self._rank else self._sort)(count.get())
                    count.set(wanted)
                    limit.set(f.sub(self._key(self._list.get(), f.sub(wanted, 1)), 1))
            with f.loop(0, wanted) as rank, e.scope({loops.rank: rank}):
                e.store(order.source, order.at[0], f.extract(self._pair(self._list.get(), rank), 1))
        return ceil_divide(loops.row.extent, per_chunk)

    def _at(self, pairs: Value, index: Value) -> Value:
        return self._f.offset(pairs, "<2 x i64>", index)

    def _pair(self, pairs: Value, index: Value) -> Value:
        return self._f.load(self._at(pairs, index), "i64", 2, 16)

    def _key(self, pairs: Value, index: Value) -> Value:
        return self._f.load(self._at(pairs, index), "i64", 1, 8)

    def _take_in(self, key: Expr, start: Value, count: Value, limit: Value) -> Value:
        """Append those of the next keys that are not above `limit`, and give the new count."""
        e, f, position = self._e, self._f, self._loops.position
        left = f.min(f.sub(e.size(position.extent), start), SCANNED)
        keys, total = f.cell(constant(HIGHEST, "i64", SCANNED)), f.cell(count)
        inside = f.compare("sgt", f.splat(left, SCANNED), vector(range(SCANNED), "i64"))
        for predicate, mask in (("eq", None), ("ne", inside)):
            with (
                f.when(f.compare(predicate, left, SCANNED)),
                e.scope({position: start}, Lanes(position, SCANNED, mask)),
            ):
                keys.set(f.splat(e.value(key), SCANNED))
        with f.when(f.any(f.compare("sle", keys.get(), f.splat(limit, SCANNED)))):
            f.store(keys.get(), held := f.local(keys.first.type))
            with f.loop(0, left) as lane:
                found = f.word(held, lane)
                f.store(
                    f.pack([found, f.add(start, lane)]), self._at(self._list.get(), total.get()), 16
                )
                total.set(
                    f.add(total.get(), f.convert("zext", f.compare("sle", found, limit), "i64"))
                )
        return total.get()

    def _sort(self, count: Value) -> None:
        f = self._f
        with f.when(f.compare("sle", count, LONGEST_INSERTED)):
            self._by_insertion(self._list.get(), count)
        with f.when(f.compare("sgt", count, LONGEST_INSERTED)):
            self._by_radix(count)

    def _pick(self, count: Value) -> None:
        """Bring the pair of the wanted rank to the front. Each turn keeps the keys near it."""
        assert self._rank is not None
        f, pairs = self._f, self._list.get()
        rank, left = f.cell(self._e.value(self._rank)), f.cell(count)
        with f.forever() as done:
            least, spread = self._spread(left.get())
            f.jump(done, f.compare("sle", left.get(), FEWEST_SIFTED))
            f.jump(done, f.compare("eq", spread, 0))
            zeros = f.call("llvm.ctlz.i64", "i64", spread, constant(0, "i1"))
            shift = f.max(f.sub(constant(56), zeros), constant(0))
            table, byte = self._counts(pairs, left.get(), least, shift), f.cell(0)
            with f.forever() as found:
                f.jump(found, f.compare("slt", rank.get(), size := f.word(table, byte.get())))
                rank.set(f.sub(rank.get(), size))
                byte.set(f.add(byte.get(), 1))
            kept = f.cell(0)
            with f.loop(0, left.get()) as index:
                stays = f.compare("eq", self._byte(pairs, index, least, shift), byte.get())
                f.store(self._pair(pairs, index), self._at(pairs, kept.get()), 16)
                kept.set(f.add(kept.get(), f.convert("zext", stays, "i64")))
            left.set(kept.get())
        self._by_insertion(pairs, left.get())
        f.store(self._pair(pairs, rank.get()), pairs, 16)

    def _by_insertion(self, pairs: Value, count: Value) -> None:
        f = self._f
        with f.loop(1, count) as index:
            pair, gap = self._pair(pairs, index), f.cell(index)
            with f.forever() as found:
                before = f.sub(gap.get(), 1)
                f.jump(found, f.compare("slt", before, 0))
                f.jump(found, f.compare("sle", self._key(pairs, before), f.extract(pair, 0)))
                f.store(self._pair(pairs, before), self._at(pairs, gap.get()), 16)
                gap.set(before)
            f.store(pair, self._at(pairs, gap.get()), 16)

    def _spread(self, count: Value) -> tuple[Value, Value]:
        """The least key of the list, and how far above it the highest is, as an unsigned number."""
        f = self._f
        least, most = f.cell(HIGHEST), f.cell(-HIGHEST - 1)
        with f.loop(0, count) as index:
            key = self._key(self._list.get(), index)
            least.set(f.min(key, least.get()))
            most.set(f.max(key, most.get()))
        return least.get(), f.sub(most.get(), least.get())

    def _byte(self, pairs: Value, index: Value, least: Value, shift: Value) -> Value:
        f = self._f
        return f.binary("and", f.binary("lshr", f.sub(self._key(pairs, index), least), shift), 255)

    def _counted(self, table: Value, byte: Value) -> Value:
        """Add one to an entry, and give what it was."""
        f, before = self._f, self._f.word(table, byte)
        f.store(f.add(before, 1), f.offset(table, "i64", byte), 8)
        return before

    def _counts(self, pairs: Value, count: Value, least: Value, shift: Value) -> Value:
        """A table of how many keys have each value of a byte."""
        f, table = self._f, self._f.local("[256 x i64]")
        with f.loop(0, 256, 8) as byte:
            f.store(constant(0, "i64", 8), f.offset(table, "i64", byte), 8)
        with f.loop(0, count) as index:
            self._counted(table, self._byte(pairs, index, least, shift))
        return table

    def _by_radix(self, count: Value) -> None:
        """From the lowest byte up. The counts of a byte's values say where their pairs start."""
        f, (least, spread) = self._f, self._spread(count)
        left, shift = f.cell(spread), f.cell(0)
        with f.forever() as done:
            f.jump(done, f.compare("eq", left.get(), 0))
            source, target, start = self._list.get(), self._spare.get(), f.cell(0)
            table = self._counts(source, count, least, shift.get())
            with f.loop(0, 256) as byte:
                size = f.word(table, byte)
                f.store(start.get(), f.offset(table, "i64", byte), 8)
                start.set(f.add(start.get(), size))
            with f.loop(0, count) as index:
                place = self._counted(table, self._byte(source, index, least, shift.get()))
                f.store(self._pair(source, index), self._at(target, place), 16)
            self._list.set(target)
            self._spare.set(source)
            left.set(f.binary("lshr", left.get(), 8))
            shift.set(f.add(shift.get(), 8))
