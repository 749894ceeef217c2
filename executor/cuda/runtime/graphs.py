"""Cuts a plan's steps into stretches that need no word from the host, each one CUDA graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ....compiler.ir.loops import Buffer, Control, HostCall, Step
from ..codegen.assembler import Assembly, evaluator
from .calls import Launch, Task, overlapped
from .driver import Driver

MOST_UNROLLED = 4096  # calls of a loop whose trips all go into the graph around it


class Replay:
    """The graphs for one set of sizes and addresses. Each is captured when it is first reached."""

    def __init__(
        self,
        assembly: Assembly,
        driver: Driver,
        sizes: Mapping[str, int],
        addresses: Mapping[Buffer, int],
        ends: tuple[Task, Task],
        tf32: bool,
    ) -> None:
        self.addresses, self.value = addresses, evaluator(sizes)
        self._assembly, self._driver, self._ends, self._tf32 = assembly, driver, ends, tf32
        self._stretches: dict[tuple[tuple[Step, ...], int], tuple[Any, int]] = {}

    def launch(self, steps: tuple[Step, ...], start: int) -> int:
        """Launch the steps from `start` up to the first that needs the host, and say which."""
        if (found := self._stretches.get((steps, start))) is None:
            found = self._stretches[steps, start] = self._capture(steps, start)
        graph, stop = found
        if graph is not None:
            self._driver.launch(graph)
        return stop

    def _capture(self, steps: tuple[Step, ...], start: int) -> tuple[Any, int]:
        outermost = steps is self._assembly.steps
        tasks, stop = [self._ends[0]] * (outermost and start == 0), start
        while stop < len(steps) and (found := self._tasks([steps[stop]])) is not None:
            tasks += found
            stop += 1
        tasks += [self._ends[1]] * (outermost and stop == len(steps))
        self._driver.load(task.call.text for task in tasks if isinstance(task.call, Launch))
        return self._driver.capture(overlapped(tasks)) if tasks else None, stop

    def _tasks(self, steps: Sequence[Step]) -> list[Task] | None:
        """None if they need the host."""
        tasks: list[Task] = []
        for step in steps:
            if isinstance(step, HostCall):
                return None
            if not isinstance(step, Control):
                tasks += self._assembly.tasks(step, self.value, self.addresses, self._tf32)
            elif step.trips is None:
                return None
            elif trips := self.value(step.trips):  # Its test is all that `first` computes.
                body = self._tasks(step.second)
                if body is None or len(body) * trips > MOST_UNROLLED:
                    return None
                tasks += body * trips
        return tasks
