"""What ops of several folders share: base classes, and the helpers of their rules for `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..framework import OperatorWithKernel, Variable
from ..framework.errors import ShapeError
from ..framework.labels import AxisLabels, labels_beside
from ..framework.registry import op_function_named
from ..framework.rewrite import rebuild_op
from ..framework.types.dims import Shape, Size


class ViewOp(OperatorWithKernel):
    """Gives the elements of its first input at other indices, so compiled code copies nothing."""

    is_view = only_moves = True
    linear_inputs = ((0,),)


class AxisOp(OperatorWithKernel):
    """Works along `axis`, and treats each position on the other axes by itself."""

    axis: int

    def axis_labels(self) -> AxisLabels:
        return labels_beside(self, self.axis)

    def run_lengths(self) -> Sequence[str] | None:
        """If it only cuts or joins runs along the axis: the attributes that are lengths on that."""
        return None

    def with_rows(self, rows: Size, *inputs: Variable) -> Sequence[Variable]:
        return on_all_rows(self, rows, inputs, axis=self.axis + 1)


def has_rows(x: Variable, single: Variable) -> bool:
    """Whether `x` holds a value like `single` for each row, and not one that all rows share."""
    return x.ndim > single.ndim


def with_rows(x: Variable, single: Variable, rows: Size) -> Variable:
    """`x`, repeated for each row unless it has rows already."""
    return x if has_rows(x, single) else op_function_named("expand")(x, (rows, *x.shape))


def on_all_rows(
    op: OperatorWithKernel, rows: Size, inputs: Sequence[Variable], **changes: Any
) -> Sequence[Variable]:
    """The op, with `changes` to its attributes, on inputs that all have rows."""
    pairs = zip(inputs, op.inputs, strict=True)
    return rebuild_op(op, [with_rows(x, single, rows) for x, single in pairs], **changes)


def rows_before(x: Variable, rank: int) -> Variable:
    """A value with rows, with axes of size 1 after those, so that each row has `rank` axes."""
    shape = (x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:])
    return x if shape == x.shape else op_function_named("reshape")(x, shape)


def require_same_shape(op: OperatorWithKernel, first: Shape, second: Shape, what: str) -> Shape:
    """Make `op` need two shapes to be equal, and give the better known size for each axis."""
    if len(first) != len(second):
        raise ShapeError(f"{what}: their ranks differ")
    return tuple(op.require_equal(a, b, what) for a, b in zip(first, second, strict=True))
