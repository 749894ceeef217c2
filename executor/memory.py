"""Holds the arena of each run to an executor's `memory_limit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ..compiler.ir.loops import LoopProgram, Step
from ..compiler.ir.sizes import Classes
from ..compiler.memory.limit import Fitting
from ..compiler.target import Budget
from ..compiler.transforms.chunks import with_scans_in_chunks
from ..framework import Program
from ..framework.errors import DeviceError
from ..framework.runtime.scope import Scope
from ..framework.types.dtypes import Array
from .arena import place_buffers
from .plan import Plan
from .schedule import Schedule, bytes_of, value_of
from .variants import Variants


class _TooLarge(DeviceError):
    """One way of fitting a run has failed. Users see it only if a run has to be made again."""

    def __init__(self, least: int) -> None:
        super().__init__(
            "a tuned kernel cannot take this run's values, such as an infinity, and the plain one "
            f"needs a memory_limit of at least {least} bytes"
        )
        self.least = least


def fitted(loops: LoopProgram, budget: Budget) -> LoopProgram:
    """The program with the repeats that it needs."""
    sizes = Schedule(loops).with_derived(dict(budget.sizes))

    def measure(steps: tuple[Step, ...]) -> int:
        lives = Schedule(replace(loops, steps=steps)).lifetimes
        return place_buffers(lives, bytes_of(lives, sizes))[1]

    fitting = Fitting(loops.steps, loops.pinned(), partial(value_of, sizes=sizes), measure)
    steps, size = fitting.within(budget.aim)
    if size > budget.aim:
        raise _TooLarge(size)
    return replace(loops, steps=steps, memory_limit=budget.limit)


class Limited(Variants):
    """Compiles again for each run that its variants so far would not fit."""

    def __init__(self, limit: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._limit = limit

    @cached_property
    def _in_chunks(self) -> Program | None:
        return with_scans_in_chunks(self.program, self.ops, self.fetches)

    def _variant(self, classes: Classes, sizes: Mapping[str, int]) -> Plan:
        """Repeats change no bit, so any plan that fits will do. Chunks do, so they come last."""
        try:
            return self._fitting(self.program, classes, sizes)
        except _TooLarge as error:
            least = error.least
        try:
            if self._in_chunks:
                return self._fitting(self._in_chunks, classes, sizes)
        except _TooLarge as error:
            least = min(least, error.least)
        raise DeviceError(
            f"this run needs at least {least} bytes ({least / 2**20:,.1f} MiB) for its temporary "
            f"values, even if it recomputes some, but memory_limit is {self._limit}; "
            "raise the limit, or use a smaller batch"
        )

    def _fitting(self, program: Program, classes: Classes, sizes: Mapping[str, int]) -> Plan:
        key, spare = (classes, program is self.program), 0
        plan = self.compiled.find(key)
        while plan is None or plan.arena_bytes(sizes) > self._limit:
            budget = Budget(self._limit, self._limit - spare, tuple(sorted(sizes.items())))
            try:
                plan = self._compile(classes, program, budget)
            except _TooLarge as error:
                raise _TooLarge(error.least + spare) from None
            # A device may lay the arena out less tightly than the compiler has reckoned.
            spare += max(plan.arena_bytes(sizes) - self._limit, spare)
            self._chosen = {}
        return self.compiled.put(key, plan)

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        plan = self._chosen_for(feed)
        plan.program.runs = self.program.runs  # The clone in chunks draws as the program would.
        results = plan.run(feed, scope)
        self.program.runs = plan.program.runs
        return results
