"""This process's link to the other ranks of its job: meetings, shared failures and collectives."""

from __future__ import annotations

import atexit
import functools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ...compiler.spmd.mesh_ops import OnMesh, Send, Transfer
from ...framework import OperatorWithKernel
from ...framework.errors import DeviceError, Error, ShapeError
from ...framework.runtime.interpreter import Run
from ...framework.runtime.job import Job, current_job
from ...framework.types.dims import evaluate_shape, format_shape
from ...framework.types.dtypes import INT32, Array
from ...framework.types.shapes import TensorType
from ...ops.reduce.collectives import AllReduce, Broadcast, Collective
from .meetings import FAILED, LEFT, UNEXPLAINED, Meetings, Unexplained
from .mpi import Mpi
from .watchdog import START, Watchdog

if TYPE_CHECKING:
    from concurrent.futures import Future

GRACE_SECONDS = 5.0  # for the others to hear of a crash, before the job is ended for them
_OUTSIDE_RUNS = -1  # a key of messages. Those of a graph count from 0.
_SAME_CALLS = "; every rank must make the same runs, fits and evaluations"


class Ranks:
    def __init__(self, job: Job) -> None:
        self.rank, self.size, self.everyone = job.rank, job.size, tuple(range(job.size))
        self.mpi = self._meetings = None
        self._started: list[Future[None]] = []
        self._halted = False  # One of those has raised, so the rest must not begin.
        if job.size == 1:
            return
        self._watchdog = Watchdog(job)
        self._watchdog.waits(self.everyone, START)
        self._watchdog.start()
        try:
            self.mpi = Mpi(job)
        finally:
            self._watchdog.rests()
        self._watchdog.abort = self.mpi.abort
        self._meetings = Meetings(self.mpi, self._watchdog, job.rank, job.size)
        atexit.register(self._leave, self.mpi, self._meetings, os.getpid())

    @property
    def departure(self) -> str | None:
        """Once a rank has left, this says which."""
        return self._meetings and self._meetings.departure

    def meet(self, what: str, *numbers: int) -> list[tuple[int, ...]]:
        """Every rank's numbers, once all have come to `what`."""
        if self._meetings is None:
            return [numbers]
        self.wait()
        table = self._meetings.meet(what, numbers, self.everyone)
        self._meetings.midway = False
        return table

    # Failing

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception in this `with` statement is raised on the other ranks too."""
        if (meetings := self._meetings) is None:
            yield
            return
        meetings.depth, meetings.known_from = meetings.depth + 1, math.inf
        try:
            yield
        except BaseException as error:
            try:
                self._tell(meetings, error)
            except (Error, Unexplained) as verdict:
                if isinstance(error, Unexplained):  # Another rank may have more to say.
                    raise verdict from None
            raise
        finally:
            meetings.depth -= 1

    def _tell(self, meetings: Meetings, error: BaseException) -> None:
        """Raises what the others raise."""
        try:
            self.wait()
        except Exception:
            if not meetings.midway:
                raise
        if meetings.midway:
            traceback.print_exception(error)
            self._watchdog.end_job("was interrupted in the middle of a collective")
        if meetings.depth < meetings.known_from:
            raise meetings.settle(
                UNEXPLAINED if isinstance(error, Unexplained) else FAILED, _text(error)
            )

    def _leave(self, mpi: Mpi, meetings: Meetings, pid: int) -> None:
        if pid != os.getpid() or meetings.departure or not mpi.is_open:
            return
        if meetings.midway:
            self._watchdog.end_job("has exited in the middle of a collective")
        self._watchdog.limit = math.inf  # Another rank may have long work of its own left.
        if crash := getattr(sys, "last_value", None):
            self._watchdog.end_job_in(GRACE_SECONDS, "has failed")
        try:
            meetings.settle(LEFT, f" with {_text(crash)}" if crash else _SAME_CALLS)
        except KeyboardInterrupt:
            self._watchdog.end_job("has failed")

    # Sending

    def exchange(self, op: OperatorWithKernel, *arrays: Any, engine: Any = None) -> None:
        """Run a collective on its contiguous input and output, through MPI or another `engine`."""
        self.wait()
        self._exchange(op, *arrays, engine=engine)

    def _exchange(self, op: OperatorWithKernel, *arrays: Any, engine: Any = None) -> None:
        assert isinstance(op, Collective)
        if isinstance(op, Transfer):
            self._transfer(op, *arrays)
        else:
            self._collective(op, *arrays, engine=engine)

    def _transfer(self, op: Transfer, array: Array) -> None:
        assert self._meetings
        if isinstance(op, Send):
            self._meetings.send(op.peer, op.key, array.copy())
        else:
            content = self._meetings.receive(op.peer, op.key, _described(op, array))
            array[...] = content.view(array.dtype).reshape(array.shape)

    def _collective(self, op: Collective, x: Any, out: Any, *, engine: Any) -> None:
        group = op.group or self.everyone
        what, table = _described(op, out if op.type == "all_gather" else x), [(x.size, out.size)]
        if self._meetings:
            table = self._meetings.meet(what, table[0], group)
        if (arguments := _arguments(op, table, x, out)) is None:
            error = ShapeError(f"{what} does not fit the number of ranks, which is {self.size}")
            op.blame(error)
            if self._meetings:
                self._meetings.midway, self._meetings.known_from = False, self._meetings.depth
            raise error
        if self.mpi is None or len(group) == 1:
            out[...] = x
        elif any(map(any, table)):
            self._watchdog.waits(group, what)
            getattr(engine or self.mpi.among(group), op.type)(x, out, *arguments)
            if engine is None:  # Another has only started it, so the wait lasts till a meeting.
                self._watchdog.rests()
        if self._meetings:
            self._meetings.midway = False

    def send(self, peer: int, array: Array) -> None:
        """Outside any run. The array must not change before the next meeting."""
        assert self._meetings
        self._meetings.send(peer, _OUTSIDE_RUNS, array)

    def receive(self, peer: int, type: TensorType) -> Array:
        assert self._meetings
        content = self._meetings.receive(peer, _OUTSIDE_RUNS, f"the sending of a share, {type}")
        return content.view(type.dtype).reshape(evaluate_shape(type.shape, {}))

    def from_first(self, array: Array, group: tuple[int, ...] = ()) -> Array:
        """The array of rank 0, or of the first in a group, given one of the same type."""
        out = np.empty(array.shape, array.dtype)
        self.exchange(Broadcast().with_attributes(group=group), array, out)
        return out

    def on_any(self, flags: Sequence[bool]) -> list[bool]:
        own = np.array(flags, INT32)
        self.exchange(AllReduce(), own, counts := np.empty_like(own))
        return (counts > 0).tolist()

    def start(self, op: OperatorWithKernel, *arrays: Array) -> None:
        """`exchange` on a thread, after those that have been started before. Then `wait`."""

        def exchange() -> None:
            if not self._halted:
                self._halted = True
                self._exchange(op, *arrays)
                self._halted = False

        if self.mpi and self.mpi.allows_threads:
            self._started.append(self._thread.submit(exchange))
        else:
            self._exchange(op, *arrays)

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


def _described(op: Collective, whole: Array) -> str:
    """In words that are the same on all of its ranks."""
    shape = "" if op.type == "all_to_all" else format_shape(whole.shape)
    source = f" from rank {op.src}" if isinstance(op, Broadcast) else ""
    along = f" along {op.along}" if isinstance(op, OnMesh) else ""
    return f"{op.type} of {whole.dtype}{shape}{source}{along}"


def _arguments(
    op: Collective, table: Sequence[Sequence[int]], x: Array, out: Array
) -> list[Any] | None:
    """What an engine needs beside the arrays, from the sizes of all ranks'. None if those clash."""
    given, made = zip(*table, strict=True)
    if isinstance(op, Broadcast):
        return [given, op.src] if op.src < len(given) else None
    if op.type == "reduce_scatter":
        return [made] if sum(made) == x.size else None
    if op.type == "all_to_all":
        total = sum(given) or 1
        return [[x.size * n // total for n in made], [out.size * n // total for n in given]]
    return [given] if op.type == "all_reduce" or sum(given) == out.size else None


def _text(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


_ranks_of: Callable[[Job], Ranks] = functools.cache(Ranks)


def ranks() -> Ranks:
    """This process's link to the others. In a job, the first call starts MPI."""
    return _ranks_of(current_job())


def join_early() -> None:
    """MPICH's mpiexec takes no notice of a rank that exits before it has started MPI.

    Only the ranks on its own host would. What goes wrong here is said when the ranks are needed.
    """
    if "MPI_LOCALNRANKS" in os.environ:
        with suppress(DeviceError):
            ranks()


class RunOnRanks(Run):
    """Runs ops one by one, and has this job's ranks carry its collectives."""

    def exchange(self, op: OperatorWithKernel, *arrays: Array) -> None:
        ranks().exchange(op, *arrays)
