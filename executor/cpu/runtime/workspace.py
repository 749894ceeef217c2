"""Runs a schedule on the CPU, and holds the memory for that.

No kernel has an address or a named dim's size in its code. It reads those from *slots*, a table of
integers that the workspace fills. So a new batch size needs new slots, but no new code.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from ....compiler.ir.loops import Buffer, HostCall
from ....framework.errors import ShapeError
from ....framework.runtime.allocation import aligned_empty as allocate
from ....framework.runtime.allocation import require_memory
from ....framework.runtime.interpreter import check_requirements
from ....framework.types import dims
from ....framework.types.dims import Shape
from ....framework.types.dtypes import INT64, UINT8, Array
from ...distributed.ranks import ranks
from ...execution import Execution, LateChecks, Observer
from .driver import NEEDED_SCRATCH, REACHED, SCRATCH, SCRATCH_STRIDE, Team
from .loaded import Loaded, pool_for
from .sizing import FITS


class Workspace(Execution):
    """It serves one run at a time, and keeps its memory for the next."""

    def __init__(self, assembly: Loaded, team: Team, checks: LateChecks) -> None:
        super().__init__(assembly, checks)
        self.assembly, self.threads, self._team = assembly, team.size, team
        self.slots = assembly.first_slots()
        self.address: int = self.slots.ctypes.data
        self.fed_sizes: Mapping[str, int] | None = None  # that it is laid out for
        self._arrays: dict[Hashable, Array] = {}
        self._scratch = np.empty(0, UINT8)
        # One for the buffers that each late dim sizes, and under "" that of all the others.
        self._arenas: dict[str, Array] = {}
        self._late_homes: dict[Buffer, str] = {}
        self._lists = np.empty((3, 2 * assembly.most_buffers + 1), INT64)
        self._room = np.array([*(x.ctypes.data for x in self._lists), 0, 0], INT64)  # a `Room`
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

    def lay_out(self, sizes: Mapping[str, int]) -> int:
        """Check the feeds' sizes and work out what they decide. Gives the bytes of the arena."""
        self.fed_sizes, self.sizes, self.bound = None, dict(sizes), []
        self.slots[NEEDED_SCRATCH] = 0
        total = self._work_out(sizes)
        derived = self.assembly.sections.derived
        self.sizes.update(zip(derived, self.slots[list(derived.values())].tolist(), strict=True))
        return total

    def use(self, sizes: Mapping[str, int], other_bytes: int = 0) -> None:
        """Memory is taken only when it is written, so all that a run needs is asked for at once."""
        self.layout_bytes = self.lay_out(sizes)
        self._take_memory("", self.layout_bytes, other_bytes, "this run")
        self.fed_sizes = sizes

    def _work_out(self, given: Mapping[str, int]) -> int:
        assembly, slots = self.assembly, self.assembly.slots
        for name, size in given.items():
            if name in slots:
                self.slots[slots[name]] = size
        section, room = assembly.section_addresses[(*self.bound,)], self._room.ctypes.data
        if (verdict := assembly.runtime.work_out(section, self.address, room, self.threads)) >= 0:
            check_requirements([assembly.sections.conditions[verdict].op], self.sizes)
        if verdict != FITS:
            raise ShapeError("this run has a size that is too large: the limit is 2**63")
        return int(self._room[-1])

    def _take_memory(self, name: str, size: int, other_bytes: int, what: str) -> None:
        """An arena keeps the memory that it had, unless that is too small, or far too large."""
        arena, assembly = self._arenas.pop(name, None), self.assembly
        if arena is not None and not size <= len(arena) <= 8 * size + (64 << 20):
            arena = None
        require_memory(size * (arena is None) + other_bytes, what)
        arena = self._arenas[name] = allocate((size,), UINT8) if arena is None else arena
        section = assembly.section_addresses[(*self.bound,)]
        assembly.runtime.relocate(section, self.address, arena.ctypes.data)
        if len(self._scratch) < (needed := int(self.slots[NEEDED_SCRATCH]) * self.threads):
            self._scratch = allocate((needed,), UINT8)
            self.slots[[SCRATCH, SCRATCH_STRIDE]] = (
                self._scratch.ctypes.data,
                needed // self.threads,
            )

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
        total = self._work_out({name: self.sizes[name]})
        fetched = {x: size for x, size in needs.items() if x not in self.assembly.lifetimes}
        what = f"this run, in which {name} is {self.sizes[name]},"
        self._take_memory(name, total, sum(fetched.values()), what)
        self._late_homes |= dict.fromkeys(self.assembly.sections.buffers[(*self.bound,)], name)
        for buffer, size in fetched.items():
            self.attach(buffer, allocate((size,), UINT8).view(buffer.dtype))
        return total

    def view(self, buffer: Buffer, shape: Shape) -> Array:
        if not all(sizes := dims.evaluate_shape(shape, self.sizes)):
            return np.empty(sizes, buffer.dtype)
        if buffer not in self.assembly.lifetimes:
            return self._arrays[buffer].reshape(sizes)
        arena = self._arenas[self._late_homes.get(buffer, "")]
        offset = self.slots[self.assembly.slots[buffer]] - arena.ctypes.data
        return np.ndarray(sizes, buffer.dtype, arena.data, offset)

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
