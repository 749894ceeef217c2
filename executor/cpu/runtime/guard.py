"""The debug mode of OPGRAPH_DEBUG_MEMORY: it catches a kernel's stray reads and writes.

Each kernel runs twice, on copies of its buffers. Guard bands round each copy hold poison, and so
does every element that nothing has written yet. A stray write spoils a band. The second time the
poison is another, so a stray read changes a result.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....compiler.ir.loops import Buffer, HostCall, Kind
from ....compiler.ir.text import format_origins
from ....framework.errors import RunError
from ....framework.types import dims
from ....framework.types.dtypes import UINT8, Array
from ...arena import aligned
from ...execution import Observer
from ...schedule import Entry
from .driver import REACHED, SCRATCH, Team
from .loaded import pool_for
from .workspace import Workspace, allocate

SHORTEST_BAND, LONGEST_BAND = 1 << 10, 1 << 16  # in bytes. Between these, as long as its buffer.
# The bytes of the first time and of the second. All bits set is NaN, -1 or True. The two kinds of
# poison differ, so that one copied over the other shows.
_POISON = {"band": (0x00, 0xFF), "blank": (0xFF, 0x40)}
_READ_ONLY = (Kind.INPUT, Kind.LITERAL, Kind.KEY)
_BLANK_AT_FIRST = (Kind.TEMPORARY, Kind.SCRATCH, Kind.OUTPUT)
_STRAY_READS = {"band": "reads outside", "blank": "reads an element that nothing has written of"}


def is_guarded() -> bool:
    return os.environ.get("OPGRAPH_DEBUG_MEMORY", "") not in ("", "0")


@dataclass(eq=False)
class _Watched:
    """A buffer's elements, as unsigned integers, and which of them hold no value yet."""

    buffer: Buffer
    elements: Array
    blank: Array

    def __str__(self) -> str:
        buffer = self.buffer
        return f"{buffer.kind.value} buffer {buffer.name} {buffer.dtype}[{len(self.elements)}]"


@dataclass(frozen=True)
class _Trial:
    """What one run of a kernel gave: the next instruction, and all but its scratch."""

    following: int
    results: dict[_Watched, Array]
    switched: Collection[tuple[_Watched, str]]

    def poison(self, memory: _Watched, kind: str) -> int:
        return _POISON[kind][(memory, kind) in self.switched]

    def untouched(self, memory: _Watched) -> Array:
        ones = np.iinfo(memory.elements.dtype).max // 0xFF
        return memory.blank & (self.results[memory] == self.poison(memory, "blank") * ones)

    def agrees(self, other: _Trial) -> bool:
        return self.following == other.following and all(
            np.all((found == other.results[x]) | (self.untouched(x) & other.untouched(x)))
            for x, found in self.results.items()
        )


class GuardedWorkspace(Workspace):
    """Takes one step at a time, on one thread."""

    @cached_property
    def _held(self) -> dict[Buffer, _Watched]:
        return {}

    def run(self, observer: Observer | None = None) -> bool:
        self._held = {}
        if succeeded := super().run(observer):
            self._require_written(self.assembly.program.outputs, "a fetch")
        return succeeded

    def _drive(self, at: int) -> int:
        runtime = self.assembly.runtime
        pool = pool_for(runtime, Team())
        return runtime.drive(self.assembly.address, at, self.address, pool, True)

    def advance(self, at: int, single: bool) -> int:
        if at not in self.assembly.buffers:
            return self._drive(at)
        for buffer in self.assembly.buffers[at]:  # If two overlap, both are blank after this.
            self._memory(buffer)
        memories = [self._memory(buffer) for buffer in self.assembly.buffers[at]]
        poisons = [(memory, kind) for memory in memories for kind in _POISON]
        first, second = self._try(at, memories, ()), self._try(at, memories, set(poisons))
        if not first.agrees(second):
            for count, (memory, kind) in enumerate(poisons, 1):
                if not first.agrees(self._try(at, memories, poisons[:count])):
                    raise _fault(self.assembly.steps[at], _STRAY_READS[kind], memory)
        for memory, found in first.results.items():
            if memory.buffer.kind not in _READ_ONLY:
                memory.elements[:] = found
                memory.blank = first.untouched(memory) & second.untouched(memory)
            elif np.any(found != memory.elements):
                raise _fault(self.assembly.steps[at], "writes to the read-only", memory)
        self.slots[REACHED] = at
        return first.following

    def call_host(self, call: HostCall) -> None:
        self._require_written((buffer for buffer, _ in call.inputs), call.op.type)
        for buffer, _ in call.outputs:
            self._memory(buffer).blank[:] = False
        super().call_host(call)

    def _require_written(self, buffers: Iterable[Buffer], reader: str) -> None:
        for memory in map(self._memory, buffers):
            if memory.blank.any():
                where = f"element {np.argmax(memory.blank)} of {memory}"
                raise RunError(f"{reader} reads {where}, which nothing has written{_ADVICE}")

    def _memory(self, buffer: Buffer) -> _Watched:
        """A temporary loses its values when another takes its place in the arena."""
        kind = np.dtype(f"u{buffer.dtype.itemsize}")
        count = max(dims.evaluate(buffer.size, self.sizes), 0)
        if buffer.kind is Kind.SCRATCH or not count or buffer not in self.assembly.slots:
            return _Watched(buffer, np.empty(count, kind), np.ones(count, bool))
        address = int(self.slots[self.assembly.slots[buffer]])
        known = self._held.get(buffer)
        if known and (known.elements.ctypes.data, len(known.elements)) == (address, count):
            return known
        held = (ctypes.c_char * (count * kind.itemsize)).from_address(address)
        raw, program = np.frombuffer(memoryview(held), kind), self.assembly.program
        from_setup = program.setup is not None and buffer in program.kept
        blank = np.full(count, buffer.kind in _BLANK_AT_FIRST and not from_setup)
        if buffer.kind is Kind.TEMPORARY:
            apart = (x for x in self._held.values() if not np.may_share_memory(x.elements, raw))
            self._held = {x.buffer: x for x in apart}
        self._held[buffer] = _Watched(buffer, raw, blank)
        return self._held[buffer]

    def _try(
        self, at: int, memories: list[_Watched], switched: Collection[tuple[_Watched, str]]
    ) -> _Trial:
        trial, slots = _Trial(0, {}, switched), self.slots
        kept, bands = slots.copy(), {}
        try:
            for x in memories:
                band = aligned(min(max(x.elements.nbytes, SHORTEST_BAND), LONGEST_BAND))
                raw = allocate((x.elements.nbytes + 2 * band,), UINT8)
                bands[x], copy = (raw[:band], raw[-band:]), raw[band:-band].view(x.elements.dtype)
                raw[:], raw[band:-band] = trial.poison(x, "band"), trial.poison(x, "blank")
                start = slots[SCRATCH] if x.buffer.kind is Kind.SCRATCH else 0
                slots[self.assembly.slots[x.buffer]] = raw.ctypes.data + band - start
                if x.buffer.kind is not Kind.SCRATCH:
                    np.copyto(copy, x.elements, where=~x.blank)
                    trial.results[x] = copy
            following = self._drive(at)
        finally:
            slots[:] = kept
        for x, pair in bands.items():
            for side, band in zip(("before the start of", "past the end of"), pair, strict=True):
                if np.any(band != trial.poison(x, "band")):
                    raise _fault(self.assembly.steps[at], f"writes {side}", x)
        return _Trial(following, trial.results, switched)


_ADVICE = "; that is a fault of the compiler, which Executor(compile=False) avoids"


def _fault(kernel: Entry, deed: str, memory: _Watched) -> RunError:
    made_for = format_origins(getattr(kernel, "origins", ()))
    return RunError(f"the kernel for {made_for} {deed} {memory}{_ADVICE}")
