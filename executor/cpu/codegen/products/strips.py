"""The routine at the heart of every contraction: a few rows of `a` times the panels of `b`.

It keeps a tile of sums in registers, broadcasting elements of `a` and loading vectors of `b`. It
finds `a` through a table of row addresses and one of inner offsets, so one piece of code serves
transposes and windows alike. The table costs about 2% against constant strides.
"""

from __future__ import annotations

from dataclasses import dataclass

from .....compiler.microkernel import Microkernel
from .....compiler.target import Target
from .on_bytes import OnBytes
from .on_tiles import OnTiles
from .on_vectors import OnVectors

ROWS = Microkernel.rows


@dataclass(frozen=True)
class Strip:
    """A variant of the routine. Kernels get its address as an argument.

    One that `copies` keeps the elements of `a` that it meets in the first panel, and reads that
    copy for the others. Where each step of `a` is on another cache line, those would be evicted.

    One that `prefetches` walks through the next block of `b` from `ahead` on, by `pace` bytes so
    many times in each step. The strips of a block share that out, so memory works all the while.
    """

    kernel: Microkernel
    rows: int
    width: int
    copies: bool = False
    prefetches: int = 0

    def text(self, target: Target) -> str:
        usual = OnBytes if self.kernel.wants_small_a else OnVectors
        return (OnTiles if self.kernel.on_tiles else usual)(self, target).text()
