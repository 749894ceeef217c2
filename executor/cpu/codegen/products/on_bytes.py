"""The routine of a strip for `pmaddubsw`, which sums pairs of products of bytes in 16 bits.

Such a sum is exact as long as the bytes of `a` that go into it add up to at most 256. After a ReLU
most are small, so a whole *run* of words can be summed before 32 bits are needed. The routine first
finds for each step the longest run that is safe in all its rows. The few steps that have none leave
out one byte of each pair, and then the other. So the data decides the speed, but never the result.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from .....framework.types.dtypes import INT32
from ..llvm import Cell, Value, constant, module_text
from .instructions import HALVES, pairs_of_bytes, sum_of_pairs
from .routine import Routine, deepest

LARGEST_SUM = 2**15 // 128
RUNS = 8, 4, 2, 1  # in words


class OnBytes(Routine):
    def text(self) -> str:
        f, self._lanes = self.f, self.target.lanes(INT32)
        self._count = self.strip.rows * self.strip.width // self._lanes  # of vectors in the tile
        self._entry = (self.strip.rows + 1) * self.kernel.depth
        lists, kept = self._sorted_steps(), f.local(f"[{self._count * self._lanes} x i32]")
        places = [f.offset(kept, "i32", at * self._lanes) for at in range(self._count)]
        with f.loop(0, self.panels) as panel, self.through(panel) as advance:
            b, tile = f.offset(self.b, "i32", f.mul(panel, self.panel_stride)), []
            for place in places:
                f.store(constant(0, "i32", self._lanes), place, volatile=True)
            for run, (entries, size) in zip((*RUNS, 0), lists, strict=True):
                if run == 1:  # The sums of 16 bits need no registers from here on.
                    tile = [f.cell(f.load(place, "i32", self._lanes)) for place in places]
                with f.loop(0, size, self._entry) as at:
                    advance()
                    entry = f.offset(entries, "i8", at)
                    words = f.offset(
                        b, "i32", f.word(entry, self.strip.rows * self.kernel.depth // 8)
                    )
                    if tile:
                        self._by_words(tile, entry, words, [0] if run else HALVES)
                    else:
                        self._by_runs(places, entry, words, run)
            totals, across = [x.get() for x in tile], self._count // self.strip.rows
            self.store(panel, [totals[at:][:across] for at in range(0, self._count, across)])
        return module_text(f)

    def _sorted_steps(self) -> list[tuple[Value, Value]]:
        """For each length of run, and then for none: a list of steps, and its size in bytes.

        An entry has a copy of the step's bytes in each row, and then its offset in a panel.
        """
        f, room, kinds = self.f, deepest(self.kernel) * self._entry, len(RUNS) + 1
        lists, sizes = f.local(f"[{room * kinds} x i8]"), f.local(f"[{kinds} x i64]")
        f.store(constant(0, "i64", kinds), sizes)
        with f.loop(0, self.depth) as step:
            rows = [f.load(row, "i16", self.kernel.depth // 2) for row in self.in_place(step)]
            size = f.word(sizes, kind := self._kind_of(rows))
            entry = f.offset(lists, "i8", f.add(f.mul(kind, room), size))
            for at, x in enumerate([*rows, f.mul(step, self.inner_stride)]):
                f.store(x, f.offset(entry, "i8", at * self.kernel.depth))
            f.store(f.add(size, self._entry), f.offset(sizes, "i64", kind), 8)
        return [(f.offset(lists, "i8", kind * room), f.word(sizes, kind)) for kind in range(kinds)]

    def _kind_of(self, rows: list[Value]) -> Value:
        """How many of the lengths of run are too long for these pairs of bytes."""
        f, kind, length = self.f, constant(0), 1
        sums = [f.add(f.binary("and", x, 255), f.binary("lshr", x, 8)) for x in rows]
        for run in reversed(RUNS):
            while length < run:
                partners = [lane ^ 2 * length for lane in range(rows[0].lanes)]
                sums, length = [f.add(x, f.shuffle(x, x, partners)) for x in sums], 2 * length
            is_large = f.any(f.compare("sgt", functools.reduce(f.max, sums), LARGEST_SUM))
            kind = f.add(kind, f.convert("zext", is_large, "i64"))
        return kind

    def _pairs(self, a: Value, b: Value, word: Value, mask: int = 0) -> Iterator[Value]:
        """The 16-bit sums of one word, for each vector of the tile."""
        f, lanes, width = self.f, self._lanes, self.strip.width
        start = f.offset(b, "i32", f.mul(word, width))
        vectors = [
            f.load(f.offset(start, "i32", at), "i8", 4 * lanes) for at in range(0, width, lanes)
        ]
        for row in range(self.strip.rows):
            place = f.offset(a, "i32", f.add(word, row * self.kernel.words))
            factor = f.splat(f.load(place, "i32"), lanes)
            factor = f.reinterpret(
                f.binary("and", factor, mask) if mask else factor, "i8", 4 * lanes
            )
            yield from (pairs_of_bytes(f, factor, vector) for vector in vectors)

    def _by_runs(self, places: list[Value], a: Value, b: Value, run: int) -> None:
        f = self.f
        with f.loop(0, self.kernel.words, run) as first:
            sums = [f.cell(x) for x in self._pairs(a, b, first)]
            with f.loop(1, run) as word:  # Unrolled, LLVM would spill the sums.
                for total, x in zip(sums, self._pairs(a, b, f.add(first, word)), strict=True):
                    total.set(f.add(total.get(), x))
            for place, total in zip(places, sums, strict=True):
                before = f.load(place, "i32", self._lanes)
                f.store(f.add(before, sum_of_pairs(f, total.get())), place, volatile=True)

    def _by_words(self, tile: list[Cell], a: Value, b: Value, masks: Sequence[int]) -> None:
        f = self.f
        with f.loop(0, self.kernel.words) as word:
            for mask in masks:
                for total, x in zip(tile, self._pairs(a, b, word, mask), strict=True):
                    total.set(f.add(total.get(), sum_of_pairs(f, x)))
