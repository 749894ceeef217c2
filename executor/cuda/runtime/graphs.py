"""Runs a schedule on a GPU. Each stretch of steps that needs no word from the host is a CUDA graph.

A graph holds its sizes and addresses as constants. So it is captured when a run first reaches it,
and launched again by every later run that has the same ones.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....compiler.ir.loops import Buffer, HostCall
from ....framework.types import dims
from ....framework.types.dims import Shape
from ....framework.types.dtypes import Array
from ...cache import Recent
from ...execution import FAILURE, Execution, LateChecks
from ...schedule import Edge, Jump, JumpUnless
from ..codegen.assembler import Assembly, evaluator
from ..codegen.emitter import FAILED
from ..codegen.neural import Evaluate
from ..reference import DeviceRun, has_gpu_kernel, start_collective
from .calls import Launch, Task, copy_task, overlapped
from .driver import DeviceArray
from .storage import allocate
from .workspace import UNFINISHED, Workspace

MOST_UNROLLED = 4096  # calls of a loop whose trips all go into the graph around it


@dataclass(eq=False)
class Graphs:
    """The graphs for one set of sizes and addresses."""

    addresses: dict[Buffer, int]  # of the buffers that were placed when this set came about
    # By where a stretch starts, and whether it is a single step: its graph, and where it stops.
    stretches: dict[tuple[int, bool], tuple[Any, int]] = field(default_factory=dict)


class DeviceExecution(Execution):
    """One run. `own` has the buffers that are lent, fetched in place, or sized by the run."""

    def __init__(
        self,
        workspace: Workspace,
        checks: LateChecks,
        own: dict[Buffer, DeviceArray],
        states: Mapping[Buffer, int],
        known: Recent[Graphs],
    ) -> None:
        super().__init__(workspace.assembly, checks)
        layout = workspace.layout
        self.sizes, self.own = dict(layout.sizes), own
        self.layout_bytes = layout.total - layout.received
        self._workspace, self._driver, self._known = workspace, workspace.driver, known
        self._assembly: Assembly = workspace.assembly
        placed = {buffer: self._driver.address(array) for buffer, array in own.items()}
        key: Hashable = (layout, workspace.bases, *states.values(), *placed.items())
        first = known.get(key, lambda: Graphs({**workspace.addresses(), **placed, **states}))
        self._graphs = [first]  # and one more for each late dim that is bound
        self._addresses = ChainMap({}, first.addresses)  # Late buffers go into the first map.
        self._trips_left: dict[int, int] = {}  # of the counted loops that the host is driving

    def advance(self, at: int, single: bool) -> int:
        steps, stretches = self.schedule.steps, self._graphs[-1].stretches
        if isinstance(test := steps[at], JumpUnless):
            stop = at + 1 if self.read(test.condition, ()) else test.to
        else:
            if (found := stretches.get((at, single))) is None:
                found = stretches[at, single] = self._capture(at, single)
            graph, stop = found
            if graph is not None:
                self._driver.launch(graph)
            if single:
                self._driver.synchronize()
            if stop == at:  # It is a counted loop that does not fit into one graph.
                stop = self._next_trip(at)
        # Kernels go on after a failure, but the host must not act on what they then give.
        needs_host = stop < len(steps) and isinstance(steps[stop], (HostCall, JumpUnless))
        failed = needs_host and FAILED in self._assembly.written and self.read(FAILED, ())
        return FAILURE if failed else stop

    def _next_trip(self, start: int) -> int:
        loop = self.schedule.counted[start]
        if (left := self._trips_left.pop(start, None)) is None:
            left = dims.evaluate(loop.trips, self.sizes)
        if left <= 0:
            return loop.end
        self._trips_left[start] = left - 1
        return loop.body

    def _capture(self, start: int, single: bool) -> tuple[Any, int]:
        steps = self.schedule.steps
        if single and start in self.schedule.counted:
            return None, start
        if single and isinstance(jump := steps[start], Jump):
            return None, jump.to
        tasks, stop = self._tasks(start, start + 1 if single else len(steps), evaluator(self.sizes))
        if self._assembly.undo and stop < len(steps):
            mark = self._workspace.marks.ctypes.data + stop
            tasks.append(copy_task(mark, self._addresses[FAILED], 1))
        return self._graph(tasks), stop

    def _graph(self, tasks: list[Task]) -> Any:
        self._driver.load(task.call.text for task in tasks if isinstance(task.call, Launch))
        return self._driver.capture(overlapped(tasks)) if tasks else None

    def undo(self, ended: bool) -> None:
        """Put back the state that a failed run has written early. All its work must be done."""
        assembly, value = self._assembly, evaluator(self.sizes)
        stops = np.flatnonzero(self._workspace.marks != UNFINISHED)
        reached = len(assembly.steps) if ended else stops.max(initial=0)
        due = (step for step in assembly.undo if assembly.due_from(step) < reached)
        if graph := self._graph(
            [x for step in due for x in assembly.tasks(step, value, self._addresses)]
        ):
            self._driver.launch(graph)
            self._driver.synchronize()

    def _tasks(self, at: int, end: int, value: Evaluate) -> tuple[list[Task], int]:
        """The tasks of the steps from `at` to `end`, or to one that needs the host, and where."""
        tasks: list[Task] = []
        while at < end:
            if loop := self.schedule.counted.get(at):
                last, trips = loop.end - 1, value(loop.trips)
                body, stop = self._tasks(loop.body, last, value) if trips > 0 else ([], last)
                if stop != last or len(body) * trips > MOST_UNROLLED:
                    break
                tasks += body * trips
                at = loop.end
            elif isinstance(step := self.schedule.steps[at], Jump):
                at = step.to
            elif isinstance(step, (HostCall, JumpUnless)):
                break
            elif isinstance(step, Edge):
                tasks.append(self._workspace.transfer(step))
                at += 1
            else:
                tasks += self._assembly.tasks(step, value, self._addresses)
                at += 1
        return tasks, at

    # Memory

    def resize(self, name: str, needs: Mapping[Buffer, int]) -> int:
        counts = {buffer: size // buffer.dtype.itemsize for buffer, size in needs.items()}
        arrays = {b: allocate(self._driver, (count,), b.dtype) for b, count in counts.items()}
        placed = {buffer: self._driver.address(array) for buffer, array in arrays.items()}
        self.own.update(arrays)
        self._addresses.update(placed)
        del self._graphs[len(self.bound) :]
        key = (self._graphs[-1], name, self.sizes[name], *placed.values())
        self._graphs.append(self._known.get(key, lambda: Graphs(placed)))
        return sum(size for buffer, size in needs.items() if buffer in self.schedule.lifetimes)

    def view(self, buffer: Buffer, shape: Shape) -> DeviceArray:
        sizes = dims.evaluate_shape(shape, self.sizes)
        return self._driver.view(self._addresses[buffer], sizes, buffer.dtype)

    def read(self, buffer: Buffer, shape: Shape) -> Array:
        array = np.empty(dims.evaluate_shape(shape, self.sizes), buffer.dtype)
        if array.size:
            self._driver.download(array, self._addresses[buffer])
        return array

    def write(self, buffer: Buffer, shape: Shape, array: Array) -> None:
        self._driver.upload(self._addresses[buffer], np.asarray(array, order="C"))

    def apply(self, call: HostCall, key: int) -> None:
        """A kernel that is meant for the GPU gets its arrays where they are."""
        if not has_gpu_kernel(call.op):
            return super().apply(call, key)
        inputs, outputs = ([self.view(*x) for x in side] for side in (call.inputs, call.outputs))
        results = DeviceRun.on(self._driver, key, dict(self.sizes)).apply(call.op, inputs)
        for output, result in zip(outputs, results, strict=True):
            output[...] = result

    def start_collective(self, call: HostCall, *views: DeviceArray) -> None:
        start_collective(self._driver, call.op, *views)

    def finish_collectives(self) -> None:
        self._driver.finish_collectives()
