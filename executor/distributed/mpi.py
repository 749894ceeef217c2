"""Every call to mpi4py."""

from __future__ import annotations

import ctypes
import importlib
import os
import select
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...framework.errors import DeviceError
from ...framework.runtime.job import JOINED, Job
from ...framework.types.dtypes import UINT8, Array

INSTALL = 'run pip install ".[mpi]" in the folder of opgraph\'s source'
OPT_OUT = "set OPGRAPH_MPI=0 for a process that has nothing to do with the others"
SPIN_SECONDS = 2e-3  # for which a rank keeps its core while it waits for the others
PUSH_SECONDS = 1e-3  # between two pushes of the messages that are on their way
ABORT_SECONDS = 5  # after which a rank ends itself, if MPI cannot reach the others to end them
PAIRWISE_BYTES = 1 << 18
LONGEST_MESSAGE = 1 << 30  # in bytes. MPI counts them in 32 bits.


class Mpi:
    """Messages between two ranks. Those from one rank to another arrive in their order."""

    def __init__(self, job: Job) -> None:
        started = f"this process is rank {job.rank} of {job.size} that a launcher has started"
        if "mpi4py.MPI" not in sys.modules and _launcher_has_hung_up():
            raise DeviceError(
                f"{started}, but its link to the launcher is closed. That serves only the first "
                "process of a rank that imports opgraph; set OPGRAPH_MPI=0 for the earlier ones"
            )
        try:
            self._mpi = _started_mpi()
        except (ImportError, RuntimeError) as error:  # The second: it found no MPI library.
            raise DeviceError(
                f"{started}, but it cannot reach the others without mpi4py "
                f"({str(error).strip().splitlines()[0]}); {INSTALL}, or {OPT_OUT}"
            ) from None
        if (size := self._mpi.COMM_WORLD.Get_size()) != job.size:
            raise DeviceError(
                f"{started}, but MPI counts {size}; start the job with the mpiexec of the MPI "
                f"that mpi4py uses ({self._mpi.get_vendor()[0]}), or {OPT_OUT}"
            )
        os.environ[JOINED] = str(os.getpid())
        self._world = self._mpi.COMM_WORLD.Dup()  # A user's own calls cannot meet ours there.
        self._groups: dict[Sequence[int], Group] = {}
        self._posted: deque[tuple[Any, Array]] = deque()  # requests, with what they send
        self._lock, self._has_posted = threading.Lock(), threading.Event()
        self.allows_threads: bool = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        if self.allows_threads:
            threading.Thread(target=self._push, name="opgraph-messages", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not self._mpi.Is_finalized()

    def abort(self) -> None:
        signal.alarm(ABORT_SECONDS)
        self._world.Abort(1)

    def post(self, peer: int, array: Array) -> None:
        """Send an array that will never change, without waiting."""
        for piece in _pieces(array):
            self._posted.append((self._world.Isend(piece, peer), piece))
        if not self._are_all_sent():
            self._has_posted.set()

    def take(self, peer: int, out: Array, may_sleep: bool = False) -> None:
        for piece in _pieces(out):
            _complete(self._world.Irecv(piece, peer), may_sleep)

    def flush(self) -> None:
        while not self._are_all_sent():
            os.sched_yield()

    def _are_all_sent(self) -> bool:
        with self._lock:
            while self._posted and self._posted[0][0].Test():
                self._posted.popleft()
            return not self._posted

    def _push(self) -> None:
        """A long message moves only while MPI is being called, and this rank may be computing."""
        while self._has_posted.wait():
            self._has_posted.clear()
            while not self._are_all_sent():
                time.sleep(PUSH_SECONDS)

    def among(self, ranks: Sequence[int]) -> Group:
        """All of those make their first call together."""
        if ranks not in self._groups:
            link = self._world.Create_group(self._world.Get_group().Incl(list(ranks)), tag=1)
            self._groups[ranks] = Group(link, self._mpi.IN_PLACE)
        return self._groups[ranks]


class Group:
    """Collectives on contiguous arrays. `counts` has the elements of each rank's part."""

    def __init__(self, link: Any, in_place: object) -> None:
        self._link, self._in_place = link, in_place

    def all_reduce(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        source = self._in_place if np.may_share_memory(x, out) else x.reshape(-1)
        _complete(self._link.Iallreduce(source, out.reshape(-1)))

    def all_gather(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        sizes = [count * x.itemsize for count in counts]
        _complete(self._link.Iallgatherv(_bytes(x), [_bytes(out), sizes]))

    def reduce_scatter(self, x: Array, out: Array, counts: Sequence[int]) -> None:
        """For a large array MPI would make two copies of it. This has room for one part only."""
        link, total = self._link, out.reshape(-1)
        if x.nbytes < PAIRWISE_BYTES:
            return _complete(link.Ireduce_scatter(x.reshape(-1), total, counts))
        parts, own = np.split(x.reshape(-1), np.cumsum(counts)[:-1]), link.Get_rank()
        term, before = np.empty_like(total), parts[own]
        for distance in range(1, len(counts)):
            target, source = (own + distance) % len(counts), (own - distance) % len(counts)
            for request in (link.Isend(parts[target], target), link.Irecv(term, source)):
                _complete(request)
            with np.errstate(all="ignore"):
                before = np.add(before, term, out=total)
        return None

    def broadcast(self, x: Array, out: Array, counts: Sequence[int], src: int) -> None:
        if self._link.Get_rank() == src:
            out[...] = x
        _complete(self._link.Ibcast(_bytes(out), src))

    def all_to_all(self, x: Array, out: Array, sent: Sequence[int], got: Sequence[int]) -> None:
        """`x` is [all of a, own of b, ...], and `out` is [all of b, own of a, ...]."""
        blocks = np.empty(out.size, out.dtype)
        sides = ((x, sent), (blocks, got))
        _complete(
            self._link.Ialltoallv(
                *([_bytes(y), [n * x.itemsize for n in counts]] for y, counts in sides)
            )
        )
        if out.size:
            own = (
                y.reshape(out.shape[1], y.size // out[0].size, *out.shape[2:])
                for y in np.split(blocks, np.cumsum(got)[:-1])
            )
            np.concatenate([y.swapaxes(0, 1) for y in own], out=out)


def _complete(request: Any, may_sleep: bool = False) -> None:
    """A request moves only while it is tested. MPI's own wait would never give up its core."""
    began = time.monotonic()
    while not request.Test():
        if may_sleep and (waited := time.monotonic() - began) > SPIN_SECONDS:
            time.sleep(min(waited / 100, 0.05))
        else:
            os.sched_yield()


def _started_mpi() -> Any:
    """mpi4py would start MPI without letting other threads run, and the watchdog is one."""
    if "mpi4py.MPI" not in sys.modules:
        importlib.import_module("mpi4py").rc(initialize=False, finalize=True)
    mpi: Any = importlib.import_module("mpi4py.MPI")
    if not mpi.Is_initialized():
        granted = ctypes.byref(ctypes.c_int())
        ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, mpi.THREAD_MULTIPLE, granted)
        mpi.COMM_WORLD.Set_errhandler(mpi.ERRORS_RETURN)  # Errors are then exceptions.
    return mpi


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


def _pieces(array: Array) -> list[Array]:
    content = _bytes(array)
    return [content[at : at + LONGEST_MESSAGE] for at in range(0, len(content), LONGEST_MESSAGE)]
