"""Integers that stand for floats. `og.quantize` builds these ops, and so do quantized ONNX models.

A *code* stands for `(code - zero) * scale`. Scales and zeros are single numbers, or have the rank
of the codes and broadcast to them. With a `block`, that many neighbours along `axis` share one.
Products of dequantized values are ordinary ops, in which the compiler finds the codes again.
"""

from __future__ import annotations

from ...framework import CompositeOp, Gradients, OperatorWithKernel, Variable, register
from ...framework.errors import ArgumentError, DTypeError, ShapeError
from ...framework.labels import AxisLabels, labels_beside
from ...framework.lowering import Builder, Indices, Scalar, Value
from ...framework.types.dims import ceil_divide
from ...framework.types.dtypes import (
    INT32,
    UINT8,
    Array,
    ArrayModule,
    DType,
    computing_dtype,
    extreme,
    is_float,
    is_half,
    is_integer,
)
from ...framework.types.shapes import TensorType, as_axis, replaced
from ..math.elementwise import where
from ..math.piecewise import clip
from ..math.rounding import round
from ..neural.options import given
from ..reduce import reduction
from ..tensor.creation import cast, iota
from ..tensor.indexed import index_select


class CodingOp(CompositeOp):
    dtype: DType  # of the result
    axis: int = 0
    block: int = 0

    def spread(self, x: Variable, values: Variable) -> Variable:
        """Scales or zeros, in a shape that broadcasts to `x`."""
        what = f"{self.type} cannot apply {values} to {x}"
        if self.block < 0 or (self.block and not 0 <= self.axis < x.ndim):
            raise ArgumentError(f"{what} in blocks of {self.block} along axis {self.axis}")
        if values.ndim not in (0, x.ndim):
            raise ShapeError(what)
        for axis, (size, length) in enumerate(zip(values.shape, x.shape, strict=False)):
            if size != 1:
                is_cut = self.block and axis == self.axis
                self.require_equal(
                    size, ceil_divide(length, self.block) if is_cut else length, what
                )
        if not (self.block and values.ndim) or values.shape[self.axis] == 1:
            return values
        return index_select(values, self.axis, iota(x.shape[self.axis]) // self.block)


@register
class Quantize(CodingOp):
    """The nearest codes, or at a tie the even ones. NaN gets the lowest."""

    type = "quantize_linear"

    def decompose(self, x: Variable, scales: Variable, zeros: Variable | None) -> Variable:
        if not (is_float(x.dtype) and is_float(scales.dtype) and is_integer(self.dtype)):
            raise DTypeError(f"it quantizes floats to integers, and not {x} to {self.dtype}")
        if zeros is not None and zeros.dtype != self.dtype:
            raise DTypeError(f"codes of {self.dtype} cannot have the zero {zeros}")
        low, high = (extreme(self.dtype, highest=end) for end in (False, True))
        steps = round(x / self.spread(x, scales))
        steps = steps if zeros is None else steps + self.spread(x, zeros)
        steps = where(steps > low, steps, low)
        return cast(where(steps < high, steps, high), self.dtype)


@register
class Dequantize(CodingOp):
    """What the codes stand for. Halves stand for themselves."""

    type = "dequantize_linear"

    def decompose(
        self, codes: Variable, scales: Variable | None, zeros: Variable | None
    ) -> Variable:
        fits = zeros is None or (zeros.dtype == codes.dtype and is_integer(codes.dtype))
        fits &= scales is None or (is_float(scales.dtype) and is_float(self.dtype))
        if not (
            fits and (is_integer(codes.dtype) or (is_half(codes.dtype) and is_float(self.dtype)))
        ):
            parts = " and ".join(map(str, given(codes, scales, zeros)))
            raise DTypeError(f"{self.type} cannot make {self.dtype} of {parts}")
        steps = codes if zeros is None else cast(codes, INT32) - self.spread(codes, zeros)
        steps = cast(steps, wide := computing_dtype(self.dtype))
        if scales is not None:
            steps = steps * cast(self.spread(codes, scales), wide)
        return cast(steps, self.dtype)


@register
class RoundToBytes(CompositeOp):
    """`x` with the precision of uint8 codes. Gradients pass unchanged.

    Without a scale, or a zero, the elements along `axes` get those that just cover them and 0. If
    one of them is then not finite, all become NaN.
    """

    type = "round_to_bytes"
    axes: tuple[int, ...] = ()

    def coded(
        self, x: Variable, scale: Variable | None, zero: Variable | None
    ) -> tuple[Variable, Variable, Variable | None]:
        """The codes, the scale and the zero."""
        if scale is None:
            low = clip(reduction.min(x, self.axes, keepdims=True), max=0)
            scale = clip(reduction.max(x, self.axes, keepdims=True), min=0) / 255 - low / 255
            scale = scale + (scale - scale)  # An infinity becomes NaN.
            zero = Quantize(dtype=UINT8)(-low, scale, None) if zero is None else zero
        return Quantize(dtype=UINT8)(x, scale, zero), scale, zero

    def decompose(self, x: Variable, scale: Variable | None, zero: Variable | None) -> Variable:
        return Dequantize(dtype=x.dtype)(*self.coded(x, scale, zero))

    def grad(self, g: Variable, out: Variable, x: Variable, *_: Variable | None) -> Gradients:
        return g, None, None


@register
class UnpackNibbles(OperatorWithKernel):
    """Each byte as two numbers of 4 bits along the last axis, the low one first."""

    type = "unpack_nibbles"

    def axis_labels(self) -> AxisLabels:
        return labels_beside(self, self.inputs[0].ndim - 1)

    def infer(self, x: Variable) -> TensorType:
        if not is_integer(x.dtype) or x.dtype.itemsize != 1:
            raise DTypeError(f"{self.type} needs int8 or uint8, not {x}")
        axis = as_axis(-1, x.ndim)
        return TensorType(replaced(x.shape, axis, 2 * x.shape[axis]), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return (xp.stack([x << 4, x], -1) >> 4).reshape(*x.shape[:-1], 2 * x.shape[-1])

    def lower(self, b: Builder, x: Value) -> Value:
        def element(i: Indices) -> Scalar:
            lift = b.cast(b.position(4 - i[-1] % 2 * 4), x.dtype)
            high = b.apply("bitwise_left_shift", x[(*i[:-1], i[-1] // 2)], lift)
            return b.apply("bitwise_right_shift", high, b.number(4, x.dtype))

        return b.compute(self.outputs[0].shape, element)
