"""How a value lies on the ranks, and which axes of each primitive carry rows through it."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..framework.dims import Dim, Shape, Size, exact_quotient, product
from ..framework.operator import OperatorWithKernel
from ..framework.shapes import replaced
from ..ops.checks import Check
from ..ops.contraction import Contract
from ..ops.creation import Cast, Identity
from ..ops.cumulative import CumulativeOp
from ..ops.elementwise import ElementwiseOp
from ..ops.indexed import Gather, IndexedOp
from ..ops.joining import Concat, Split
from ..ops.ordering import Argsort
from ..ops.reduction import ReduceOp
from ..ops.scaling import ScaleGradient
from ..ops.views import Expand, StridedOp, Transpose
from ..ops.windows import WindowOp


class Everywhere(enum.Enum):
    WHOLE = "each rank has the value"
    PARTIAL = "the value is the sum of the ranks' arrays"


WHOLE, PARTIAL = Everywhere


class Rows(NamedTuple):
    """Each rank has its rows of the batch.

    A reshape may have merged them with other axes, so `axis` stands for [any, batch, `inner`].
    """

    axis: int
    inner: Size = 1


Placement: TypeAlias = Everywhere | Rows


@dataclass(frozen=True)
class Batch:
    """The number of rows on all ranks, those on this one, and how many come before them."""

    total: Size
    own: Dim
    start: Dim

    def outer(self, shape: Shape, rows: Rows) -> Size | None:
        return exact_quotient(shape[rows.axis], self.total * rows.inner)

    def own_shape(self, shape: Shape, placement: Placement) -> Shape:
        if not isinstance(placement, Rows):
            return shape
        outer = self.outer(shape, placement)
        assert outer is not None
        return replaced(shape, placement.axis, outer * self.own * placement.inner)

    def rows_of(self, shape: Shape) -> Rows | None:
        """Where a whole value could be split. A fixed number might be the batch by chance."""
        for axis, size in enumerate(shape if isinstance(self.total, Dim) else ()):
            if inner := exact_quotient(size, self.total):
                return Rows(axis, inner)
        return None

    def reshaped(self, rows: Rows, before: Shape, after: Shape) -> Rows | None:
        """Where a reshape leaves the rows, unless it cuts across them."""
        stride = rows.inner * product(before[rows.axis + 1 :])
        for axis in range(len(after)):
            inner = exact_quotient(stride, product(after[axis + 1 :]))
            if inner and self.outer(after, Rows(axis, inner)):
                return Rows(axis, inner)
        return None


Labels: TypeAlias = Sequence[Hashable]


def axis_labels(op: OperatorWithKernel) -> tuple[list[Labels], Labels] | None:
    """As in an einsum, a label for each axis of each input, and of the outputs.

    The op works on each position of a label by itself, and combines them if the outputs lack it.
    None marks an axis along which it needs everything, as an op that is not known here does.
    """
    shape = op.outputs[0].shape if op.outputs else ()
    match op:
        case Contract():
            return [*op.labels[:2]], op.labels[2]
        case Transpose():
            return [range(len(shape))], op.perm
        case ReduceOp():
            axes = range(op.inputs[0].ndim)
            kept = [None if a in op.axes else a for a in axes if op.keepdims or a not in op.axes]
            return [axes], kept
        case IndexedOp():
            return _indexed_labels(op)
        case ElementwiseOp() | Cast() | Identity() | Check() | Expand() | ScaleGradient():
            return [_broadcast_labels(x.shape, shape) for x in op.inputs], range(len(shape))
        case StridedOp() | Concat() | Split() | CumulativeOp() | WindowOp() | Argsort():
            along = op.attributes.get("axis", len(shape) - 1)
            common = range(min(op.inputs[0].ndim, len(shape)))  # Windows come or go at the end.
            *inputs, result = (
                [a if a in common and a != along else None for a in range(x.ndim)]
                for x in (*op.inputs, op.outputs[0])
            )
            return [*inputs], result
    return None


def _broadcast_labels(own: Shape, shape: Shape) -> Labels:
    sizes = enumerate(own, len(shape) - len(own))
    return [None if size == 1 != shape[axis] else axis for axis, size in sizes]


def _indexed_labels(op: IndexedOp) -> tuple[list[Labels], Labels]:
    table = replaced(range(op.inputs[0].ndim), op.axis, None)
    own = [("index", axis) for axis in range(op.inputs[1].ndim if op.whole else 1)]
    picked = replaced(table, op.axis, *own)
    index = own if op.whole else picked
    return ([table, index], picked) if isinstance(op, Gather) else ([table, index, picked], table)
