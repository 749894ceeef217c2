"""How a value lies on the ranks along one axis of a mesh: whole, split, or as a partial sum."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

from ....framework.types.dims import Dim, Shape, Size, ceil_divide, exact_quotient, product, symbol
from ....framework.types.shapes import replaced

OWN_ROWS, FIRST_ROW = symbol("@own_rows"), symbol("@first_row")  # of the batch, for one rank


class Everywhere(enum.Enum):
    WHOLE = "each rank has the value"
    PARTIAL = "the value is the sum of the ranks' arrays"


WHOLE, PARTIAL = Everywhere


class Part(NamedTuple):
    """A rank's run of `total` things: how many it has, and how many come before them."""

    total: Size
    own: Size
    start: Size


class Split(NamedTuple):
    """The tensor's `axis` stands for [any, `part.total`, `inner`], and each rank has its part.

    So it may be rows that a reshape has merged with other axes, or the heads of three projections.
    """

    axis: int
    part: Part
    inner: Size = 1

    def outer(self, shape: Shape) -> Size | None:
        return exact_quotient(shape[self.axis], self.part.total * self.inner)

    def own_size(self, size: Size) -> Size | None:
        """What a rank has of a length along the axis, if that is a number of whole rounds."""
        rounds = exact_quotient(size, self.part.total * self.inner)
        return None if rounds is None else rounds * self.part.own * self.inner

    def on(self, axis: int) -> Split:
        return self._replace(axis=axis)

    def reshaped(self, before: Shape, after: Shape) -> Split | None:
        """Where a reshape leaves it, unless that cuts across its parts."""
        stride = self.inner * product(before[self.axis + 1 :])
        for axis in range(len(after)):
            inner = exact_quotient(stride, product(after[axis + 1 :]))
            if inner and (found := Split(axis, self.part, inner)).outer(after):
                return found
        return None


Placement: TypeAlias = Everywhere | Split


def own_shape(shape: Shape, placement: Placement) -> Shape:
    if not isinstance(placement, Split):
        return shape
    return replaced(shape, placement.axis, placement.own_size(shape[placement.axis]))


def bounds(total: Size, ranks: int, index: int) -> tuple[Size, Size]:
    """Where a rank's part starts and stops. Parts differ by at most one."""
    return ceil_divide(total * index, ranks), ceil_divide(total * (index + 1), ranks)


class Along:
    """An axis of the mesh. Its parts are in terms of dims, so one graph serves all of its ranks.

    The parts of a `batch` that is `fed` are whatever each rank is given, so only a run knows them.
    """

    def __init__(self, name: str, size: int, batch: Size | None = None, fed: bool = False) -> None:
        self.name, self.size, self.index = name, size, symbol(f"@{name}")
        self._parts: dict[Size, Part] = {}
        self.batch = None if batch is None or fed else self.part(batch)
        if batch is not None and fed:
            self.batch = Part(batch, OWN_ROWS, FIRST_ROW)

    def part(self, total: Size) -> Part:
        if (own := exact_quotient(total, self.size)) is not None:
            return Part(total, own, self.index * own)
        own, start = (symbol(f"@{self.name}.{word}({total})") for word in ("own", "start"))
        return self._parts.setdefault(total, Part(total, own, start))

    def sizes(self, index: int) -> dict[str, Size]:
        """What its dims are for one of its ranks."""
        found: dict[str, Size] = {str(self.index): index}
        for part in self._parts.values():
            start, stop = bounds(part.total, self.size, index)
            found |= {str(part.own): stop - start, str(part.start): start}
        return found

    def rows_in(self, shape: Shape) -> Split | None:
        """Where a whole value could be split by rows. A number might be the batch by chance."""
        if not (self.batch and isinstance(self.batch.total, Dim)):
            return None
        for axis, size in enumerate(shape):
            if inner := exact_quotient(size, self.batch.total):
                return Split(axis, self.batch, inner)
        return None
