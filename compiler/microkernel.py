"""How the innermost loop of a generated product multiplies, and how it wants its operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from ..framework.types.dtypes import FLOAT32, DType, as_dtype
from .ir.index import Index

Place = TypeVar("Place", int, Index)


@dataclass(frozen=True)
class Microkernel:
    """A *step* of it multiplies `depth` elements of a row of `a`, which lie side by side, by `b`.

    `b` is packed as *words*, each with a few neighbours along the inner loop, and the words of one
    column go into one lane of a vector. It stays as narrow as it is until it is in a register.
    """

    a: DType
    b: DType
    sums: DType
    instruction: str = ""  # a dot product, by the back end's name for it; or else a multiply-add
    neighbours: int = 1  # how many products it adds to each lane
    depth: int = 1
    rows: int = 6  # of `a`, that it takes at once
    width: int = 0  # the columns that it takes at once, if it leaves no choice
    on_tiles: str = ""  # an instruction on whole tiles, which serves for more than one row
    wants_small_a: bool = False  # It is quick only if most of `a` is near 0.
    nibbles: bool = False  # The elements of `b` fit into 4 bits.
    scales: DType | None = None  # If each step's sum has a scale.

    @property
    def total(self) -> DType:
        return FLOAT32 if self.scales else self.sums

    @property
    def per_word(self) -> int:
        return 32 // self.bits if self.nibbles or self.wants_small_a else self.neighbours

    @property
    def words(self) -> int:
        """Those of one column in one step."""
        return self.depth // self.per_word

    @property
    def bits(self) -> int:
        return 4 if self.nibbles else 8 * self.b.itemsize

    @property
    def word(self) -> DType:
        return self.b if self.per_word == 1 else as_dtype(f"int{self.per_word * self.bits}")

    def shift(self, element: Place) -> Place:
        """Where it starts in its word. If that has several pairs, each is split over its halves."""
        if self.per_word == self.neighbours:
            return element * self.bits
        return element // 2 * self.bits + element % 2 * 16
