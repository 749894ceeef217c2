"""Counts the arithmetic that a step does, and the memory that it moves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...framework.types import dims
from ...framework.types.dims import Size
from .expr import Apply, Read, Reduction, walk
from .index import count_of
from .loops import Buffer, ClaimedKernel, Contraction, HostCall, Kernel, Kind, RowKernel, Store
from .sizes import typical


def work_of(step: Kernel | HostCall) -> tuple[Size, Size, Size]:
    """For one call: its operations, its bytes, and the elements of its largest buffer."""
    operations: Size = 0
    accesses: dict[Buffer, Size] = defaultdict(int)
    groups: list[tuple[Size, Sequence[Store]]] = []  # of stores, each with how often it runs
    if isinstance(step, RowKernel):
        groups = [(count_of({step.row, *s.variables}), s.stores) for s in step.sweeps]
    if isinstance(step, Contraction):
        groups = [(count_of([step.part, step.batch, step.row, step.column]), step.epilogue)]
        operations = 2 * count_of([step.batch, step.row, step.column]) * step.length
        accesses[step.a.source] += count_of([step.batch, step.row]) * step.length
        accesses[step.b] += count_of([step.batch, step.column, step.inner]) * step.microkernel.words
    if isinstance(step, ClaimedKernel):
        operations = step.template.operations
    for count, stores in groups:
        for store in stores:
            operations += count if store.combiner else 0
            accesses[store.buffer] += count
        nodes = list(walk(root for store in stores for root in store.roots))
        reduced = {x.var for x in nodes if isinstance(x, Reduction)}
        for x in nodes:
            if isinstance(x, Read):
                accesses[x.source] += count * count_of(reduced & x.variables)
            elif isinstance(x, (Apply, Reduction)) and x.dtype.kind == "f":
                operations += count * count_of(reduced & x.variables)
    used = {
        buffer: dims.minimum(buffer.size, accesses.get(buffer, buffer.size))
        for buffer in step.buffers()
        if buffer.kind is not Kind.SCRATCH
    }
    moved = sum(count * buffer.dtype.itemsize for buffer, count in used.items())
    return operations, moved, max(used.values(), key=typical, default=0)
