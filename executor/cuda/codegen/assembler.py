"""Assembles the loop IR into CUDA kernels for all sizes, and into calls for the sizes of a run."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ....compiler.ir.index import Index, Var
from ....compiler.ir.loops import (
    Buffer,
    ClaimedKernel,
    Contraction,
    HostCall,
    Kernel,
    Kind,
    LoopProgram,
    RowKernel,
    Sort,
)
from ....compiler.target import Target
from ....framework.types import dims
from ....framework.types.dims import Size
from ...schedule import Schedule
from ..runtime.calls import Call, Clear, Extent, Gemm, Launch, Matrices, Task
from .emitter import LARGEST_NARROW, Emitter, Source
from .neural import CudnnCall, Evaluate, Placed
from .rows import row_source
from .sorting import FIRST_RUN, sort_passes, spares_of
from .teams import with_fitting_scratch

MOST_MATRICES = 65535  # in one call of cuBLASLt


class Assembly(Schedule):
    def __init__(self, program: LoopProgram, target: Target, tf32: bool = False) -> None:
        self._target, self._tf32 = target, tf32
        super().__init__(program)
        self.undo = [x for x in program.undo if isinstance(x, RowKernel)]
        kernels = [x for x in (*self.steps, *self.undo) if isinstance(x, Kernel)]
        stores = (
            x for k in kernels if isinstance(k, RowKernel) for s in k.sweeps for x in s.stores
        )
        early = {buffer for step in self.undo for buffer in step.buffers()}
        late = frozenset(x for x in program.inputs if x.kind is Kind.STATE and x not in early)
        self._gated = late if any(store.can_fail for store in stores) else frozenset()
        self.sources: dict[Kernel, Source] = {
            step: source for step in kernels if (source := self._source(step))
        }
        self._spares = {x: spares_of(x) for x in kernels if isinstance(x, Sort)}
        for sort, spares in self._spares.items():
            self.lifetimes |= dict.fromkeys(spares, self.lifetimes[sort.keys])
        self.written = frozenset().union(*(source.written for source in self.sources.values()))

    def prepared(self, step: Kernel | HostCall) -> Kernel | HostCall:
        return with_fitting_scratch(step, self._target) if isinstance(step, RowKernel) else step

    def _source(self, kernel: Kernel) -> Source | None:
        if isinstance(kernel, RowKernel):
            return row_source(kernel, self._gated)
        if isinstance(kernel, ClaimedKernel) and not isinstance(kernel.template, CudnnCall):
            return kernel.template.emit(Emitter(), kernel)
        return None

    def sources_of(self, kernel: Kernel, value: Evaluate | None = None) -> list[Source]:
        """What it launches. Without sizes, a sort has one pass of each kind."""
        if isinstance(kernel, Sort):
            shape = (value(kernel.rows), value(kernel.length)) if value else (1, 2 * FIRST_RUN)
            return sort_passes(kernel, self._spares[kernel], *shape)
        return [self.sources[kernel]] if kernel in self.sources else []

    def tasks(self, kernel: Kernel, value: Evaluate, addresses: Mapping[Buffer, int]) -> list[Task]:
        """What runs a kernel: nothing, if it has no elements."""

        def task(call: Call, used: Iterable[Buffer | Size], written: Iterable[Buffer]) -> Task:
            return Task(call, extents(used), extents(written))

        def extents(keys: Iterable[Buffer | Size]) -> list[Extent]:
            buffers = (x for x in keys if isinstance(x, Buffer) and x.kind is not Kind.SCRATCH)
            return [
                (addresses[x], addresses[x] + value(x.size) * x.dtype.itemsize) for x in buffers
            ]

        placed = Placed(value, addresses, self._tf32)
        if isinstance(kernel, Contraction):
            result = kernel.epilogue[0].buffer
            return [task(x, kernel.buffers(), [result]) for x in _product(kernel, placed)]
        if isinstance(kernel, ClaimedKernel) and isinstance(kernel.template, CudnnCall):
            results = [x.source for x in kernel.results.values()]
            return [
                task(x, kernel.buffers(), results) for x in kernel.template.emit(placed, kernel)
            ]
        tasks = []
        for source in (x for x in self.sources_of(kernel, value) if value(x.blocks) > 0):
            given = [addresses[x] if isinstance(x, Buffer) else value(x) for x in source.arguments]
            text = source.text(is_wide(source, value))
            call = Launch(text, value(source.blocks), source.threads, tuple(given))
            tasks.append(task(call, source.arguments, source.written))
        return tasks


def is_wide(source: Source, value: Evaluate) -> bool:
    return any(abs(value(size)) >= LARGEST_NARROW for size in source.magnitudes)


def _product(kernel: Contraction, placed: Placed) -> list[Gemm | Clear]:
    """cuBLAS goes by columns, so it is asked for the transposed result: b' times a'."""
    value, addresses, tf32 = placed
    loops = (kernel.batch, kernel.row, kernel.column, kernel.inner)
    batch, rows, columns, inner = (value(var.extent) for var in loops)
    result = kernel.epilogue[0].buffer
    if not batch * rows * columns:
        return []
    if not inner:
        return [Clear(addresses[result], batch * rows * columns * result.dtype.itemsize)]

    def matrices(buffer: Buffer, index: Index, down: Var, across: Var) -> Matrices:
        step, leading = (value(index.terms[var]) for var in (down, across))
        # With a single row or column both steps can be 1, and only one reading is valid.
        transposed = step != 1 or leading < value(down.extent)
        start = addresses[buffer] + value(index.offset) * buffer.dtype.itemsize
        stride = value(index.terms.get(kernel.batch, 0))
        return Matrices(start, buffer.dtype, transposed, step if transposed else leading, stride)

    b = Index({kernel.column: kernel.panel_stride, kernel.inner: kernel.inner_stride})
    biases = [addresses[x.source] for x in kernel.epilogue[0].reads if x.source is not kernel.total]
    operands = (
        matrices(kernel.b, b + kernel.b_start, kernel.column, kernel.inner),
        matrices(kernel.a.source, kernel.a.at[0], kernel.inner, kernel.row),
        Matrices(addresses[result], result.dtype, False, columns, rows * columns),
    )
    calls: list[Gemm | Clear] = []
    for first in range(0, batch, MOST_MATRICES):
        x, y, out = (
            replace(x, address=x.address + first * x.stride * x.dtype.itemsize) for x in operands
        )
        sizes = columns, rows, inner, min(batch - first, MOST_MATRICES)
        calls.append(Gemm(x, y, out, *sizes, tf32, *biases, activation=kernel.activation))
    return calls


def evaluator(sizes: Mapping[str, int]) -> Evaluate:
    """Evaluates sizes, each once."""
    return functools.cache(functools.partial(dims.evaluate, values=sizes))
