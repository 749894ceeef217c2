"""The schedule: a plan's steps as one numbered list, which is the same for every device.

The loop IR nests its branches and loops. Here they become tests and jumps, so that a position in
the list says all about how far a run has come. Each back end's `Assembly` is a schedule with code
for its kernels, and an `Execution` walks through it.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias, TypeVar

from ..compiler.ir.loops import Buffer, Control, HostCall, Kernel, Kind, LoopProgram, Step
from ..framework.types import dims
from ..framework.types.dims import Dim, Size

T = TypeVar("T")


class Edge(enum.Enum):
    """The first and the last entry. A back end may take its feeds in there, or count the step."""

    BEGIN = enum.auto()
    END = enum.auto()


@dataclass(frozen=True)
class Jump:
    to: int


@dataclass(frozen=True)
class JumpUnless:
    condition: Buffer
    to: int

    def buffers(self) -> Iterable[Buffer]:
        return [self.condition]


@dataclass(frozen=True)
class CountedLoop:
    """A loop whose trips follow from sizes alone. A back end may count them and skip its test."""

    trips: Size
    body: int
    end: int  # the position after the jump back


Entry: TypeAlias = Kernel | HostCall | Jump | JumpUnless | Edge


class Schedule:
    def __init__(self, program: LoopProgram) -> None:
        self.program = program
        self.steps: list[Entry] = [Edge.BEGIN]
        self.counted: dict[int, CountedLoop] = {}  # by the position at which each starts
        self._add(program.steps)
        self.steps.append(Edge.END)
        self.lifetimes = lifetimes([*self.steps, *program.undo])
        for buffer in program.kept:
            self.lifetimes.pop(buffer, None)
        # The late dims: those that get their sizes from a step, in the middle of a run.
        self._late = {x.op.binds for x in self.steps if isinstance(x, HostCall) and x.op.binds}

    def _add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Control):
                self._add_control(step)
            else:
                self.steps.append(self.prepared(step))

    def prepared(self, step: Kernel | HostCall) -> Kernel | HostCall:
        """A back end's last chance to change a step, before its buffers get their lifetimes."""
        return step

    def _add_control(self, step: Control) -> None:
        steps, start = self.steps, len(self.steps)
        self._add(step.first if step.repeats else ())
        test = len(steps)
        steps.append(Jump(start))  # Its place is held until its destination is known.
        self._add(step.second if step.repeats else step.first)
        steps.append(Jump(start))
        steps[test] = JumpUnless(step.condition, end := len(steps))
        if not step.repeats:
            self._add(step.second)
            steps[end - 1] = Jump(len(steps))
        elif step.trips is not None:
            self.counted[start] = CountedLoop(step.trips, test + 1, end)

    def due_from(self, undo: Step) -> int:
        """The position of the step that writes its log. From there on, a failure needs it."""
        return max(self.lifetimes[x][0] for x in undo.buffers() if x in self.lifetimes)

    def with_derived(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """`sizes`, and those of the compiler's own dims that follow from them."""
        known = dict(sizes)
        for name, size in self.program.derived.items():
            if (count := value_of(size, known)) is not None:
                known[name] = count
        return known

    def by_late_dim(self, items: Iterable[tuple[T, Iterable[str]]]) -> dict[str, list[T]]:
        """Given items with the dims that each needs, those that depend on each late dim.

        With such a table, binding a dim takes no longer in a program that binds many others.
        """
        found: dict[str, list[T]] = defaultdict(list)
        for item, symbols in items if self._late else ():
            for name in self.late_sources(symbols):
                found[name].append(item)
        return found

    def late_sources(self, symbols: Iterable[str]) -> set[str]:
        if not self._late:
            return set()
        found = self._late.intersection(symbols)
        for size in map(self.program.derived.get, symbols):
            found |= self.late_sources(size.symbols) if isinstance(size, Dim) else set()
        return found

    @cached_property
    def late_derived(self) -> dict[str, list[str]]:
        return self.by_late_dim((name, [name]) for name in self.program.derived)

    @cached_property
    def late_buffers(self) -> dict[str, list[Buffer]]:
        buffers = (*self.lifetimes, *self.program.outputs)
        return self.by_late_dim((buffer, dims.symbols_of([buffer.size])) for buffer in buffers)


def value_of(size: Size, sizes: Mapping[str, int]) -> int | None:
    """None if it needs a dim that `sizes` lacks."""
    if isinstance(size, int):
        return size
    if not size.symbols <= sizes.keys():
        return None
    return _evaluated(size, *[(name, sizes[name]) for name in size.symbols])


def bytes_of(buffers: Iterable[Buffer], sizes: Mapping[str, int]) -> dict[Buffer, int]:
    """How large each is, leaving out those that need a dim which `sizes` lacks."""
    counts = ((buffer, value_of(buffer.size, sizes)) for buffer in buffers)
    # A count is negative only in a branch that is not taken, or in a run that will be refused.
    return {buffer: max(n, 0) * buffer.dtype.itemsize for buffer, n in counts if n is not None}


@lru_cache(maxsize=4096)  # A loop that binds a dim tends to meet the same few sizes again.
def _evaluated(size: Dim, *sizes: tuple[str, int]) -> int:
    return dims.evaluate(size, dict(sizes))


def lifetimes(steps: Sequence[Entry | Step]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last position that need each temporary buffer."""
    named = (() if isinstance(step, (Jump, Edge)) else step.buffers() for step in steps)
    used = [[b for b in buffers if b.kind is Kind.TEMPORARY] for buffers in named]
    found: dict[Buffer, tuple[int, int]] = {}
    for at, buffers in enumerate(used):
        found.update((buffer, (found.get(buffer, (at, at))[0], at)) for buffer in buffers)
    loops = ((x.to, at) for at, x in enumerate(steps) if isinstance(x, Jump) and x.to < at)
    for start, end in loops:  # What a loop shares with the outside lives through all its trips.
        for buffer in (buffer for buffers in used[start:end] for buffer in buffers):
            born, dies = found[buffer]
            if born < start or dies > end:
                found[buffer] = min(born, start), max(dies, end)
    return found
