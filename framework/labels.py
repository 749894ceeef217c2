"""Axis labels: how the axes of an op's inputs and outputs correspond, written as in an einsum.

A matrix product is `mk,kn->mn`. The op treats each position along `m` or `n` by itself, so those
axes can be split across ranks. The outputs lack `k`, so the positions along it are combined.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from .lowering import Combiner

if TYPE_CHECKING:
    from .operator import OperatorWithKernel

Labels: TypeAlias = Sequence[Hashable]  # None marks an axis that the op needs whole


class AxisLabels(NamedTuple):
    inputs: Sequence[Labels]
    output: Labels  # of each output
    combiner: Combiner | None = None  # of the positions along a label that the output lacks


def broadcast_labels(op: OperatorWithKernel) -> AxisLabels:
    """Those of an op whose inputs broadcast to its output."""
    shape = op.outputs[0].shape
    sizes = (enumerate(x.shape, len(shape) - x.ndim) for x in op.inputs)
    inputs = [[None if size == 1 != shape[axis] else axis for axis, size in own] for own in sizes]
    return AxisLabels(inputs, range(len(shape)))


def labels_beside(op: OperatorWithKernel, axis: int) -> AxisLabels:
    """Those of an op that works along `axis`, and may add or remove a last axis."""
    common = min(op.inputs[0].ndim, op.outputs[0].ndim)
    *inputs, output = (
        [at if at < common and at != axis else None for at in range(x.ndim)]
        for x in (*op.inputs, op.outputs[0])
    )
    return AxisLabels(inputs, output)
