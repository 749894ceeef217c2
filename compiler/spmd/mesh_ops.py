"""The ops that only a partitioned graph has. No file holds one, so none is registered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...framework import OperatorWithKernel, Variable
from ...framework.context import building, current_block
from ...framework.errors import Error
from ...framework.labels import AxisLabels
from ...framework.types.dims import Shape, symbols_of
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import TensorType
from ...ops.reduce.collectives import Collective

MICROBATCH = ""  # an axis that one rank goes through in time. No mesh has an axis of this name.


class Mark(OperatorWithKernel):
    """Its input, placed along an axis of the mesh. Given no `axis` or `like`, gathered anew."""

    type = "mark"
    is_elementwise = only_moves = True
    linear_inputs = ((0,),)
    along: str
    axis: int | None = None  # that is split
    like: str | None = None  # the state that it is split like


class OnMesh(Collective):
    """A collective among the ranks of `group`, which lie along one axis of the mesh."""

    along: str
    group: tuple[int, ...] = ()
    own_axes = 1  # the leading ones that it works along

    def blame(self, error: Error) -> None:
        """An error that comes from another rank says itself where it arose."""

    def axis_labels(self) -> AxisLabels:
        axes = [None if axis < self.own_axes else axis for axis in range(self.inputs[0].ndim)]
        return AxisLabels([axes], axes)


class Reduce(OnMesh):
    type = "all_reduce"
    own_axes = 0


class Gather(OnMesh):
    type = "all_gather"


class Scatter(OnMesh):
    type = "reduce_scatter"


class AllToAll(OnMesh):
    """Takes [all of a, own of b, ...], and gives [all of b, own of a, ...]."""

    type = "all_to_all"
    own_axes = 2


class Transfer(OnMesh):
    """One end of a message between two ranks. Both ends have the same `key`."""

    peer: int
    key: int


class Send(Transfer):
    """It has no output, and does not wait."""

    type = "send"
    has_effect = True


class Receive(Transfer):
    """It has no input."""

    type = "receive"


class Stored(OperatorWithKernel):
    """Its input, in memory. Fused into a later reader, that would keep its own inputs alive."""

    type = "stored"
    is_elementwise = only_moves = True
    linear_inputs = ((0,),)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return x

    def lower(self, b: Any, x: Any) -> Any:
        return b.copy(x)


def add_op(op: OperatorWithKernel, inputs: Sequence[Variable], *types: TensorType) -> None:
    """Add one of these ops to the current block."""
    block = current_block()
    op.id, op.inputs = block.ids.take(), tuple(inputs)
    op.symbols = symbols_of(size for x in (*inputs, *types) for size in x.shape)
    op.role, op.location, op.pipeline_stage = building.role, building.location, building.stage
    block.append(op, types)


def added(op: OperatorWithKernel, x: Variable, shape: Shape | None = None) -> Variable:
    """What the op makes of `x`. It has that `shape`, by default the one of `x`."""
    add_op(op, [x], TensorType(x.shape if shape is None else shape, x.dtype))
    return op.outputs[0]
