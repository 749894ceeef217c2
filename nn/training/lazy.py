"""Data whose rows are made only when they are asked for, and ahead of the step that needs them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeAlias, TypeVar

from ...framework.types.dtypes import Array, DType

T = TypeVar("T")

BATCHES_AHEAD = 2


class LazyRows(ABC):
    """Stands in for an array whose rows take work to make, as those of image files do."""

    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def __getitem__(self, rows: slice | Array, /) -> Array: ...


Examples: TypeAlias = "Array | LazyRows"


def made_ahead(batches: Iterator[T], sources: Iterable[object]) -> Iterator[T]:
    """If one of their `sources` is lazy, another thread makes the batches while steps run."""
    return _in_thread(batches) if any(isinstance(x, LazyRows) for x in sources) else batches


def _in_thread(batches: Iterator[T]) -> Iterator[T]:
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(next, batches, None) for _ in range(BATCHES_AHEAD))
        while (batch := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, batches, None))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)
