"""The device memory of a plan, and the pinned memory through which its feeds and fetches go."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.loops import Buffer
from ....framework.types.dtypes import UINT8, Array
from ...arena import aligned, place_buffers
from ...schedule import Edge, bytes_of
from ..codegen.assembler import Assembly
from ..codegen.emitter import FAILED
from .calls import Task, copy_task
from .driver import Driver
from .storage import allocate, to_device

ALIGNMENT = 256  # cuBLAS picks its kernels by the alignment of addresses, up to this.
UNFINISHED = -1  # in a host's copy of the failure flag, until a graph overwrites it
UNSHARED = (
    1 << 20
)  # Smaller buffers share no bytes, which would keep small kernels from overlapping.


@dataclass(frozen=True, eq=False)
class Layout:
    """Where buffers lie in one block: feeds, the key, the failure flag, fetches, and the arena.

    So one copy takes in all up to the flag, which it clears, and one brings back all from it on.
    """

    sizes: Mapping[str, int]
    offsets: dict[Buffer, int]
    sent: int  # where the first copy ends
    received: int  # where the second ends
    total: int


def lay_out(assembly: Assembly, sizes: Mapping[str, int], staged: Collection[Buffer]) -> Layout:
    """`staged` are the inputs and outputs that pass through the host."""
    program, offsets = assembly.program, {}
    known = assembly.with_derived(sizes)

    def room_for(buffers: Iterable[Buffer]) -> dict[Buffer, int]:
        return {b: aligned(max(size, 1), ALIGNMENT) for b, size in bytes_of(buffers, known).items()}

    def append(buffers: Iterable[Buffer], end: int) -> int:
        for buffer, size in room_for(buffers).items():
            offsets[buffer], end = end, end + size
        return end

    sent = append([*(b for b in program.inputs if b in staged), program.key, FAILED], 0)
    received = append([b for b in program.outputs if b in staged], sent)
    rooms, always = room_for(assembly.lifetimes), (0, len(assembly.steps) + len(assembly.undo))
    lives = {b: always if size <= UNSHARED else assembly.lifetimes[b] for b, size in rooms.items()}
    placed, arena = place_buffers(lives, rooms)
    offsets.update((buffer, received + offset) for buffer, offset in placed.items())
    return Layout(known, offsets, sent, received, received + arena)


class Workspace:
    """It grows to fit the largest layout, and is arranged by the one that was last put to `use`."""

    layout: Layout

    def __init__(self, assembly: Assembly, driver: Driver) -> None:
        self.assembly, self.driver = assembly, driver
        used = dict.fromkeys(buffer for step in assembly.program.steps for buffer in step.buffers())
        self._literals = {b: to_device(driver, b.array) for b in used if b.array is not None}
        self._block, self._capacity = None, 0
        self._outbox = self._inbox = np.empty(0, UINT8)
        # A graph that ends early copies the failure flag to its position here, for the undo steps.
        self.marks = (driver.pinned(len(assembly.steps)) if assembly.undo else self._inbox).view(
            "b"
        )
        self.bases = (0, 0, 0)  # the addresses of the block, the outbox and the inbox

    def use(self, layout: Layout) -> None:
        self.layout = layout
        driver, returned = self.driver, layout.received - layout.offsets[FAILED]
        fits = len(self._outbox) >= layout.sent and len(self._inbox) >= returned
        if fits and self._capacity >= layout.total:
            return
        if self._capacity < layout.total:
            self._block, self._capacity = None, 0
            self._block, self._capacity = allocate(driver, (layout.total,), UINT8), layout.total
        self._outbox, self._inbox = (
            box if len(box) >= size else driver.pinned(size)
            for box, size in ((self._outbox, layout.sent), (self._inbox, returned))
        )
        self.bases = driver.address(self._block), self._outbox.ctypes.data, self._inbox.ctypes.data

    def addresses(self) -> dict[Buffer, int]:
        found = {buffer: self.bases[0] + offset for buffer, offset in self.layout.offsets.items()}
        return found | {b: self.driver.address(array) for b, array in self._literals.items()}

    def outgoing(self, buffer: Buffer, shape: tuple[int, ...]) -> Array:
        """Where the host puts what the first `transfer` takes to a buffer."""
        return np.ndarray(shape, buffer.dtype, self._outbox, self.layout.offsets[buffer])

    def incoming(self, buffer: Buffer, shape: tuple[int, ...]) -> Array:
        offset = self.layout.offsets[buffer] - self.layout.offsets[FAILED]
        return np.ndarray(shape, buffer.dtype, self._inbox, offset)

    def transfer(self, edge: Edge) -> Task:
        """The copy with which a run begins, or that with which it ends."""
        (block, outbox, inbox), flag = self.bases, self.layout.offsets[FAILED]
        if edge is Edge.BEGIN:
            return copy_task(block, outbox, self.layout.sent)
        return copy_task(inbox, block + flag, self.layout.received - flag)
