"""Sums of products: the one primitive behind matrix products, convolutions and einsum."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence

from ...framework import CompositeOp, Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.labels import AxisLabels
from ...framework.lowering import Builder, Value
from ...framework.rewrite import rebuild_op
from ...framework.types.dims import Size
from ...framework.types.dtypes import (
    FLOAT64,
    INT64,
    Array,
    ArrayModule,
    computing_dtype,
    is_half,
    is_integer,
)
from ...framework.types.shapes import TensorType
from ..families import has_rows
from ..operands import Operand, promoted, require_dtype
from ..tensor.creation import cast
from ..tensor.views import reshape, stretched


@register
class Contract(OperatorWithKernel):
    """An einsum of two operands, in which each label stands on two or three of the sides, once."""

    type = "contract"
    linear_inputs = ((0,), (1,))
    is_product = True
    equation: str
    unrounded: bool = False  # Half operands give their float32 sum as it is.

    @property
    def labels(self) -> tuple[str, str, str]:
        operands, _, result = self.equation.partition("->")
        first, _, second = operands.partition(",")
        return first, second, result

    @property
    def spare_label(self) -> str:
        return next(label for label in string.ascii_letters if label not in self.equation)

    def axis_labels(self) -> AxisLabels:
        return AxisLabels(self.labels[:2], self.labels[2], "add")

    def infer(self, x: Variable, y: Variable) -> TensorType:
        first, second, result = self.labels
        together = first + second + result
        if (
            (len(first), len(second)) != (x.ndim, y.ndim)
            or any(len(set(side)) != len(side) for side in self.labels)
            or any(together.count(label) < 2 for label in together)
        ):
            raise ShapeError(f"contract cannot apply {self.equation!r} to {x} and {y}")
        sizes: dict[str, Size] = dict(zip(first, x.shape, strict=True))
        for label, size in zip(second, y.shape, strict=True):
            what = f"cannot multiply {x} by {y}"
            sizes[label] = self.require_equal(sizes.get(label, size), size, what)
        shape, dtype = tuple(map(sizes.__getitem__, result)), require_dtype(self.type, "if", x, y)
        return TensorType(shape, computing_dtype(dtype) if self.unrounded else dtype)

    def kernel(self, xp: ArrayModule, x: Array, y: Array) -> Array:
        first, second, result = self.labels
        sizes = dict(zip(first + second, x.shape + y.shape, strict=True))
        batch = [label for label in result if label in first and label in second]
        rows = [label for label in result if label not in second]
        columns = [label for label in result if label not in first]
        inner = [label for label in first if label not in result]

        def stacked(array: Array, labels: str, *groups: list[str]) -> Array:
            order = [labels.index(label) for group in groups for label in group]
            shape = [math.prod(sizes[label] for label in group) for group in groups]
            return array.transpose(order).reshape(shape)

        found = _times(
            stacked(x, first, batch, rows, inner), stacked(y, second, batch, inner, columns)
        )
        order = batch + rows + columns
        found = found.reshape([sizes[label] for label in order])
        return found.transpose([order.index(label) for label in result])

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        first, second, result = self.labels
        g = cast(g, x.dtype)
        for_x, for_y = f"{result},{second}->{first}", f"{first},{result}->{second}"
        return contract(for_x, g, y), contract(for_y, x, g)

    def with_rows(self, rows: Size, x: Variable, y: Variable) -> Sequence[Variable]:
        row = self.spare_label
        first, second = (row * has_rows(*pair) for pair in zip((x, y), self.inputs, strict=True))
        equation = "{3}{0},{4}{1}->{5}{2}".format(*self.labels, first, second, row)
        return rebuild_op(self, [x, y], equation=equation)

    def lower(self, b: Builder, x: Value, y: Value) -> Value:
        (out,) = self.outputs
        # A product's sum has the dtype of its first operand, and is not slowed by this widening.
        first = x if x.dtype == out.dtype else b.compute(x.shape, lambda i: b.cast(x[i], out.dtype))
        return b.contract(first, y, self.labels, out.shape)


def _times(x: Array, y: Array) -> Array:
    """Integers have no quick product, so they go through float64 where that holds every sum."""
    if is_integer(x.dtype) and x.size and y.size:
        wide = x.astype(FLOAT64), y.astype(FLOAT64)
        if x.shape[-1] * abs(wide[0]).max() * abs(wide[1]).max() < 2**53:
            return (wide[0] @ wide[1]).astype(INT64).astype(x.dtype)
    return x @ y


@register
class Matmul(CompositeOp):
    type = "matmul"
    is_product = True

    def decompose(self, x: Variable, y: Variable) -> Variable:
        what = f"matmul cannot multiply {x} by {y}"
        if not x.ndim or not y.ndim:
            raise ShapeError(f"{what}: each needs at least one axis")
        require_dtype(self.type, "if", x, y)
        self.require_equal(x.shape[-1], y.shape[-min(y.ndim, 2)], what)
        rows, columns = "m" * (x.ndim > 1), "n" * (y.ndim > 1)
        return batched_contract(self, x, y, (f"{rows}k", f"k{columns}", rows + columns), what)


@op_function
def matmul(x: Operand, y: Operand) -> Variable:
    """The matrix product. Leading axes broadcast, and a vector counts as a row or a column."""
    return Matmul()(*stretched(promoted(x, y), own_axes=2))


def contract(equation: str, x: Variable, y: Variable, *, unrounded: bool = False) -> Variable:
    return Contract(equation=equation, unrounded=unrounded and is_half(x.dtype))(x, y)


def batched_contract(
    op: OperatorWithKernel,
    x: Variable,
    y: Variable,
    labels: tuple[str, str, str],
    what: str,
    unrounded: bool = False,
) -> Variable:
    """Contract the last axes by `labels`. The others broadcast, or `op` refuses with `what`."""
    first, second, result = labels
    batch = string.ascii_uppercase[: max(x.ndim - len(first), y.ndim - len(second))]
    left = dict(zip(batch[::-1], x.shape[: -len(first)][::-1], strict=False))
    right = dict(zip(batch[::-1], y.shape[: -len(second)][::-1], strict=False))
    for label in sorted(left.keys() & right.keys()):  # A side that broadcasts drops the axis.
        if left[label] != right[label] and 1 in (left[label], right[label]):
            del (left if left[label] == 1 else right)[label]
        else:
            op.require_equal(left[label], right[label], what)
    x = reshape(x, (*reversed(left.values()), *x.shape[-len(first) :]))
    y = reshape(y, (*reversed(right.values()), *y.shape[-len(second) :]))
    first, second = "".join(reversed(left)) + first, "".join(reversed(right)) + second
    return contract(f"{first},{second}->{batch}{result}", x, y, unrounded=unrounded)
