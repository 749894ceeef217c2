"""Running sums and products, and the product, whose gradient is made of running ones."""

from __future__ import annotations

import math
from typing import ClassVar

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.lowering import Builder, Combiner, Value
from ...framework.types.dims import product
from ...framework.types.dtypes import FLOAT64, Array, ArrayModule, DTypeLike, is_float
from ...framework.types.shapes import Axes, TensorType, as_axis
from ..control.loops import scan
from ..families import AxisOp
from ..math.powers import logaddexp
from ..operands import Operand, as_float, require_dtype
from ..tensor.axes import axis_of, flip, movedim, unsqueeze
from ..tensor.creation import cast, full, identity, zeros
from ..tensor.views import pad_axis, reshape, slice_axis
from .reduction import ReduceOp, accumulable


class CumulativeOp(AxisOp):
    """Combines each element with all before it along `axis`. Floats accumulate in float64."""

    combiner: ClassVar[Combiner]

    def infer(self, x: Variable) -> TensorType:
        self.axis = as_axis(self.axis, x.ndim)
        return TensorType(x.shape, require_dtype(self.type, "if", x))

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        wide = FLOAT64 if is_float(x.dtype) else x.dtype
        return getattr(xp, self.type)(x, self.axis, wide).astype(x.dtype)

    def lower(self, b: Builder, x: Value) -> Value:
        return b.cumulate(self.combiner, x, self.axis)


@register
class Cumsum(CumulativeOp):
    """The running sum along an axis."""

    type = "cumsum"
    linear_inputs = ((0,),)
    combiner = "add"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return flip(self(flip(g, self.axis)), self.axis)


def _cumulated(op: type[CumulativeOp], x: Variable, axis: int) -> Variable:
    return op(axis=axis)(x) if x.ndim else reshape(op(axis=axis_of(x, axis))(unsqueeze(x, 0)), ())


@op_function
def cumsum(x: Operand, axis: int, dtype: DTypeLike | None = None) -> Variable:
    """The running sum along `axis`. Integers and bools give int64."""
    return _cumulated(Cumsum, accumulable(x, dtype), axis)


@register
class Cumprod(CumulativeOp):
    """The running product along an axis."""

    type = "cumprod"
    combiner = "multiply"

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        """A recurrence from the end. Unlike `out / x`, it holds at zeros, and to every order."""

        def step(later: Variable, pair: list[Variable]) -> tuple[Variable, Variable]:
            own, factor = pair
            total = own + later
            return total * factor, total

        pairs = [movedim(value, self.axis, 0) for value in (g, x)]
        _, totals = scan(step, zeros(pairs[0].shape[1:], x.dtype), pairs, reverse=True)
        return movedim(totals, 0, self.axis) * _shifted(out, self.axis)


@op_function
def cumprod(x: Operand, axis: int, dtype: DTypeLike | None = None) -> Variable:
    """The running product along `axis`. Integers and bools give int64."""
    return _cumulated(Cumprod, accumulable(x, dtype), axis)


@register
class Logcumsumexp(CompositeOp):
    """The logarithm of the running sum of exponentials."""

    type = "special_logcumsumexp"
    axis: int

    def decompose(self, x: Variable) -> Variable:
        def step(total: Variable, row: Variable) -> tuple[Variable, Variable]:
            total = logaddexp(total, row)
            return total, total

        axis, dtype = axis_of(x, self.axis), require_dtype("logcumsumexp", "f", x)
        if not x.ndim:
            return identity(x)
        rows = cast(movedim(x, axis, 0), FLOAT64)
        _, totals = scan(step, full(rows.shape[1:], -math.inf, FLOAT64), rows)
        return cast(movedim(totals, 0, axis), dtype)


@op_function
def logcumsumexp(x: Operand, axis: int) -> Variable:
    """`log(cumsum(exp(x), axis))`, without overflow."""
    return Logcumsumexp(axis=axis)(as_float(x))


def _shifted(products: Variable, axis: int) -> Variable:
    """Running products that leave out each element itself."""
    size = products.shape[axis]
    return slice_axis(pad_axis(products, axis, 1, size + 1, value=1), axis, 0, size)


@register
class Prod(ReduceOp):
    """The product along axes."""

    type = "prod"
    combiner = "multiply"

    def kernel(self, xp: ArrayModule, x: Array) -> Array:
        return xp.prod(x, self.axes, x.dtype, keepdims=self.keepdims)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        """What comes before each element times what comes after, which holds at zeros too."""
        kept = x.ndim - len(self.axes)
        last = range(kept, x.ndim)
        moved = movedim(x, self.axes, last)
        rows = reshape(moved, (*moved.shape[:kept], product(moved.shape[kept:])))
        before = _shifted(cumprod(rows, kept), kept)
        after = flip(_shifted(cumprod(flip(rows, kept), kept), kept), kept)
        return self.restored(g, x) * movedim(reshape(before * after, moved.shape), last, self.axes)


@op_function
def prod(
    x: Operand, axis: Axes = None, keepdims: bool = False, dtype: DTypeLike | None = None
) -> Variable:
    """The product along `axis`, by default of everything. Integers and bools give int64."""
    return Prod.over(accumulable(x, dtype), axis, keepdims)
