"""The memory of one run of an assembled plan, and the slots that tell kernels where it is."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.loops import Buffer, Kind
from ....framework.errors import ShapeError
from ....framework.runtime.allocation import aligned_empty as allocate
from ....framework.runtime.allocation import require_memory
from ....framework.types import dims
from ....framework.types.dims import Dim, Shape, Size
from ....framework.types.dtypes import INT64, UINT8, Array
from ...arena import aligned, place_buffers, resized_by, with_derived
from ..codegen.assembler import Assembly
from ..codegen.contraction import Tiling
from .driver import FIRST_FREE_SLOT, SCRATCH, SCRATCH_STRIDE


@dataclass(frozen=True)
class Layout:
    """All that follows from the sizes of the dims. It costs no compiling."""

    sizes: Mapping[str, int]
    numbers: dict[int, int]  # by slot
    offsets: dict[Buffer, int]  # in the arena
    arena_bytes: int
    scratch_bytes: int


def lay_out(
    assembly: Assembly, sizes: Mapping[str, int], threads: int, arena: bool = True
) -> Layout:
    """Work out what `sizes` decide, leaving out what depends on a dim that the run will bind."""
    known = with_derived(assembly.program.derived, sizes)
    values: dict[Size, Size] = {}

    def value(size: Size) -> Size:
        if size not in values:
            values[size] = dims.substitute(size, known)
        return values[size]

    numbers: dict[Hashable, Size] = dict(assembly.routines.items())
    for key in assembly.slots:
        if isinstance(key, (int, Dim)):
            numbers[key] = value(key)
        elif isinstance(key, tuple) and key not in numbers and key[0].symbols <= known.keys():
            tiling: Tiling = key[0]
            numbers |= {(tiling, name): n for name, n in tiling.numbers(known, threads).items()}
    scratch_bytes = 0
    for buffers in assembly.buffers.values():
        used: Size = 0
        for buffer in (b for b in buffers if b.kind is Kind.SCRATCH):
            numbers[buffer] = used
            size = value(buffer.size)
            used += aligned(size * buffer.dtype.itemsize) if isinstance(size, int) else size
        scratch_bytes = max(scratch_bytes, used if isinstance(used, int) else 0)
    held = {b: value(b.size) for b in assembly.lifetimes if b in assembly.slots and arena}
    offsets, total = place_buffers(
        assembly.lifetimes, {b: n * b.dtype.itemsize for b, n in held.items() if isinstance(n, int)}
    )
    slots = {
        assembly.slots[k]: n
        for k, n in numbers.items()
        if isinstance(n, int) and k in assembly.slots
    }
    return Layout(known, slots, offsets, total, scratch_bytes)


class Workspace:
    def __init__(self, assembly: Assembly, threads: int) -> None:
        self.assembly, self._threads = assembly, threads
        self.slots = np.zeros(FIRST_FREE_SLOT + len(assembly.slots), INT64)
        self.address: int = self.slots.ctypes.data
        self.layout: Layout | None = None
        self.sizes: dict[str, int] = {}  # with those that the run has bound so far
        self._arrays: dict[Hashable, Array] = {}
        self._arena = self._scratch = np.empty(0, UINT8)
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
        if not layout.arena_bytes <= len(self._arena) <= 8 * layout.arena_bytes + (64 << 20):
            self._arena = np.empty(0, UINT8)
        require_memory(max(layout.arena_bytes - len(self._arena), 0) + other_bytes, "this run")
        if len(self._arena) < layout.arena_bytes:
            self._arena = allocate((layout.arena_bytes,), UINT8)
        start = self._arena.ctypes.data
        for buffer, offset in layout.offsets.items():
            self.slots[self.assembly.slots[buffer]] = start + offset
        self._fill(layout)
        self.layout, self.sizes = layout, dict(layout.sizes)

    def _fill(self, layout: Layout) -> None:
        if len(self._scratch) < layout.scratch_bytes * self._threads:
            self._scratch = allocate((layout.scratch_bytes * self._threads,), UINT8)
            self.slots[SCRATCH] = self._scratch.ctypes.data
            self.slots[SCRATCH_STRIDE] = layout.scratch_bytes
        if (largest := max(map(abs, layout.numbers.values()), default=0)) >= 2**63:
            raise ShapeError(f"this run has a size of {largest:,}, and the limit is 2**63")
        self.slots[list(layout.numbers)] = list(layout.numbers.values())

    def forget_bound_dims(self) -> None:
        assert self.layout is not None
        self.sizes = dict(self.layout.sizes)

    def bind(self, name: str, size: int, stale: Set[str]) -> None:
        """Give a dim its size during a run. Buffers that depend on it get memory of their own."""
        if self.sizes.get(name) == size:
            return
        assert self.layout is not None
        self.sizes = {n: value for n, value in self.sizes.items() if n not in stale} | {name: size}
        layout = lay_out(self.assembly, self.sizes, self._threads, arena=False)
        self._fill(layout)
        program = self.assembly.program
        buffers = (*self.assembly.lifetimes, *program.outputs)
        counts = resized_by(name, buffers, program.derived, layout.sizes)
        needed = sum(count * buffer.dtype.itemsize for buffer, count in counts.items())
        require_memory(needed, f"this run, in which {name} is {size},")
        for buffer, count in counts.items():
            self.attach(buffer, allocate((count,), buffer.dtype))

    def view(self, buffer: Buffer, shape: Shape) -> Array:
        assert self.layout is not None
        sizes = dims.evaluate_shape(shape, self.sizes)
        if buffer in self.layout.offsets:
            return np.ndarray(sizes, buffer.dtype, self._arena.data, self.layout.offsets[buffer])
        return self._arrays[buffer].reshape(sizes) if all(sizes) else np.empty(sizes, buffer.dtype)
