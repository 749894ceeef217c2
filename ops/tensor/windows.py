"""Sliding windows along an axis, and their adjoint. Convolution and pooling are built of these."""

from __future__ import annotations

from ...framework import Gradients, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.lowering import Builder, Indices, Scalar, Value
from ...framework.types.dims import Size, ceil_divide
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import SizeLike, TensorType, as_axis, as_int, as_size, replaced
from ..families import AxisOp, ViewOp
from ..operands import Operand, as_variable, require_dtype


class WindowOp(AxisOp):
    step: int = 1
    dilation: int = 1

    def _count(self, length: Size, size: int, x: Variable) -> Size:
        """How many windows fit."""
        if min(size, as_int(self.step, "the step"), as_int(self.dilation, "the dilation")) < 1:
            raise ArgumentError(
                f"a window's size {size}, step {self.step} and dilation {self.dilation} "
                "must be at least 1"
            )
        span = (size - 1) * self.dilation + 1
        self.require_at_most(span, length, f"the window is longer than axis {self.axis} of {x}")
        return (length - span) // self.step + 1

    def _taps(self, tap: int, count: int) -> tuple[slice, ...]:
        """Where all windows have their element number `tap`."""
        start = tap * self.dilation
        along = slice(start, start + (count - 1) * self.step + 1, self.step)
        return (slice(None),) * self.axis + (along,)


@register
class Unfold(WindowOp, ViewOp):
    """Windows of `size` elements, `step` apart along an axis, laid out in a new last axis."""

    type = "unfold"
    repeats_elements = True
    size: int

    def infer(self, x: Variable) -> TensorType:
        self.axis = as_axis(self.axis, x.ndim)
        count = self._count(x.shape[self.axis], as_int(self.size, "the size"), x)
        return TensorType((*replaced(x.shape, self.axis, count), self.size), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        span = (self.size - 1) * self.dilation + 1
        windows = xp.lib.stride_tricks.sliding_window_view(x, span, self.axis)
        spaced = windows[(slice(None),) * self.axis + (slice(None, None, self.step),)]
        return spaced[..., :: self.dilation]

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return fold(g, self.axis, x.shape[self.axis], self.step, self.dilation)

    def lower(self, b: Builder, x: Value) -> Value:
        def element(i: Indices) -> Scalar:
            return x[replaced(i[:-1], self.axis, i[self.axis] * self.step + i[-1] * self.dilation)]

        return b.compute(self.outputs[0].shape, element)


@op_function
def unfold(x: Operand, axis: int, size: int, step: int = 1, dilation: int = 1) -> Variable:
    """Windows along `axis`, in a new last axis, like PyTorch's `Tensor.unfold`."""
    return Unfold(axis=axis, size=size, step=step, dilation=dilation)(as_variable(x))


@register
class Fold(WindowOp):
    """The adjoint of `unfold`: adds the windows back into an axis of `length`."""

    type = "fold"
    linear_inputs = ((0,),)
    length: Size

    def infer(self, x: Variable) -> TensorType:
        self.axis = as_axis(self.axis, max(x.ndim - 1, 0))
        if not isinstance(size := x.shape[-1], int):
            raise ShapeError(f"fold needs windows of a fixed size in the last axis of {x}")
        what = f"fold cannot lay the windows of {x} along a length of {self.length}"
        self.require_equal(self._count(self.length, size, x), x.shape[self.axis], what)
        dtype = require_dtype(self.type, "if", x)
        return TensorType(replaced(x.shape[:-1], self.axis, self.length), dtype)

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        result = xp.zeros(replaced(x.shape[:-1], self.axis, self.length), x.dtype)
        for tap in range(x.shape[-1]):
            result[self._taps(tap, x.shape[self.axis])] += x[..., tap]
        return result

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return unfold(g, self.axis, int(x.shape[-1]), self.step, self.dilation)

    def lower(self, b: Builder, x: Value) -> Value:
        """Each element gathers from the windows that cover it, so that no two writes collide."""
        size, count = x.shape[-1], x.shape[self.axis]

        def element(i: Indices, turn: Indices) -> Scalar:
            if self.dilation == 1:  # Only every step-th tap can land here.
                tap = i[self.axis] % self.step + turn[0] * self.step
                window = i[self.axis] // self.step - turn[0]
                bounds = [(window, count), (tap, size)]
            else:
                tap, start = turn[0], i[self.axis] - turn[0] * self.dilation
                window = start // self.step
                bounds = [(window, count), (start % self.step, 1)]
            return b.within(bounds, x[(*replaced(i, self.axis, window), tap)], b.number(0, x.dtype))

        turns = ceil_divide(size, self.step) if self.dilation == 1 else size
        return b.reduce("add", self.outputs[0].shape, (turns,), element)


@op_function
def fold(x: Operand, axis: int, length: SizeLike, step: int = 1, dilation: int = 1) -> Variable:
    """The adjoint of `unfold`: adds the windows in the last axis back into `axis`."""
    return Fold(axis=axis, length=as_size(length), step=step, dilation=dilation)(as_variable(x))
