"""Binary search in sorted sequences."""

from __future__ import annotations

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types import dims
from ...framework.types.dtypes import INT32, INT64
from ..control.loops import while_loop
from ..families import require_same_shape
from ..math.arithmetic import minimum
from ..math.elementwise import where
from ..neural.options import require_choice, require_shape
from ..operands import Operand, as_indices, promoted, require_dtype
from ..tensor.checks import check
from ..tensor.creation import cast, full, zeros
from ..tensor.indexed import gather
from ..tensor.views import in_shape, pad_axis, slice_axis
from .reduction import Max, Min


def _behind_check(x: Variable, sorter: Variable) -> Variable:
    """`x`, unless the sorter has a bad index, even one that the search would not meet."""
    size, axes = sorter.shape[-1], tuple(range(sorter.ndim))
    low, high = (extreme(axes=axes, allow_empty=True)(sorter) for extreme in (Min, Max))
    message = "the sorter's index {value} is out of range for size {0}"
    worst = check(where(low < 0, low, high), (low >= 0) & (high < size), message, size)
    return check(x, worst < size, message, size)


@register
class Searchsorted(CompositeOp):
    """For each value, the position in a sorted row at which it would keep the order."""

    type = "searchsorted"
    right: bool = False

    def decompose(self, sequence: Variable, x: Variable, sorter: Variable | None) -> Variable:
        what = f"searchsorted cannot look for {x} in {sequence}"
        if not sequence.ndim:
            raise ShapeError(f"{what}: the sequence needs an axis")
        require_dtype(self.type, "if", sequence, x)
        require_shape(self, sorter, sequence.shape, "a sorter")
        if sequence.ndim > 1:
            what += ", since all axes but the last must agree"
            require_same_shape(self, sequence.shape[:-1], x.shape[:-1], what)
        if sorter is not None:
            x = _behind_check(x, sorter)
        queries = x if sequence.ndim > 1 else in_shape(x, (dims.product(x.shape),))
        return in_shape(self._bisected(sequence, queries, sorter), x.shape)

    def _bisected(self, sequence: Variable, x: Variable, sorter: Variable | None) -> Variable:
        """Halves a range for each value, once for each bit of the length.

        A fixed length unrolls into one kernel. A named one needs a loop.
        """
        size, last, count = sequence.shape[-1], x.ndim - 1, x.shape[-1]
        # An empty sequence cannot be read. Then nothing is looked for, and the padding answers 0.
        x = slice_axis(x, last, 0, count * dims.minimum(size, 1))

        def halved(low: Variable, high: Variable) -> tuple[Variable, Variable]:
            middle = (low + high) >> 1
            place = minimum(middle, size - 1)
            probe = gather(sequence, -1, place if sorter is None else gather(sorter, -1, place))
            # As in PyTorch, a comparison with NaN sends the search to the right.
            is_left = (probe > x if self.right else probe >= x) | (low == high)
            return where(is_left, low, middle + 1), where(is_left, middle, high)

        bounds = zeros(x.shape, INT64), full(x.shape, size, INT64)
        if isinstance(size, int):
            for _ in range(size.bit_length()):
                bounds = halved(*bounds)
        else:
            bounds = while_loop(
                lambda low, high, longest: longest > 0,
                lambda low, high, longest: (*halved(low, high), longest >> 1),
                [*bounds, full((), size, INT64)],
            )
        return pad_axis(bounds[0], last, 0, count)


@op_function
def searchsorted(
    sorted_sequence: Operand,
    x: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand | None = None,
) -> Variable:
    """Where each element of `x` belongs in a sorted vector, or in its own row of a batch of them.

    That is before equal elements, or after them with `right` or `side="right"`. A sequence that is
    not sorted needs `sorter`, the positions that sort it.
    """
    if side is not None:
        require_choice(side, "side", "left", "right")
    if right and side == "left":
        raise ArgumentError('right=True contradicts side="left"; give one of them')
    order = None if sorter is None else as_indices(sorter, "the sorter")
    op = Searchsorted(right=bool(right) or side == "right")
    return cast(op(*promoted(sorted_sequence, x), order), INT32 if out_int32 else INT64)


@op_function
def bucketize(
    x: Operand, boundaries: Operand, *, out_int32: bool = False, right: bool = False
) -> Variable:
    """How many of the sorted `boundaries` lie below each element, or with `right` not above it."""
    x, boundaries = promoted(x, boundaries)
    if boundaries.ndim != 1:
        raise ShapeError(f"bucketize takes a vector of boundaries, not {boundaries}")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
