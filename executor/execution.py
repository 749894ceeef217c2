"""Walks through a schedule, and does what kernels leave to the host, alike on every device.

The host runs the ops that have no generated code, starts collectives, and binds late dims: those
whose size only the run finds out, such as the number of elements that a mask selects. A back end
adds how to launch its kernels and how to reach its memory.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..compiler.ir.loops import Buffer, HostCall, Kernel, Wait
from ..framework import OperatorWithKernel
from ..framework.errors import DeviceError
from ..framework.runtime.interpreter import Run, check_requirements
from ..framework.runtime.place import CPUPlace
from ..framework.types.dims import Shape
from ..framework.types.dtypes import Array
from ..framework.types.shapes import Requirement
from .distributed.ranks import ranks
from .schedule import Schedule, bytes_of, value_of

HOST = CPUPlace()
FAILURE = -1  # in place of a position, once a check in a kernel has failed

# After each kernel or host call, it is told the step's position, and when that began and ended.
Observer: TypeAlias = Callable[["Execution", int, float, float], None]
# For each late dim, the ops whose conditions on sizes can be tested once it is bound.
LateChecks: TypeAlias = Mapping[str, Sequence[OperatorWithKernel]]


class Condition(NamedTuple):
    op: OperatorWithKernel
    requirement: Requirement


class Execution(ABC):
    def __init__(self, schedule: Schedule, checks: LateChecks) -> None:
        self.schedule, self._checks = schedule, checks
        self.sizes: dict[str, int] = {}  # with the late dims that have been bound so far
        self.bound: list[str] = []  # those, in the order of their binding
        self.layout_bytes = 0  # of the arena, without the buffers that those size
        self._late_bytes: dict[str, int] = {}

    @property
    def arena_bytes(self) -> int:
        return self.layout_bytes + sum(self._late_bytes[name] for name in self.bound)

    def run(self, observer: Observer | None = None) -> bool:
        """Take all steps, and tell whether all went well."""
        if self.bound:
            self._unbind(0)
        at, steps = 0, self.schedule.steps
        while 0 <= at < len(steps):
            began = time.perf_counter() if observer else 0
            if isinstance(step := steps[at], HostCall):
                self.call_host(step)
                following = at + 1
            else:
                following = self.advance(at, observer is not None)
            if observer and isinstance(step, Kernel | HostCall):
                observer(self, at, began, time.perf_counter())
            at = following
        return at != FAILURE

    def call_host(self, call: HostCall) -> None:
        op = call.op
        if isinstance(op, Wait):
            self.finish_collectives()
            if op.last:
                ranks().meet("the end of a run")
        elif op.communicates:
            self.start_collective(call, *(self.view(*x) for x in (*call.inputs, *call.outputs)))
        elif name := op.binds:
            run = Run(place=HOST)
            run.apply(op, [self.read(*held) for held in call.inputs])
            self._bind(name, run.sizes[name], call.dims_kept)
            check_requirements(self._checks[name], self.sizes)
        else:
            key = int(self.read(call.key, ())) % 2**64 if call.key else 0
            self.apply(call, key)

    def apply(self, call: HostCall, key: int) -> None:
        """Run an op's kernel in Python, on arrays in the host's memory."""
        inputs = [self.read(*held) for held in call.inputs]
        results = Run(key, dict(self.sizes), place=HOST).apply(call.op, inputs)
        for held, result in zip(call.outputs, results, strict=True):
            self.write(*held, result)

    def _bind(self, name: str, size: int, kept: int) -> None:
        """Give a dim its size, and forget all but the first `kept` of those bound before it.

        The others are left from an earlier trip of a loop, or from a block that has ended.
        """
        if self.bound[kept : kept + 1] == [name] and self.sizes[name] == size:
            return
        self._unbind(kept)
        self.bound.append(name)
        sizes, schedule = self.sizes, self.schedule
        sizes[name] = size
        for derived in schedule.late_derived[name]:
            if (count := value_of(schedule.program.derived[derived], sizes)) is not None:
                sizes[derived] = count
        self._late_bytes[name] = self.resize(name, bytes_of(schedule.late_buffers[name], sizes))
        if (limit := schedule.program.memory_limit) is not None and self.arena_bytes > limit:
            raise DeviceError(
                f"this run needs {self.arena_bytes} bytes for its temporary values, now that the "
                f"dim {name} is {size}, but memory_limit is {limit}"
            )

    def _unbind(self, kept: int) -> None:
        while len(self.bound) > kept:
            name = self.bound[-1]
            for stale in (name, *self.schedule.late_derived[name]):
                self.sizes.pop(stale, None)
            self.bound.pop()  # Only now, so that the next run ends what an interrupt has cut off.

    # What each back end does in its own way

    @abstractmethod
    def advance(self, at: int, single: bool) -> int:
        """Run the steps from `at` on that need no host call, and give the position to go on from.

        If `single`, run only one, and wait until it is done.
        """

    @abstractmethod
    def resize(self, name: str, needs: Mapping[Buffer, int]) -> int:
        """Give so many new bytes to each buffer that the dim `name` has sized.

        Gives the bytes that the temporaries among them take.
        """

    @abstractmethod
    def view(self, buffer: Buffer, shape: Shape) -> Any:
        """A buffer as an array of the device's own kind."""

    @abstractmethod
    def read(self, buffer: Buffer, shape: Shape) -> Array:
        """A buffer as a NumPy array, through which it cannot be changed."""

    @abstractmethod
    def write(self, buffer: Buffer, shape: Shape, array: Array) -> None: ...

    @abstractmethod
    def start_collective(self, call: HostCall, *views: Any) -> None:
        """Hand its input and output to whatever carries this device's arrays between ranks."""

    @abstractmethod
    def finish_collectives(self) -> None: ...
