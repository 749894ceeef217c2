"""Carries the arrays of collectives between the ranks' GPUs."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....framework.errors import DeviceError
from ....framework.types.dtypes import UINT8, Array
from .calls import DeviceArray
from .libraries import INSTALL

NCCL_UNIQUE_ID_BYTES = 128  # from nccl.h


class Nccl:
    """What MPI's `Group` does, on a GPU. Each call is only started, on a stream of its own."""

    def __init__(
        self,
        cupy: Any,
        rank: int,
        size: int,
        from_first: Callable[[Array], Array],
        stream: Any = None,
    ) -> None:
        self._cuda, self._nccl = cupy.cuda, importlib.import_module("cupy.cuda.nccl")
        if not self._nccl.available:
            raise DeviceError(f"ranks on GPUs need NVIDIA's library NCCL; {INSTALL}")
        self.stream = self._cuda.Stream(non_blocking=True) if stream is None else stream
        key = bytes(NCCL_UNIQUE_ID_BYTES) if rank else self._nccl.get_unique_id()
        key = from_first(np.frombuffer(key, UINT8)).tobytes()
        try:
            self._link = self._nccl.NcclCommunicator(size, key, rank)
        except self._nccl.NcclError as error:
            raise DeviceError(
                f"NCCL cannot join the {size} ranks, each of which needs a GPU of its own: {error}"
            ) from error

    def _begin(self) -> int:
        self.stream.wait_event(self._cuda.get_current_stream().record())
        return self.stream.ptr

    def _sum_of(self, x: DeviceArray) -> tuple[int, int]:
        return getattr(self._nccl, f"NCCL_{x.dtype.name.upper()}"), self._nccl.NCCL_SUM

    def all_reduce(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int]) -> None:
        self._link.allReduce(x.data.ptr, out.data.ptr, x.size, *self._sum_of(x), self._begin())

    def reduce_scatter(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int]) -> None:
        """NCCL scatters only equal parts. Others are a group of reductions."""
        source, target, stream = x.data.ptr, out.data.ptr, self._begin()
        if len(set(counts)) == 1:
            return self._link.reduceScatter(source, target, out.size, *self._sum_of(x), stream)
        self._nccl.groupStart()
        for rank, count in enumerate(counts):
            if count:
                self._link.reduce(source, target, count, *self._sum_of(x), rank, stream)
            source += count * x.itemsize
        self._nccl.groupEnd()

    def broadcast(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int], src: int) -> None:
        ends = x.data.ptr, out.data.ptr
        self._link.broadcast(*ends, x.nbytes, self._nccl.NCCL_UINT8, src, self._begin())

    def all_gather(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int]) -> None:
        """NCCL gathers only equal parts. Others are a group of broadcasts."""
        source, target, stream = x.data.ptr, out.data.ptr, self._begin()
        if len(set(counts)) == 1:
            return self._link.allGather(source, target, x.nbytes, self._nccl.NCCL_UINT8, stream)
        self._nccl.groupStart()
        for rank, size in enumerate(count * x.itemsize for count in counts):
            if size:
                self._link.broadcast(source, target, size, self._nccl.NCCL_UINT8, rank, stream)
            target += size
        self._nccl.groupEnd()
