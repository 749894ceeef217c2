"""A tile of sums in registers, and what one step of a microkernel does to it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from .....compiler.microkernel import Microkernel
from .....compiler.target import Target
from .....framework.types.dtypes import FLOAT32, DType, is_half
from .. import arithmetic, halves
from ..llvm import Cell, Function, Value, constant, element_of
from .instructions import multiply_add

OnFactor = Callable[[int, Value], Value]  # It gets a row and what that gives, and may change it.
Tile = list[list[Value]]  # for each row, its vectors


class Sums:
    """So many rows by `width` columns. A few rows get several `ways`, which take turns.

    An instruction must wait for the last one on the same sum, so that keeps more of them going.
    """

    def __init__(
        self, f: Function, target: Target, kernel: Microkernel, rows: int, width: int, ways: int = 1
    ) -> None:
        self._f, self._target, self._kernel, self._width = f, target, kernel, width
        self._lanes, self._shape = min(target.lanes(kernel.sums), width), (rows, ways)
        self.columns = range(0, width, self._lanes)
        self._turns = itertools.cycle(range(ways))
        self._cells = self._zeros(kernel.sums, ways)
        self._scaled = self._zeros(FLOAT32, 1)[0] if kernel.scales else None

    def _zeros(self, dtype: DType, ways: int) -> list:
        zero, rows = constant(0, element_of(dtype), self._lanes), range(self._shape[0])
        return [[[self._f.cell(zero) for _ in self.columns] for _ in rows] for _ in range(ways)]

    @property
    def cells(self) -> list[Cell]:
        """Those of the first way, row after row."""
        return [cell for row in self._cells[0] for cell in row]

    def totals(self) -> Tile:
        return [[x.get() for x in row] for row in self._scaled] if self._scaled else self._joined()

    def _joined(self) -> Tile:
        add = functools.partial(self._f.binary, "fadd" if self._kernel.sums.kind == "f" else "add")
        return [
            [functools.reduce(add, [x.get() for x in ways]) for ways in zip(*row, strict=True)]
            for row in zip(*self._cells, strict=True)
        ]

    def step(
        self,
        a: Sequence[Value],
        b: Value,
        scales: Value | None = None,
        on_factor: OnFactor = lambda row, factor: factor,
    ) -> None:
        """Each is the address of the step's first element."""
        f, kernel = self._f, self._kernel
        together = 1 if kernel.nibbles else math.gcd(kernel.words, self._shape[1])
        with f.loop(0, kernel.words, together) as first:
            for word in (f.add(first, at) for at in range(together)):
                rows = [f.offset(x, element_of(kernel.a), f.mul(word, kernel.per_word)) for x in a]
                self._word(
                    rows, f.offset(b, element_of(kernel.word), f.mul(word, self._width)), on_factor
                )
        if scales and self._scaled and kernel.scales:
            factors = [
                self._as_float(x, kernel.scales) for x in self._vectors(scales, kernel.scales)
            ]
            for totals, found in zip(self._scaled, self._joined(), strict=True):
                for total, x, factor in zip(totals, found, factors, strict=True):
                    x = self._as_float(x, kernel.sums)
                    total.set(f.intrinsic("fmuladd", x, factor, total.get()))
            for cell in (cell for way in self._cells for row in way for cell in row):
                cell.set(cell.first)

    def _vectors(self, start: Value, dtype: DType) -> list[Value]:
        f, element = self._f, element_of(dtype)
        places = (f.offset(start, element, column) for column in self.columns)
        return [f.load(place, element, self._lanes, dtype.itemsize) for place in places]

    def _as_float(self, x: Value, dtype: DType) -> Value:
        if is_half(dtype):
            return halves.widen(self._f, self._target, x, dtype)
        return arithmetic.cast(self._f, x, dtype, FLOAT32)

    def _word(self, a: Sequence[Value], b: Value, on_factor: OnFactor) -> None:
        f, kernel = self._f, self._kernel
        words = self._vectors(b, kernel.word)
        for at in range(0, kernel.per_word, kernel.neighbours):
            vectors = [self._widened(word, at) for word in words]
            for row, totals in enumerate(self._cells[next(self._turns)]):
                start = f.offset(a[row], element_of(kernel.a), at)
                element = "i32" if kernel.instruction else element_of(kernel.a)
                factor = f.splat(f.load(start, element, 1, kernel.a.itemsize), self._lanes)
                factor = on_factor(row, factor)
                for total, vector in zip(totals, vectors, strict=True):
                    total.set(multiply_add(f, kernel, total.get(), factor, vector))

    def _widened(self, words: Value, at: int) -> Value:
        """Their elements from `at` on that one instruction takes, in the dtype of `a`."""
        f, kernel = self._f, self._kernel
        count, bits = self._lanes * kernel.neighbours, 8 * kernel.a.itemsize
        if kernel.per_word > kernel.neighbours:
            lanes, spare = f.reinterpret(words, f"i{bits}", count), bits - kernel.bits
            found = f.binary("ashr", f.binary("shl", lanes, spare - kernel.shift(at)), spare)
            return found if kernel.instruction else f.convert("sitofp", found, "float")
        if kernel.a.itemsize == kernel.b.itemsize:
            return words
        if kernel.instruction:
            return f.convert("sext", f.reinterpret(words, "i8", count), f"i{bits}")
        return self._as_float(words, kernel.b)
