"""What ops of several folders share: the base classes of views and of ops along an axis."""

from __future__ import annotations

from ..framework import OperatorWithKernel
from ..framework.errors import ShapeError
from ..framework.labels import AxisLabels, labels_beside
from ..framework.types.dims import Shape


class ViewOp(OperatorWithKernel):
    """Gives the elements of its first input at other indices, so compiled code copies nothing."""

    is_view = only_moves = True
    linear_inputs = ((0,),)


class AxisOp(OperatorWithKernel):
    """Works along `axis`, and treats each position on the other axes by itself."""

    axis: int

    def axis_labels(self) -> AxisLabels:
        return labels_beside(self, self.axis)


def require_same_shape(op: OperatorWithKernel, first: Shape, second: Shape, what: str) -> Shape:
    """Make `op` need two shapes to be equal, and give the better known size for each axis."""
    if len(first) != len(second):
        raise ShapeError(f"{what}: their ranks differ")
    return tuple(op.require_equal(a, b, what) for a, b in zip(first, second, strict=True))
