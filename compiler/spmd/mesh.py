"""A mesh: the ranks of a job, laid out along named axes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...framework.errors import ArgumentError
from ...framework.types.shapes import as_int

DATA, PIPELINE = "data", "pipeline"  # Rows go along the first, and stages along the second.


@dataclass(frozen=True)
class Mesh:
    """Ranks that follow each other differ along the last axis."""

    axes: tuple[tuple[str, int], ...]

    @staticmethod
    def of(given: Mapping[str, int]) -> Mesh:
        if not isinstance(given, Mapping) or not all(x and isinstance(x, str) for x in given):
            raise ArgumentError(
                f'a mesh is a dict such as {{"data": 2, "model": 2}}, not {given!r}'
            )
        axes = tuple(
            (x, as_int(size, f"the size of the mesh's axis {x}")) for x, size in given.items()
        )
        for name, size in axes:
            if size < 1:
                raise ArgumentError(f"the mesh's axis {name} needs at least one rank, not {size}")
        return Mesh(axes)

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self.axes)

    @property
    def ranks(self) -> int:
        return math.prod(size for _, size in self.axes)

    def size(self, along: str) -> int:
        return dict(self.axes).get(along, 1)

    def _stride(self, along: str) -> int:
        names = [name for name, _ in self.axes]
        later = self.axes[names.index(along) + 1 :] if along in names else ()
        return math.prod(size for _, size in later)

    def index(self, rank: int, along: str) -> int:
        return rank // self._stride(along) % self.size(along)

    def group(self, rank: int, along: str) -> tuple[int, ...]:
        """The ranks that differ from this one only along that axis, itself included."""
        stride = self._stride(along)
        first = rank - self.index(rank, along) * stride
        return tuple(range(first, first + self.size(along) * stride, stride))
