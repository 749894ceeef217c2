"""Turns a kernel that is claimed for cuDNN into a call, once sizes and addresses are known."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from ....compiler.ir.expr import Read
from ....compiler.ir.index import Var, flatten
from ....compiler.ir.loops import Buffer, ClaimedKernel
from ....framework.types.dims import Shape, Size
from ..runtime.calls import Attending, Clear, Convolving, Neural, Tensor

Evaluate = Callable[[Size], int]


class Placed(NamedTuple):
    """What a run knows."""

    value: Evaluate
    addresses: Mapping[Buffer, int]
    tf32: bool


@dataclass(frozen=True, eq=False)
class CudnnCall:
    """For each tensor, `axes` has the variables in cuDNN's order, and `orders` in memory's."""

    name: ClassVar[str] = "cuDNN"
    operation: Convolving | Attending
    axes: Mapping[str, tuple[Var, ...]]
    orders: Mapping[str, tuple[Var, ...]]
    extents: Shape
    operations: Size

    def emit(self, emitter: Placed, kernel: ClaimedKernel) -> list[Neural | Clear]:
        value, addresses, tf32 = emitter
        tensors, starts = [], []
        for name, x in {**kernel.operands, **kernel.results}.items():
            assert isinstance(x, Read)
            steps = {**flatten(self.orders[name]).terms, **x.at[0].terms}
            shape = tuple(value(var.extent) for var in self.axes[name])
            strides = tuple(value(steps[var]) for var in self.axes[name])
            tensors.append(Tensor(name, x.dtype, shape, strides, name in kernel.results))
            starts.append(addresses[x.source] + value(x.at[0].offset) * x.dtype.itemsize)
        if any(0 in x.shape for x in tensors):  # A sum of nothing is 0.
            sizes = (
                (x.source, value(x.source.size) * x.dtype.itemsize) for x in kernel.results.values()
            )
            return [Clear(addresses[buffer], size) for buffer, size in sizes if size]
        operation = self.operation
        if isinstance(operation, Convolving):
            operation = replace(operation, tf32=tf32)
        return [Neural(operation, tuple(tensors), tuple(starts))]
