"""Ops that all ranks of a job run together. With one rank they change nothing.

Their gradients are those of the sum of all ranks' losses. The executor has their kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...framework import Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.errors import ArgumentError, DTypeError, ShapeError
from ...framework.rewrite import rebuild_op
from ...framework.runtime.interpreter import Run
from ...framework.runtime.job import current_job
from ...framework.types import dims
from ...framework.types.dims import Size, evaluate_shape
from ...framework.types.dtypes import INT32, Array, computing_dtype, is_integer
from ...framework.types.shapes import TensorType, as_axis, as_int, as_size
from ..math.elementwise import where
from ..operands import Operand, as_variable, require_dtype
from ..tensor.axes import movedim
from ..tensor.creation import cast, iota
from ..tensor.views import reshape


class Collective(OperatorWithKernel):
    communicates = True
    only_moves = True
    group = ()  # the ranks that take part, unless all do
    in_place = False  # Its input is a bucket: a `concat` that nothing else reads.

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        results = [np.empty(evaluate_shape(x.shape, run.sizes), x.dtype) for x in self.outputs]
        run.exchange(self, *[np.asarray(x, order="C") for x in arrays], *results)
        return results

    def with_rows(self, rows: Size, x: Variable) -> Sequence[Variable]:
        """The rows go last, since some collectives work along the first axis."""
        return [movedim(rebuild_op(self, [movedim(x, 0, -1)])[0], -1, 0)]

    def summed(self, x: Variable) -> None:
        if require_dtype(self.type, "if", x).itemsize < 4:
            raise DTypeError(f"{self.type} does not add in the precision of {x}; cast it first")

    def with_length(self, x: Variable, length: Size) -> TensorType:
        if not x.ndim:
            raise ShapeError(f"{self.type} needs an axis, and {x} has none")
        return TensorType((as_size(length), *x.shape[1:]), x.dtype)


@register
class AllReduce(Collective):
    """The sum of all ranks' inputs."""

    type = "all_reduce"

    def infer(self, x: Variable) -> TensorType:
        self.summed(x)
        return x.type

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return all_reduce(g)


@op_function
def all_reduce(x: Operand) -> Variable:
    """The sum of every rank's `x`."""
    x = as_variable(x)
    return cast(AllReduce()(summable(x)), x.dtype)


@register
class AllGather(Collective):
    """All ranks' inputs one after another along the first axis, which then has `length`."""

    type = "all_gather"
    length: Size

    def infer(self, x: Variable) -> TensorType:
        return self.with_length(x, self.length)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return ReduceScatter(length=x.shape[0])(summable(g))


def _moved(x: Variable, source: int, target: int) -> Variable:
    return x if source == target else movedim(x, source, target)


@op_function
def all_gather(x: Operand, axis: int = 0) -> Variable:
    """Every rank's `x`, joined along `axis` in the order of the ranks."""
    x = as_variable(x)
    axis = as_axis(axis, x.ndim)
    return _moved(AllGather(length=x.shape[axis] * current_job().size)(_moved(x, axis, 0)), 0, axis)


@register
class ReduceScatter(Collective):
    """This rank's `length` rows of the sum of all ranks' inputs."""

    type = "reduce_scatter"
    length: Size

    def infer(self, x: Variable) -> TensorType:
        self.summed(x)
        return self.with_length(x, self.length)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return AllGather(length=x.shape[0])(g)


@op_function
def reduce_scatter(x: Operand, axis: int = 0) -> Variable:
    """The sum of every rank's `x`, cut along `axis` into equal parts. Each rank gets its own."""
    x, ranks = as_variable(x), current_job().size
    axis = as_axis(axis, x.ndim)
    if isinstance(size := x.shape[axis], int) and size % ranks:
        raise ShapeError(f"reduce_scatter cannot cut axis {axis} of {x} into {ranks} equal parts")
    part = ReduceScatter(length=dims.floor_divide(size, ranks))(summable(_moved(x, axis, 0)))
    return cast(_moved(part, 0, axis), x.dtype)


@register
class Broadcast(Collective):
    """The input of the rank `src`."""

    type = "broadcast"
    src: int = 0

    def infer(self, x: Variable) -> TensorType:
        if as_int(self.src, "src") < 0:
            raise ArgumentError(f"broadcast needs a rank from 0 up, not {self.src}")
        return x.type

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        # Each rank learns from this whether it is the source, so that all have one program.
        marks = reduce_scatter(cast(iota(current_job().size) == self.src, INT32))
        return where(reshape(marks, ()) > 0, all_reduce(g), 0)


@op_function
def broadcast(x: Operand, src: int = 0) -> Variable:
    """The `x` of the rank `src`."""
    return Broadcast(src=src)(as_variable(x))


def summable(x: Variable) -> Variable:
    """`x` in a dtype that MPI and NCCL both add in."""
    narrow = is_integer(x.dtype) and x.dtype.itemsize < 4
    return cast(x, INT32 if narrow else computing_dtype(x.dtype))
