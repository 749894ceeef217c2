"""Keeps the ranks of a job in step, so that none ever waits for something that will not come.

Before anything is sent the ranks *meet*: each says in a few numbers what it is about to do. One
that has failed or is exiting says that instead, so the others raise, and all are in step again.
"""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ...framework import OperatorWithKernel
from ...framework.errors import DeviceError, Error, ProgramError, RunError, ShapeError
from ...framework.runtime.interpreter import Run
from ...framework.runtime.job import Job, current_job
from ...framework.types.dims import format_shape
from ...framework.types.dtypes import UINT8, Array
from ...ops.reduce.collectives import AllGather, Broadcast, ReduceScatter
from .mpi import Mpi

if TYPE_CHECKING:
    from concurrent.futures import Future

NUMBERS = 5  # that a rank may bring to a meeting
FAILED, UNEXPLAINED, LEFT = -1, -2, -3  # in place of the checksum of what a rank is about to do
GRACE_SECONDS = 5.0  # for the others to hear of a crash, before the job is ended for them
_SAME_CALLS = "; every rank must make the same runs, fits and evaluations"


class Unexplained(Exception):
    """A compiled kernel has failed on some rank. All must run the reference kernels to see why."""


class Ranks:
    def __init__(self, job: Job) -> None:
        self.rank, self.size = job.rank, job.size
        self.mpi = Mpi(job) if job.size > 1 else None
        self._started: list[Future[None]] = []
        self._halted = False  # One of those has raised, so the rest must not begin.
        self._midway = False  # The others may be inside a call that they expect us to finish.
        self._depth = 0  # of `together` statements
        # All ranks leave those from this depth on for the error that is being raised. One may
        # catch it further out, so there they are told anew.
        self._known_from = math.inf
        self.departure: str | None = None  # Once a rank has left, this says which.
        if self.mpi:
            atexit.register(self._leave, self.mpi, os.getpid())

    # Meeting

    def meet(self, what: str, *numbers: int) -> list[list[int]]:
        """Every rank's numbers, once all have come to `what`."""
        self.wait()
        table = self._meet(zlib.crc32(what.encode(errors="replace")), what, *numbers)
        self._midway = False
        return table

    def _meet(self, code: int, text: str, *numbers: int) -> list[list[int]]:
        if self.mpi is None:
            return [list(numbers)]
        if self.departure:
            raise RunError(self.departure)
        self._midway, self._known_from = True, math.inf
        table = self.mpi.table([code, *numbers, *[0] * (NUMBERS - len(numbers)), self._depth])
        codes = [row[0] for row in table]
        if code >= 0 and len(set(codes)) == 1:
            return [row[1 : 1 + len(numbers)] for row in table]
        error = self._disagreement(codes, self._texts(self.mpi, text))
        self._midway, self._known_from = False, min(row[-1] for row in table)
        raise error

    def _disagreement(self, codes: list[int], texts: list[str]) -> Exception:
        if LEFT in codes:
            rank = codes.index(LEFT)
            self.departure = f"rank {rank} has left the job{texts[rank]}"
            return RunError(self.departure)
        if FAILED in codes:
            rank = codes.index(FAILED)
            return RunError(f"rank {rank} failed: {texts[rank]}")
        if UNEXPLAINED in codes:
            return Unexplained()
        other = next(rank for rank, found in enumerate(codes) if found != codes[0])
        return ProgramError(
            "the ranks were given different programs, fetches or data, or are out of step\n"
            f"  rank 0 is at {texts[0]}\n  rank {other} is at {texts[other]}"
        )

    @staticmethod
    def _texts(mpi: Mpi, text: str) -> list[str]:
        own = np.frombuffer(text.encode(errors="replace"), UINT8)
        counts = [count for (count,) in mpi.table([own.size])]
        mpi.all_gather(own, found := np.empty(sum(counts), UINT8), counts)
        return [part.tobytes().decode() for part in np.split(found, np.cumsum(counts)[:-1])]

    # Failing

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception in this `with` statement is raised on the other ranks too."""
        self._depth, self._known_from = self._depth + 1, math.inf
        try:
            yield
        except BaseException as error:
            try:
                self._tell(error)
            except (Error, Unexplained) as verdict:
                if isinstance(error, Unexplained):  # Another rank may have more to say.
                    raise verdict from None
            raise
        finally:
            self._depth -= 1

    def _tell(self, error: BaseException) -> None:
        """Raises what the others raise."""
        try:
            self.wait()
        except Exception:
            if not self._midway:
                raise
        if self.mpi and self._midway:
            traceback.print_exception(error)
            self._abort(self.mpi, "was interrupted in the middle of a collective")
        if self._depth < self._known_from:
            self._meet(UNEXPLAINED if isinstance(error, Unexplained) else FAILED, _text(error))

    def _leave(self, mpi: Mpi, pid: int) -> None:
        if pid != os.getpid() or self.departure or not mpi.is_open:
            return
        if self._midway:
            self._abort(mpi, "has exited in the middle of a collective")
        if crash := getattr(sys, "last_value", None):
            mpi.deadline = time.monotonic() + GRACE_SECONDS
        try:
            self._meet(LEFT, f" with {_text(crash)}" if crash else _SAME_CALLS)
        except (TimeoutError, KeyboardInterrupt):
            self._abort(mpi, "has failed")
        except RunError:  # It has heard of its own departure.
            pass

    def _abort(self, mpi: Mpi, why: str) -> None:
        sys.stdout.flush()
        os.write(2, f"opgraph: rank {self.rank} {why}, so the job ends\n".encode())
        mpi.abort()

    # Sending

    def exchange(self, op: OperatorWithKernel, x: Any, out: Any, engine: Any = None) -> None:
        """Run a collective on contiguous arrays, through MPI or another `engine` like it."""
        self.wait()
        self._exchange(op, x, out, engine)

    def _exchange(self, op: OperatorWithKernel, x: Any, out: Any, engine: Any = None) -> None:
        options = [op.src] if isinstance(op, Broadcast) else []
        whole = out if isinstance(op, AllGather) else x
        what = f"{op.type} of {whole.dtype}{format_shape(whole.shape)}"
        what += "".join(f" from rank {src}" for src in options)
        counts = [count for (count,) in self._meet(zlib.crc32(what.encode()), what, x.size)]
        made = sum(counts) if isinstance(op, AllGather) else x.size
        parts = self.size if isinstance(op, ReduceScatter) else 1
        if made != out.size * parts or any(src >= self.size for src in options):
            error = ShapeError(f"{what} does not fit the number of ranks, which is {self.size}")
            op.blame(error)
            self._midway, self._known_from = False, self._depth
            raise error
        if self.mpi is None:
            out[...] = x
        elif out.size:
            getattr(engine or self.mpi, op.type)(x, out, counts, *options)
        self._midway = False

    def from_first(self, array: Array) -> Array:
        """Rank 0's array, given one of the same type."""
        out = np.empty(array.shape, array.dtype)
        self.exchange(Broadcast(), array, out)
        return out

    def start(self, op: OperatorWithKernel, x: Array, out: Array) -> None:
        """`exchange` on a thread, after those that have been started before. Then `wait`."""

        def exchange() -> None:
            if not self._halted:
                self._halted = True
                self._exchange(op, x, out)
                self._halted = False

        if self.mpi and self.mpi.allows_threads:
            self._started.append(self._thread.submit(exchange))
        else:
            self._exchange(op, x, out)

    @functools.cached_property
    def _thread(self) -> Any:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, "opgraph-collectives")

    def wait(self) -> None:
        if self._started:
            errors = [future.exception() for future in self._started]
            self._started, self._halted = [], False
            for error in filter(None, errors):
                raise error


def _text(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


_ranks_of: Callable[[Job], Ranks] = functools.cache(Ranks)


def ranks() -> Ranks:
    """This process's link to the others. In a job, the first call starts MPI."""
    return _ranks_of(current_job())


def join_early() -> None:
    """MPICH's mpiexec takes no notice of a rank that exits before it has started MPI.

    The others would wait for it for ever. What goes wrong here is said when the ranks are needed.
    """
    if "MPI_LOCALNRANKS" in os.environ:
        with suppress(DeviceError):
            ranks()


class RunOnRanks(Run):
    """Runs ops one by one, and has this job's ranks carry its collectives."""

    def exchange(self, op: OperatorWithKernel, x: Array, out: Array) -> None:
        ranks().exchange(op, x, out)
