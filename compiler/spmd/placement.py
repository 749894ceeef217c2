"""How a value lies on the ranks."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...framework.types.dims import Dim, Shape, Size, exact_quotient, product
from ...framework.types.shapes import replaced


class Everywhere(enum.Enum):
    WHOLE = "each rank has the value"
    PARTIAL = "the value is the sum of the ranks' arrays"


WHOLE, PARTIAL = Everywhere


class Rows(NamedTuple):
    """Each rank has its rows of the batch.

    A reshape may have merged them with other axes, so `axis` stands for [any, batch, `inner`].
    """

    axis: int
    inner: Size = 1


Placement: TypeAlias = Everywhere | Rows


@dataclass(frozen=True)
class Batch:
    """The number of rows on all ranks, those on this one, and how many come before them."""

    total: Size
    own: Dim
    start: Dim

    def outer(self, shape: Shape, rows: Rows) -> Size | None:
        return exact_quotient(shape[rows.axis], self.total * rows.inner)

    def own_shape(self, shape: Shape, placement: Placement) -> Shape:
        if not isinstance(placement, Rows):
            return shape
        outer = self.outer(shape, placement)
        assert outer is not None
        return replaced(shape, placement.axis, outer * self.own * placement.inner)

    def rows_of(self, shape: Shape) -> Rows | None:
        """Where a whole value could be split. A fixed number might be the batch by chance."""
        for axis, size in enumerate(shape if isinstance(self.total, Dim) else ()):
            if inner := exact_quotient(size, self.total):
                return Rows(axis, inner)
        return None

    def reshaped(self, rows: Rows, before: Shape, after: Shape) -> Rows | None:
        """Where a reshape leaves the rows, unless it cuts across them."""
        stride = rows.inner * product(before[rows.axis + 1 :])
        for axis in range(len(after)):
            inner = exact_quotient(stride, product(after[axis + 1 :]))
            if inner and self.outer(after, Rows(axis, inner)):
                return Rows(axis, inner)
        return None
