"""Every call to mpi4py."""

from __future__ import annotations

import importlib
import os
import select
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...framework.errors import DeviceError
from ...framework.runtime.job import JOINED, Job
from ...framework.types.dtypes import INT64, UINT8, Array

INSTALL = 'run pip install ".[mpi]" in the folder of opgraph\'s source'
OPT_OUT = "set OPGRAPH_MPI=0 for a process that has nothing to do with the others"
SPIN_SECONDS = 2e-3  # for which a rank keeps its core while it waits for the others


class Mpi:
    """Collectives on contiguous arrays. `counts` has the elements of each rank's input."""

    def __init__(self, job: Job) -> None:
        started = f"this process is rank {job.rank} of {job.size} that a launcher has started"
        if "mpi4py.MPI" not in sys.modules and _launcher_has_hung_up():
            raise DeviceError(
                f"{started}, but its link to the launcher is closed. That serves only the first "
                "process of a rank that imports opgraph; set OPGRAPH_MPI=0 for the earlier ones"
            )
        try:
            self._mpi: Any = importlib.import_module("mpi4py.MPI")
        except (ImportError, RuntimeError) as error:  # The second: it found no MPI library.
            raise DeviceError(
                f"{started}, but it cannot reach the others without mpi4py "
                f"({str(error).strip().splitlines()[0]}); {INSTALL}, or {OPT_OUT}"
            ) from None
        if not self._mpi.Is_initialized():
            self._mpi.Init_thread()
        if (size := self._mpi.COMM_WORLD.Get_size()) != job.size:
            raise DeviceError(
                f"{started}, but MPI counts {size}; start the job with the mpiexec of the MPI "
                f"that mpi4py uses ({self._mpi.get_vendor()[0]}), or {OPT_OUT}"
            )
        os.environ[JOINED] = str(os.getpid())
        self._size = job.size
        self._world = self._mpi.COMM_WORLD.Dup()  # A user's own calls cannot meet ours there.
        self.allows_threads: bool = self._mpi.Query_thread() >= self._mpi.THREAD_SERIALIZED
        self.deadline = float("inf")  # for waiting

    @property
    def is_open(self) -> bool:
        return not self._mpi.Is_finalized()

    def abort(self) -> None:
        self._world.Abort(1)

    def _complete(self, request: Any, may_sleep: bool = False) -> None:
        """A request moves only while it is tested. MPI's own wait would never give up its core."""
        began = time.monotonic()
        while not request.Test():
            if (now := time.monotonic()) > self.deadline:
                raise TimeoutError
            if may_sleep and now - began > SPIN_SECONDS:
                time.sleep(min((now - began) / 100, 0.05))
            else:
                os.sched_yield()

    def table(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's numbers."""
        own, found = np.array(numbers, INT64), np.empty((self._size, len(numbers)), INT64)
        self._complete(self._world.Iallgather(own, found), may_sleep=True)
        return found.tolist()

    def all_reduce(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        source = self._mpi.IN_PLACE if np.may_share_memory(x, out) else x.reshape(-1)
        self._complete(self._world.Iallreduce(source, out.reshape(-1)))

    def all_gather(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        sizes = [count * x.itemsize for count in counts]
        self._complete(self._world.Iallgatherv(_bytes(x), [_bytes(out), sizes]))

    def reduce_scatter(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        self._complete(self._world.Ireduce_scatter_block(x.reshape(-1), out.reshape(-1)))

    def broadcast(self, x: Array, out: Array, counts: Sequence[int], src: int) -> None:
        if self._world.Get_rank() == src:
            out[...] = x
        self._complete(self._world.Ibcast(_bytes(out), src))


def _launcher_has_hung_up() -> bool:
    """Starting MPI would then abort the process, as in a rank's script of several commands."""
    if not (descriptor := os.environ.get("PMI_FD", "")).isdecimal():
        return False
    link = select.poll()
    link.register(int(descriptor), select.POLLHUP)
    return bool(link.poll(0))


def _bytes(array: Array) -> Array:
    """MPI has no type for halves."""
    return array.reshape(-1).view(UINT8)
