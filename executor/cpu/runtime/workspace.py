"""Runs a schedule on the CPU, and holds the memory for that.

No kernel has an address or a named dim's size in its code. It reads those from *slots*, a table of
integers that the workspace fills. So a new batch size needs a new `Layout`, but no new code.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.loops import Buffer, HostCall
from ....framework.errors import ShapeError
from ....framework.runtime.allocation import aligned_empty as allocate
from ....framework.runtime.allocation import require_memory
from ....framework.types import dims
from ....framework.types.dims import Shape
from ....framework.types.dtypes import INT64, UINT8, Array
from ...arena import place_buffers
from ...distributed.ranks import ranks
from ...execution import Execution, LateChecks, Observer
from ...schedule import bytes_of
from ..codegen.assembler import Assembly
from .driver import FIRST_FREE_SLOT, REACHED, SCRATCH, SCRATCH_STRIDE, Team, pool_for


@dataclass(frozen=True)
class Layout:
    """All that follows from the sizes of the dims. It costs no compiling."""

    sizes: Mapping[str, int]
    numbers: dict[int, int]  # by slot
    offsets: dict[Buffer, int]  # in the arena
    arena_bytes: int


def lay_out(assembly: Assembly, sizes: Mapping[str, int], threads: int) -> Layout:
    """Work out what `sizes` decide, leaving out what depends on a dim that the run will bind."""
    known, slots = assembly.with_derived(sizes), assembly.slots
    numbers = assembly.numbers(assembly.formulas, known, threads)
    placed = bytes_of(filter(slots.__contains__, assembly.lifetimes), known)
    return Layout(known, numbers, *place_buffers(assembly.lifetimes, placed))


class Workspace(Execution):
    """It serves one run at a time, and keeps its memory for the next."""

    def __init__(self, assembly: Assembly, team: Team, checks: LateChecks) -> None:
        super().__init__(assembly, checks)
        self.assembly, self.threads, self._team = assembly, team.size, team
        self.slots = np.zeros(FIRST_FREE_SLOT + len(assembly.slots), INT64)
        self.address: int = self.slots.ctypes.data
        self.layout: Layout | None = None
        self._arrays: dict[Hashable, Array] = {}
        self._scratch = np.empty(0, UINT8)
        # One for the buffers that each late dim sizes, and under "" that of all the others.
        self._arenas: dict[str, Array] = {}
        for key in assembly.slots:
            if isinstance(key, Buffer) and key.array is not None:
                self.attach(key, key.array)

    def attach(self, key: Hashable, array: Array) -> None:
        """Make a contiguous array the memory of a buffer."""
        self._arrays[key] = array
        if key in self.assembly.slots:
            self.slots[self.assembly.slots[key]] = array.ctypes.data

    def detach(self, buffer: Buffer) -> Array:
        return self._arrays.pop(buffer)

    def use(self, layout: Layout, other_bytes: int = 0) -> None:
        """Memory is taken only when it is written, so all that a run needs is asked for at once."""
        self.layout = None
        start = self._arena("", layout.arena_bytes, other_bytes, "this run").ctypes.data
        for buffer, offset in layout.offsets.items():
            self.slots[self.assembly.slots[buffer]] = start + offset
        self._fill(layout.numbers)
        self.layout, self.sizes, self.bound = layout, dict(layout.sizes), []
        self.layout_bytes = layout.arena_bytes

    def _arena(self, name: str, size: int, other_bytes: int, what: str) -> Array:
        """The memory that it had, unless that is too small, or far too large."""
        arena = self._arenas.pop(name, None)
        if arena is not None and not size <= len(arena) <= 8 * size + (64 << 20):
            arena = None
        require_memory(size * (arena is None) + other_bytes, what)
        return self._arenas.setdefault(name, allocate((size,), UINT8) if arena is None else arena)

    def _fill(self, numbers: Mapping[int, int]) -> None:
        if (largest := max(map(abs, numbers.values()))) >= 2**63:
            raise ShapeError(f"this run has a size of {largest:,}, and the limit is 2**63")
        if len(self._scratch) < (needed := numbers[SCRATCH_STRIDE] * self.threads):
            self._scratch = allocate((needed,), UINT8)
            self.slots[SCRATCH] = self._scratch.ctypes.data
        self.slots[list(numbers)] = list(numbers.values())
        self.slots[SCRATCH_STRIDE] = len(self._scratch) // self.threads

    def run(self, observer: Observer | None = None) -> bool:
        try:
            return super().run(observer)
        finally:
            if (
                self.assembly.undo
                and (reached := self.slots[REACHED]) < len(self.schedule.steps) - 1
            ):
                self._undo(reached)

    def _undo(self, reached: int) -> None:
        """Put back the state that an unfinished run has written early, in one native call."""
        due = (at for at, position in self.assembly.undo.items() if position <= reached)
        if (first := next(due, None)) is not None:
            Workspace.advance(self, first, single=False)

    def advance(self, at: int, single: bool) -> int:
        assembly, pool = self.assembly, pool_for(self.assembly.runtime, self._team)
        return assembly.runtime.drive(assembly.address, at, self.address, pool, single)

    def resize(self, name: str, needs: Mapping[Buffer, int]) -> int:
        assembly = self.assembly
        self._fill(assembly.numbers(assembly.late_formulas[name], self.sizes, self.threads))
        shared = {buffer: size for buffer, size in needs.items() if buffer in assembly.lifetimes}
        offsets, total = place_buffers(assembly.lifetimes, shared)
        what = f"this run, in which {name} is {self.sizes[name]},"
        arena = self._arena(name, total, sum(needs.values()) - sum(shared.values()), what)
        for buffer, size in needs.items():
            memory = (
                arena[offsets[buffer] :][:size] if buffer in shared else allocate((size,), UINT8)
            )
            self.attach(buffer, memory.view(buffer.dtype))
        return total

    def view(self, buffer: Buffer, shape: Shape) -> Array:
        assert self.layout is not None
        sizes = dims.evaluate_shape(shape, self.sizes)
        if buffer in self.layout.offsets:
            return np.ndarray(
                sizes, buffer.dtype, self._arenas[""].data, self.layout.offsets[buffer]
            )
        return self._arrays[buffer].reshape(sizes) if all(sizes) else np.empty(sizes, buffer.dtype)

    def read(self, buffer: Buffer, shape: Shape) -> Array:
        array = self.view(buffer, shape).view()
        array.flags.writeable = False
        return array

    def write(self, buffer: Buffer, shape: Shape, array: Array) -> None:
        self.view(buffer, shape)[...] = array

    def start_collective(self, call: HostCall, *views: Array) -> None:
        (ranks().start if call.overlaps else ranks().exchange)(call.op, *views)

    def finish_collectives(self) -> None:
        ranks().wait()
