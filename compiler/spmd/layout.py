"""Where a state lies on a whole mesh, and how an array is cut into the ranks' shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...framework.types.dims import Shape, evaluate, exact_quotient
from ...framework.types.dtypes import Array
from ...framework.types.shapes import TensorType, replaced
from .axis.placement import Along, Split, bounds
from .mesh import PIPELINE, Mesh


class Cut(NamedTuple):
    """The tensor's `axis` stands for [`outer`, any, `inner`], and the ranks divide the middle."""

    along: str
    axis: int
    outer: int = 1
    inner: int = 1

    @staticmethod
    def of(split: Split, shape: Shape, along: Along) -> Cut | None:
        """None if the split follows the batch, or differs from rank to rank."""
        outer, inner = split.outer(shape), split.inner
        is_fixed = isinstance(outer, int) and isinstance(inner, int) and split.part != along.batch
        return Cut(along.name, split.axis, outer, inner) if is_fixed else None  # pyright: ignore[reportArgumentType]

    def split(self, shape: Shape, along: Along) -> Split:
        total = exact_quotient(shape[self.axis], self.outer * self.inner)
        assert total is not None
        return Split(self.axis, along.part(total), self.inner)

    def apart(self, array: Array) -> Array:
        count = array.shape[self.axis] // (self.outer * self.inner)
        return array.reshape(replaced(array.shape, self.axis, self.outer, count, self.inner))

    def part(self, array: Array, mesh: Mesh, rank: int) -> Array:
        """A view of a rank's part, with the axis still taken apart."""
        total = (apart := self.apart(array)).shape[self.axis + 1]
        own = bounds(total, mesh.size(self.along), mesh.index(rank, self.along))
        return apart[(*[slice(None)] * (self.axis + 1), slice(*own))]

    def merged(self, array: Array) -> Array:
        before, (outer, count, inner, *after) = array.shape[: self.axis], array.shape[self.axis :]
        return array.reshape(*before, outer * count * inner, *after)


class Layout(NamedTuple):
    """Each of the `cuts` divides what the one before it has left."""

    cuts: tuple[Cut, ...] = ()
    stage: int | None = None  # None if all stages of a pipeline have the state

    def cut_along(self, along: str) -> Cut | None:
        return next((cut for cut in self.cuts if cut.along == along), None)

    def is_on(self, mesh: Mesh, rank: int) -> bool:
        return self.stage in (None, mesh.index(rank, PIPELINE))

    def share(self, array: Array, mesh: Mesh, rank: int) -> Array:
        for cut in self.cuts:
            array = cut.merged(cut.part(array, mesh, rank))
        return array

    def share_shape(self, shape: Shape, mesh: Mesh, rank: int) -> tuple[int, ...]:
        sizes = [evaluate(size, {}) for size in shape]
        return self.share(np.broadcast_to(False, sizes), mesh, rank).shape

    def holders(self, mesh: Mesh) -> list[int]:
        """Ranks that have one copy of the state between them."""
        found = [mesh.group(0, PIPELINE)[self.stage or 0]]
        for cut in self.cuts:
            found = [rank for first in found for rank in mesh.group(first, cut.along)]
        return found

    def joined(self, share_of: Callable[[int], Array], whole: TensorType, mesh: Mesh) -> Array:
        """The whole array, from the shares of the `holders`, which it takes one at a time."""

        def join(first: int, done: int) -> Array:
            if done == len(self.cuts):
                return share_of(first)
            cut, shape = (
                self.cuts[done],
                Layout(self.cuts[:done]).share_shape(whole.shape, mesh, first),
            )
            found = np.empty(shape, whole.dtype)
            for rank in mesh.group(first, cut.along):
                cut.part(found, mesh, rank)[...] = cut.apart(join(rank, done + 1))
            return found

        return join(self.holders(mesh)[0], 0)
