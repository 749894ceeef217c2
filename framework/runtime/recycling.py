"""Memory for the results of runs, which is used again once their owner has let go of it.

The C library would return a large block to the system, and the next run would pay for having each
of its pages mapped and cleared.
"""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from ..types.dtypes import UINT8, Array, DType
from .allocation import aligned_empty

SMALLEST, LARGEST = 64 << 10, 64 << 20  # The C library keeps smaller blocks by itself.
MOST_SPARE = 256 << 20


class Recycler:
    """It keeps at most `MOST_SPARE` bytes that nothing uses."""

    def __init__(self) -> None:
        self._spare: dict[int, list[Array]] = defaultdict(list)
        self.spare_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST:
            return np.empty(shape, dtype)
        if size > LARGEST:
            return aligned_empty(shape, dtype)
        step = 1 << size.bit_length() - 4  # Sizes within an eighth of each other share blocks.
        lease = _Lease(self, self._take(-(-size // step) * step))
        return np.ndarray(shape, dtype, np.asarray(lease))

    def _take(self, size: int) -> Array:
        try:
            block = self._spare[size].pop()  # The last one that came back may still be in cache.
        except IndexError:
            if self.spare_bytes + size > MOST_SPARE:  # It is full of other sizes.
                self._spare, self.spare_bytes = defaultdict(list), 0
            return aligned_empty((size,), UINT8)
        self.spare_bytes -= size
        return block

    def give_back(self, block: Array) -> None:
        if self.spare_bytes + len(block) <= MOST_SPARE:
            self.spare_bytes += len(block)
            self._spare[len(block)].append(block)


class _Lease:
    """The owner of an array's memory, to NumPy. So it lives as long as any view of that does."""

    def __init__(self, recycler: Recycler, block: Array) -> None:
        self._recycler, self._block = recycler, block
        self.__array_struct__ = block.__array_struct__

    def __del__(self) -> None:
        self._recycler.give_back(self._block)


RESULTS = Recycler()  # One for the process, so that its bound holds for all plans together.
