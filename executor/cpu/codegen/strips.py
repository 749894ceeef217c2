"""The routine at the heart of every contraction: a few rows of `a` times the panels of `b`.

It keeps a tile of sums in registers, broadcasting elements of `a` and loading vectors of `b`. It
finds `a` through a table of row addresses and one of inner offsets, so one piece of code serves
transposes and windows alike. The table costs about 2% against constant strides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ....compiler.target import Target
from ....framework.types.dtypes import DType
from .llvm import Cell, Function, Value, constant, element_of, module_text

ROWS = 6
DEEPEST = 384  # of a block of the inner loop: a strip of `a` then stays in the first cache
LOOKAHEAD = 16  # steps by which a copying strip reads ahead in the table of offsets


@dataclass(frozen=True)
class Strip:
    """A variant of the routine. Kernels get its address as an argument.

    One that `copies` keeps the elements of `a` that it meets in the first panel, and reads that
    copy for the others. Where each step of `a` is on another cache line, those would be evicted.

    One that `prefetches` walks through the next block of `b` from `ahead` on, by `pace` bytes for
    each line that it reads. The strips of a block share that out, so memory works all the while.
    """

    dtype: DType
    rows: int
    width: int
    copies: bool = False
    prefetches: bool = False

    def lines(self, target: Target) -> int:
        """How many cache lines of `b` a step takes."""
        return -(-self.width * self.dtype.itemsize // target.cache_line)

    def text(self, target: Target) -> str:
        return _StripEmitter(self, target).text()


class _StripEmitter:
    def __init__(self, strip: Strip, target: Target) -> None:
        kinds = ["ptr", "ptr", "i64", "ptr", "i64", "i64", "i64", "ptr", "i64", "i1", "ptr", "i64"]
        self._f = f = Function("kernel", kinds)
        (
            row_table, self._offsets, self._depth,
            self._b, self._inner_stride, self._panel_stride, self._panels,
            self._sums, self._sums_stride, self._adds,
            self._ahead, self._pace,
        ) = f.parameters  # fmt: skip
        self._strip, self._element = strip, element_of(strip.dtype)
        self._prefetched_lines = strip.lines(target) * strip.prefetches
        self._lanes = min(target.lanes(strip.dtype), strip.width)
        self._columns = range(0, strip.width, self._lanes)
        self._rows = [f.word(row_table, row, "ptr") for row in range(strip.rows)]
        if strip.copies:
            self._copy = f.local(f"[{DEEPEST * strip.rows} x {self._element}]")

    def text(self) -> str:
        f = self._f
        if self._strip.copies:
            with self._tile(constant(0)) as multiply, f.loop(0, self._depth) as step:
                multiply(self._while_copying(step))
        with f.loop(int(self._strip.copies), self._panels) as panel, self._tile(panel) as multiply:
            factors = self._from_copy if self._strip.copies else self._in_place
            # Unrolling would save little, and LLVM then spills the sums.
            with f.loop(0, self._depth) as step:
                multiply(factors(step))
        return module_text(f)

    def _load(self, base: Value, offset: Value | int, lanes: int = 1) -> Value:
        address = self._f.offset(base, self._element, offset)
        return self._f.load(address, self._element, lanes, self._strip.dtype.itemsize)

    def _in_place(self, step: Value) -> Iterator[Value]:
        offset = self._f.word(self._offsets, step)
        return (self._f.splat(self._load(row, offset), self._lanes) for row in self._rows)

    def _copy_at(self, step: Value) -> Value:
        return self._f.offset(self._copy, self._element, self._f.mul(step, self._strip.rows))

    def _while_copying(self, step: Value) -> Iterator[Value]:
        f, kept = self._f, self._copy_at(step)
        later = f.word(self._offsets, f.add(step, LOOKAHEAD))
        f.prefetch(f.offset(self._rows[-1], self._element, later))
        for row, factor in enumerate(self._in_place(step)):
            f.store(f.extract(factor, 0), f.offset(kept, self._element, row), volatile=True)
            yield factor

    def _from_copy(self, step: Value) -> Iterator[Value]:
        kept, rows = self._copy_at(step), range(self._strip.rows)
        return (self._f.splat(self._load(kept, row), self._lanes) for row in rows)

    @contextmanager
    def _tile(self, panel: Value) -> Iterator[Callable[[Iterator[Value]], None]]:
        """Yields the function that emits one step, given its factors, and then stores the sums."""
        f, element = self._f, self._element
        tile = [
            [f.cell(constant(0, element, self._lanes)) for _ in self._columns] for _ in self._rows
        ]
        start = f.mul(panel, self._panel_stride)
        cursor, ahead = (f.cell(f.offset(b, element, start)) for b in (self._b, self._ahead))

        def multiply(factors: Iterator[Value]) -> None:
            vectors = [self._load(cursor.get(), column, self._lanes) for column in self._columns]
            for _ in range(self._prefetched_lines):
                f.prefetch(ahead.get())
                ahead.set(f.offset(ahead.get(), "i8", self._pace))
            for factor, sums in zip(factors, tile, strict=True):
                for total, vector in zip(sums, vectors, strict=True):
                    total.set(f.intrinsic("fmuladd", factor, vector, total.get()))
            cursor.set(f.offset(cursor.get(), element, self._inner_stride))

        yield multiply
        self._store(tile, f.offset(self._sums, element, f.mul(panel, self._strip.width)))

    def _store(self, tile: list[list[Cell]], corner: Value) -> None:
        f, places = self._f, []
        for row, sums in enumerate(tile):
            start = f.offset(corner, self._element, f.mul(self._sums_stride, row))
            places += zip(
                sums, (f.offset(start, self._element, c) for c in self._columns), strict=True
            )
        with f.when(self._adds):
            for total, address in places:
                total.set(f.binary("fadd", self._load(address, 0, self._lanes), total.get()))
        for total, address in places:
            f.store(total.get(), address, self._strip.dtype.itemsize)
