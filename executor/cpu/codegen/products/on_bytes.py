"""The routine of a strip for `pmaddubsw`, which sums pairs of products of bytes in 16 bits.

Such a sum is exact as long as the bytes of `a` that go into it are small. Most are, so a whole
*run* of words can be summed before 32 bits are needed. The routine first finds for each step the
longest run that is safe in all its rows. The few steps that have none are left to the microkernel's
slower form. So the data decides the speed, but never the result.

One operand must be unsigned. If `a` has signs, 128 is added to `b`, and taken off the totals again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from .....framework.types.dtypes import INT32, UINT8
from ..llvm import Value, constant, module_text
from .instructions import pairs_of_bytes, sum_of_pairs
from .routine import Routine, deepest
from .sums import Sums

LARGEST_SUM = 2**15 // 128
LARGEST_SIGNED_SUM = 126  # of each sign. Up to 128 would fit, but 127 may stand for more.
RUNS = 8, 4, 2, 1  # in words


class OnBytes(Routine):
    def text(self) -> str:
        f, rows, width = self.f, self.strip.rows, self.strip.width
        self._lanes, self._has_signs = self.target.lanes(INT32), self.kernel.a != UINT8
        self._entry, kept = (rows + 1) * self.kernel.depth, f.local(f"[{rows * width} x i32]")
        places = [f.offset(kept, "i32", at) for at in range(0, rows * width, self._lanes)]
        lists, starts = self._sorted_steps()
        with f.loop(0, self.panels) as panel, self.through(panel) as advance:

            def steps(run: int) -> Iterator[tuple[Value, Value, Value]]:
                entries, size = lists[run]
                with f.loop(0, size, self._entry) as at:
                    advance()
                    entry = f.offset(entries, "i8", at)
                    step = f.word(entry, rows * self.kernel.depth // 8)
                    yield step, entry, f.offset(b, "i32", f.mul(step, self.inner_stride))

            b = f.offset(self.b, "i32", f.mul(panel, self.panel_stride))
            for at, place in enumerate(places):
                f.store(
                    f.splat(starts[at * self._lanes // width], self._lanes), place, volatile=True
                )
            for run in RUNS[:-1]:
                for _, entry, words in steps(run):
                    self._by_runs(places, entry, words, run)
            sums = Sums(f, self.target, self.kernel, rows, width)  # The registers are free now.
            for total, place in zip(sums.cells, places, strict=True):
                total.set(f.load(place, "i32", self._lanes))
            for _, entry, words in steps(1):
                with f.loop(0, self.kernel.words) as word:
                    for total, x in zip(sums.cells, self._pairs(entry, words, word), strict=True):
                        total.set(f.add(total.get(), sum_of_pairs(f, x)))
            for step, _, words in steps(0):
                sums.step(self.in_place(step), words)
            self.store(panel, sums.totals())
        return module_text(f)

    def _sorted_steps(self) -> tuple[dict[int, tuple[Value, Value]], list[Value]]:
        """For each length of run, and 0: a list of steps and its size. Also each row's first total.

        An entry has a copy of the step's bytes in each row, and then its number.
        """
        f, room, kinds = self.f, deepest(self.kernel) * self._entry, len(RUNS) + 1
        lists, sizes = f.local(f"[{room * kinds} x i8]"), f.local(f"[{kinds} x i64]")
        f.store(constant(0, "i64", kinds), sizes)
        totals = [f.cell(constant(0, "i16", self.kernel.depth // 2)) for _ in self.rows]
        with f.loop(0, self.depth) as step:
            rows = [self._bytes(row) for row in self.in_place(step)]
            size = f.word(sizes, kind := self._kind_of(rows))
            entry = f.offset(lists, "i8", f.add(f.mul(kind, room), size))
            for at, x in enumerate([*rows, step]):
                f.store(x, f.offset(entry, "i8", at * self.kernel.depth))
            f.store(f.add(size, self._entry), f.offset(sizes, "i64", kind), 8)
            if self._has_signs:
                with f.when(f.compare("ne", kind, len(RUNS))):
                    for total, x in zip(totals, rows, strict=True):
                        total.set(f.add(total.get(), self._pair_sums(x, "ashr")))
        by_run = {
            run: (f.offset(lists, "i8", kind * room), f.word(sizes, kind))
            for kind, run in enumerate((*RUNS, 0))
        }
        wide = (f.convert("sext", x.get(), "i32") for x in totals)
        return by_run, [f.mul(f.reduce("add", x), -128) for x in wide]

    def _bytes(self, start: Value) -> Value:
        """Those of one step, in the order of `b`."""
        f, count = self.f, self.kernel.depth
        x = f.load(start, self.element, count)
        if self._has_signs:
            x = f.convert("trunc", f.min(f.max(x, -128), 127), "i8")
        order = sorted(range(count), key=lambda at: (at // 4, self.kernel.shift(at % 4)))
        return f.shuffle(x, x, order)

    def _pair_sums(self, x: Value, shift: str) -> Value:
        f = self.f
        x = f.reinterpret(x, "i16", x.lanes // 2)
        return f.add(*(f.binary(shift, y, 8) for y in (x, f.binary("shl", x, 8))))

    def _kind_of(self, rows: list[Value]) -> Value:
        """How many of the lengths of run are too long for these bytes."""
        f, kind, length, most = self.f, constant(0), 1, LARGEST_SUM
        if self._has_signs:
            above, most = [f.max(x, 0) for x in rows], LARGEST_SIGNED_SUM
            rows = above + [f.sub(y, x) for x, y in zip(rows, above, strict=True)]
        sums = [self._pair_sums(x, "lshr") for x in rows]
        for run in reversed(RUNS):
            while length < run:
                partners = [lane ^ 2 * length for lane in range(sums[0].lanes)]
                sums, length = [f.add(x, f.shuffle(x, x, partners)) for x in sums], 2 * length
            is_large = f.any(f.compare("sgt", functools.reduce(f.max, sums), most))
            kind = f.add(kind, f.convert("zext", is_large, "i64"))
        return kind

    def _pairs(self, a: Value, b: Value, word: Value) -> Iterator[Value]:
        """The 16-bit sums of one word, for each vector of the tile."""
        f, lanes, width = self.f, self._lanes, self.strip.width
        start = f.offset(b, "i32", f.mul(word, width))
        vectors = [
            f.load(f.offset(start, "i32", at), "i8", 4 * lanes) for at in range(0, width, lanes)
        ]
        vectors = [f.binary("xor", x, -128) if self._has_signs else x for x in vectors]
        for row in range(self.strip.rows):
            place = f.offset(a, "i32", f.add(word, row * self.kernel.words))
            factor = f.reinterpret(f.splat(f.load(place, "i32"), lanes), "i8", 4 * lanes)
            for x in vectors:
                yield pairs_of_bytes(f, *((x, factor) if self._has_signs else (factor, x)))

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
