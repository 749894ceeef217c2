"""Assembles the loop IR into CUDA kernels for all sizes, and into calls for the sizes of a run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from ....compiler.ir.index import Index, Var
from ....compiler.ir.loops import (
    Buffer,
    Contraction,
    HostCall,
    Kernel,
    LoopProgram,
    RowKernel,
    Sort,
)
from ....compiler.target import Target
from ....framework.types import dims
from ....framework.types.dims import Size
from ....framework.types.dtypes import INT64
from ...schedule import Schedule
from ..runtime.calls import Clear, Extent, Gemm, Launch, Matrices, Task
from .emitter import LARGEST_NARROW, Source
from .rows import row_source, with_fitting_scratch
from .sorting import FIRST_RUN, sort_passes

Evaluate = Callable[[Size], int]


class Assembly(Schedule):
    def __init__(self, program: LoopProgram, target: Target, tf32: bool = False) -> None:
        self._target, self._tf32 = target, tf32
        super().__init__(program)
        self.sources: dict[Kernel, Source] = {
            step: row_source(step) for step in self.steps if isinstance(step, RowKernel)
        }
        self._spares: dict[Sort, Buffer] = {}
        for sort in (step for step in self.steps if isinstance(step, Sort)):
            spare = self._spares[sort] = Buffer("spare", INT64, sort.order.size)
            self.lifetimes[spare] = self.lifetimes[sort.keys]
        self.written = frozenset().union(*(source.written for source in self.sources.values()))

    def prepared(self, step: Kernel | HostCall) -> Kernel | HostCall:
        return with_fitting_scratch(step, self._target) if isinstance(step, RowKernel) else step

    def all_sources(self, kernel: RowKernel | Sort) -> list[Source]:
        """The code that it may run, whatever the sizes."""
        if isinstance(kernel, RowKernel):
            return [self.sources[kernel]]
        return sort_passes(kernel, self._spares[kernel], 1, 2 * FIRST_RUN)

    def tasks(self, kernel: Kernel, value: Evaluate, addresses: Mapping[Buffer, int]) -> list[Task]:
        """What runs a kernel: nothing, if it has no elements."""

        def extent(buffer: Buffer) -> Extent:
            start = addresses[buffer]
            return start, start + value(buffer.size) * buffer.dtype.itemsize

        if isinstance(kernel, Contraction):
            call = _product(kernel, value, addresses, self._tf32)
            reads = [extent(kernel.a.source), extent(kernel.b)]
            return [Task(call, reads, [extent(kernel.epilogue[0].buffer)])] if call else []
        if isinstance(kernel, Sort):
            shape = value(kernel.rows), value(kernel.length)
            sources = sort_passes(kernel, self._spares[kernel], *shape)
        else:
            sources = [self.sources[kernel]]
        tasks = []
        for source in (source for source in sources if value(source.blocks) > 0):
            given = [addresses[x] if isinstance(x, Buffer) else value(x) for x in source.arguments]
            text = source.text(is_wide(source, value))
            call = Launch(text, value(source.blocks), source.threads, tuple(given))
            reads = [extent(x) for x in source.arguments if isinstance(x, Buffer)]
            tasks.append(Task(call, reads, [*map(extent, source.written)]))
        return tasks


def is_wide(source: Source, value: Evaluate) -> bool:
    return any(abs(value(size)) >= LARGEST_NARROW for size in source.magnitudes)


def _product(
    kernel: Contraction, value: Evaluate, addresses: Mapping[Buffer, int], tf32: bool
) -> Gemm | Clear | None:
    """cuBLAS goes by columns, so it is asked for the transposed result: b' times a'."""
    loops = (kernel.batch, kernel.row, kernel.column, kernel.inner)
    batch, rows, columns, inner = (value(var.extent) for var in loops)
    result = kernel.epilogue[0].buffer
    if not batch * rows * columns:
        return None
    if not inner:
        return Clear(addresses[result], batch * rows * columns * result.dtype.itemsize)

    def matrices(buffer: Buffer, index: Index, down: Var, across: Var) -> Matrices:
        step, leading = (value(index.terms[var]) for var in (down, across))
        # With a single row or column both steps can be 1, and only one reading is valid.
        transposed = step != 1 or leading < value(down.extent)
        start = addresses[buffer] + value(index.offset) * buffer.dtype.itemsize
        stride = value(index.terms.get(kernel.batch, 0))
        return Matrices(start, buffer.dtype, transposed, step if transposed else leading, stride)

    b = Index({kernel.column: kernel.panel_stride, kernel.inner: kernel.inner_stride})
    return Gemm(
        matrices(kernel.b, b + kernel.b_start, kernel.column, kernel.inner),
        matrices(kernel.a.source, kernel.a.at[0], kernel.inner, kernel.row),
        Matrices(addresses[result], result.dtype, False, columns, rows * columns),
        *(columns, rows, inner, batch, tf32),
    )


def evaluator(sizes: Mapping[str, int]) -> Evaluate:
    """Evaluates sizes, each once."""
    return functools.cache(functools.partial(dims.evaluate, values=sizes))
