"""Dense layers whose weights are stored in few bits. `og.quantize` builds them.

Each row of a weight is padded with zeros and cut into *groups* of 32. Its *codes* are
[rows, groups, 32] halves or int8, or else [rows, groups, 16] int8 that hold two signed 4-bit
numbers each: element j in the low bits, and element j + 16 in the high ones. A weight is its code
times a *scale*. The scales are [rows, 1] or [rows, groups], and halves need none.
"""

from __future__ import annotations

from ...framework import CompositeOp, Gradients, Variable, register
from ...framework.errors import DTypeError, ShapeError
from ...framework.types.dims import Size, ceil_divide, product
from ...framework.types.dtypes import FLOAT32, INT8, DType, computing_dtype, is_float, is_half
from ..math.elementwise import where
from ..math.logic import bitwise_left_shift, bitwise_right_shift
from ..math.rounding import round
from ..neural.options import require_shape
from ..reduce import reduction
from ..tensor.creation import cast
from ..tensor.joining import concat
from ..tensor.views import pad_axis, reshape, slice_axis
from .contraction import matmul
from .dense import linear

GROUP = 32


def widened_rows(
    codes: Variable, scales: Variable | None, length: Size, dtype: DType = FLOAT32
) -> Variable:
    """The first `length` weights of each row, in `dtype`. The rows may have several axes."""
    if codes.shape[-1] != GROUP:
        halves = bitwise_left_shift(codes, 4), codes
        codes = concat([bitwise_right_shift(x, 4) for x in halves], -1)
    weights = cast(codes, dtype)
    if scales is not None:
        weights = weights * reshape(cast(scales, dtype), (*scales.shape, 1))
    rows = reshape(weights, (*codes.shape[:-2], codes.shape[-2] * GROUP))
    return slice_axis(rows, rows.ndim - 1, 0, length)


@register
class NarrowProduct(CompositeOp):
    """`x @ weight.T`, for rows that are padded as the weight's are. Rows of int8 give float32."""

    type = "narrow_product"

    def decompose(self, x: Variable, codes: Variable, scales: Variable | None) -> Variable:
        what = f"{self.type} cannot apply the codes {codes} to {x}"
        lengths = (GROUP, GROUP // 2) if codes.dtype == INT8 else (GROUP,)
        if x.ndim != 2 or codes.ndim != 3 or codes.shape[2] not in lengths:
            raise ShapeError(what)
        is_wide = is_float(x.dtype) and not is_half(x.dtype)
        if not (x.dtype == codes.dtype == INT8 or (is_wide and codes.dtype.itemsize <= 2)):
            raise DTypeError(what)
        self.require_equal(x.shape[1], codes.shape[1] * GROUP, what)
        require_shape(self, scales, codes.shape[:2], "scales")
        x = x if is_wide else cast(x, FLOAT32)
        return linear(x, widened_rows(codes, scales, x.shape[1], x.dtype))


@register
class NarrowLinear(CompositeOp):
    """`x @ weight.T`. With `rounds`, each row of `x` is first scaled to int8.

    Gradients pass that rounding unchanged, and reach only `x`.
    """

    type = "narrow_linear"
    rounds: bool = False

    def decompose(self, x: Variable, codes: Variable, scales: Variable | None) -> Variable:
        if not x.ndim or not is_float(x.dtype) or (scales is not None and scales.ndim != 2):
            raise ShapeError(f"{self.type} cannot apply the codes {codes} to {x}")
        *batch, length = x.shape
        rows, factors = reshape(cast(x, computing_dtype(x.dtype)), (product(batch), length)), []
        if self.rounds:
            step = reduction.max(abs(rows), 1, keepdims=True) / 127
            # An infinity makes the factor NaN, whatever integer stands for it.
            factors.append(step + (step - step))
            steps = round(rows / step)
            rows = cast(where(abs(steps) <= 127, steps, 0), INT8)
        if scales is not None and scales.shape[1] == 1:  # They can wait until after the sum.
            factors.append(reshape(cast(scales, FLOAT32), scales.shape[:1]))
            scales = None
        padded = pad_axis(rows, 1, 0, ceil_divide(length, GROUP) * GROUP)
        found = NarrowProduct()(padded, codes, scales)
        for factor in factors:
            found = found * factor
        return reshape(cast(found, x.dtype), (*batch, codes.shape[0]))

    def grad(
        self, g: Variable, out: Variable, x: Variable, codes: Variable, scales: Variable | None
    ) -> Gradients:
        return matmul(g, widened_rows(codes, scales, x.shape[-1], g.dtype)), None, None
