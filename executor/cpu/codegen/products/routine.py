"""What the variants of a strip's routine share: its arguments, and its walk through `a` and `b`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .....compiler.microkernel import Microkernel
from .....compiler.target import Target
from ..llvm import Function, Value, element_of
from .sums import Tile

if TYPE_CHECKING:
    from .strips import Strip

DEEPEST = 384  # of a block of the inner loop: a strip of `a` then stays in the first cache
LOOKAHEAD = 16  # steps by which a copying strip reads ahead in the table of offsets


def deepest(kernel: Microkernel) -> int:
    """The most steps of a block."""
    return max(DEEPEST * kernel.neighbours // kernel.depth, 1)


class Routine:
    def __init__(self, strip: Strip, target: Target) -> None:
        kinds = ["ptr", "ptr", "i64", "ptr", "i64", "i64", "i64", "ptr", "i64", "i1", "ptr", "i64"]
        self.f = Function("kernel", kinds + ["ptr"] * bool(strip.kernel.scales))
        (
            self.row_table, self.offsets, self.depth,
            self.b, self.inner_stride, self.panel_stride, self.panels,
            self.sums, self.sums_stride, self.adds,
            self.ahead, self.pace, *self.scales,
        ) = self.f.parameters  # fmt: skip
        self.strip, self.target, self.kernel = strip, target, strip.kernel
        self.element, self.word = element_of(self.kernel.a), element_of(self.kernel.word)
        self.rows = [self.f.word(self.row_table, row, "ptr") for row in range(strip.rows)]

    @contextmanager
    def through(self, panel: Value) -> Iterator[Callable[[], Value]]:
        """Yields a function that gives the address of one step of `b` after another."""
        f, start = self.f, self.f.mul(panel, self.panel_stride)
        cursor, ahead = (f.cell(f.offset(b, self.word, start)) for b in (self.b, self.ahead))

        def advance() -> Value:
            for _ in range(self.strip.prefetches):
                f.prefetch(ahead.get())
                ahead.set(f.offset(ahead.get(), "i8", self.pace))
            cursor.set(f.offset(here := cursor.get(), self.word, self.inner_stride))
            return here

        yield advance

    def in_place(self, step: Value) -> list[Value]:
        """Where each row of `a` has the step."""
        offset = self.f.word(self.offsets, step)
        return [self.f.offset(row, self.element, offset) for row in self.rows]

    def store(self, panel: Value, tile: Tile) -> None:
        f = self.f
        places = [
            (f.cell(total), self.sum_at(panel, row, at * total.lanes))
            for row, totals in enumerate(tile)
            for at, total in enumerate(totals)
        ]
        alignment = self.kernel.total.itemsize
        with f.when(self.adds):
            for total, address in places:
                before = f.load(address, total.first.element, total.first.lanes, alignment)
                total.set(f.binary("fadd" if before.is_float else "add", before, total.get()))
        for total, address in places:
            f.store(total.get(), address, alignment)

    def sum_at(self, panel: Value, row: int, column: int) -> Value:
        f, element = self.f, element_of(self.kernel.total)
        corner = f.offset(self.sums, element, f.mul(panel, self.strip.width))
        return f.offset(f.offset(corner, element, f.mul(self.sums_stride, row)), element, column)
