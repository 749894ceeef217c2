"""The rows of a batch: which are this rank's, and whether the ranks were fed as they must be."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compiler.spmd.axis.placement import bounds
from ...compiler.spmd.mesh import DATA, Mesh
from ...framework import Program
from ...framework.errors import FeedError
from ...framework.types.dims import Dim, Size, format_shape
from ..feeds import checked_feeds, is_on_gpu
from .ranks import ranks


class Rows(NamedTuple):
    """How the ranks divide a batch."""

    axes: Mapping[str, int] = {}  # of the rows, in each input that has some
    batch: Size | None = None
    mesh: Mesh = Mesh(())
    rank: int = 0

    def own(self, count: int) -> slice:
        """This rank's even share of so many."""
        return slice(*bounds(count, self.mesh.size(DATA), self.mesh.index(self.rank, DATA)))

    def describe(self, program: Program, feed: Mapping[str, Any]) -> tuple[int | None, int, str]:
        """The number of rows, their checksum, and all else, which is the same on every rank."""
        count, checksum, parts = None, 0, []
        has_twins = self.mesh.size(DATA) < self.mesh.ranks
        for name, value in sorted(feed.items(), key=lambda item: str(item[0])):
            axis, note = self.axes.get(name), ""
            if not is_on_gpu(value) and (
                has_twins or axis is None or not isinstance(value, np.ndarray)
            ):
                (value,) = checked_feeds(program, {name: value}).values()
                if axis is None:
                    note = f" (checksum {zlib.crc32(value.tobytes()):08x})"
                else:
                    checksum = zlib.crc32(value.tobytes(), checksum)
            shape = list(value.shape)
            if axis is not None and axis < len(shape):
                count, shape[axis] = shape[axis], "rows"
            parts.append(f"{name}{format_shape(shape)}{note}")
        return count, checksum * has_twins, ", ".join(parts) or "no feeds"

    def place(self, counts: Sequence[int], checksums: Sequence[int]) -> tuple[int, int, int]:
        """This rank's first row, its number of rows, and the batch's, given those of all ranks."""
        firsts = self.mesh.group(0, DATA)
        for rank, own in enumerate(zip(counts, checksums, strict=True)):
            first = firsts[self.mesh.index(rank, DATA)]
            if own != (counts[first], checksums[first]):
                raise FeedError(
                    f"ranks {first} and {rank} were fed different rows, but on the mesh "
                    f"{self.mesh} only ranks that differ along {DATA!r} may be; feed them alike"
                )
        shares = [counts[rank] for rank in firsts]
        if isinstance(self.batch, int) and sum(shares) != self.batch:
            raise FeedError(f"the inputs take {self.batch} rows in all, but were fed {shares}")
        return sum(shares[: self.mesh.index(self.rank, DATA)]), counts[self.rank], sum(shares)

    def review(self, program: Program, feed: Mapping[Any, Any], what: str) -> None:
        """Warn unless the ranks have the same whole batch, and will divide all of its rows."""
        fed = checked_feeds(program, {k: x for k, x in feed.items() if not is_on_gpu(x)})
        checksums = ranks().meet(what, sum(zlib.crc32(x.tobytes()) for x in fed.values()))
        if self.rank:
            return
        if len({checksum for (checksum,) in checksums}) > 1:
            warnings.warn(
                "the ranks were given different data, and each takes only its rows of its own; "
                "give all of it to every rank, and shuffle or split it with the same seed on each",
                stacklevel=1,
            )
        named = {x: a.shape[:1] for x, a in fed.items() if x.ndim and isinstance(x.shape[0], Dim)}
        rows = {length for x, length in named.items() if x.name in self.axes}
        for x, length in named.items():
            if length in rows and x.name not in self.axes:
                warnings.warn(
                    f"the ranks divide the dim {self.batch}, so each computes on all of {x}; "
                    "if that has the batch's rows too, declare the inputs with one name for them",
                    stacklevel=1,
                )
