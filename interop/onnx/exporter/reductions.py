"""Rules for reductions, products and sorting."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ops
from ....framework import Variable
from ....framework.types import dims
from ....framework.types.dims import Size, product
from ....framework.types.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float
from ....framework.types.shapes import TensorType, replaced
from ....ops import cast, reshape, transpose
from ....ops.linalg.contraction import Contract, contract
from ....ops.reduce.cumulative import CumulativeOp
from ....ops.reduce.ordering import Argsort
from ....ops.reduce.reduction import ReduceOp
from .rules import node, nodes, result, rule

# onnxruntime adds one by one, which is 1% off after millions of float32. Longer sums take float64.
LONGEST_SUM = 4096


def is_short(x: Variable, axes: Sequence[int]) -> bool:
    return dims.is_at_most(product(x.shape[axis] for axis in axes), LONGEST_SUM)


def _summable(x: Variable, axes: Sequence[int]) -> Variable:
    return cast(x, FLOAT64) if x.dtype == FLOAT32 and not is_short(x, axes) else x


def _reduced(op: ReduceOp, kind: str, x: Variable) -> Variable:
    return result(op, kind, x, op.axes, keepdims=int(op.keepdims)) if op.axes else x


def _as_rows(op: ReduceOp, x: Variable) -> Variable:
    """A matrix with a row for each result."""
    kept = [axis for axis in range(x.ndim) if axis not in op.axes]
    sizes = [product(x.shape[axis] for axis in group) for group in (kept, op.axes)]
    return reshape(transpose(x, [*kept, *op.axes]), sizes)


@rule("sum")
def _sum(op: ReduceOp, x: Variable) -> Variable:
    source = op.inputs[0].op
    counts = source is not None and source.type == "cast" and source.inputs[0].dtype == BOOL
    if is_float(x.dtype) or counts:
        return _reduced(op, "ReduceSum", _summable(x, op.axes))
    rows = _as_rows(op, x)  # onnxruntime reduces integers in float64, but multiplies them exactly.
    totals = contract("ij,j->i", rows, ops.ones(rows.shape[1:], x.dtype))
    return reshape(totals, op.outputs[0].shape)


@rule("prod")
def _prod(op: ReduceOp, x: Variable) -> Variable:
    if is_float(x.dtype):
        return _reduced(op, "ReduceProd", x)
    return reshape(_running_product(transpose(_as_rows(op, x)))[0], op.outputs[0].shape)


@rule("max", "min")
def _extreme(op: ReduceOp, x: Variable) -> Variable:
    found = _reduced(op, f"Reduce{op.type.title()}", x)
    if op.outputs[0].dtype == BOOL:  # Of nothing, that is the extreme of an integer.
        return found > 0
    if not is_float(x.dtype) or not op.axes:
        return found
    # ReduceMax skips NaN. The sum of the sizes does not, and otherwise bounds all the values.
    bound = _reduced(op, "ReduceL1", x)
    return ops.minimum(found, bound) if op.type == "max" else ops.maximum(found, -bound)


@rule("cumsum")
def _cumsum(op: CumulativeOp, x: Variable) -> Variable:
    return node("CumSum", _summable(x, [op.axis]), ops.full((), op.axis))


def _running_product(x: Variable) -> tuple[Variable, Variable]:
    """The product along the first axis, and those on the way."""
    return ops.scan(lambda total, row: (total * row,) * 2, ops.ones(x.shape[1:], x.dtype), x)


@rule("cumprod")
def _cumprod(op: CumulativeOp, x: Variable) -> Variable:
    x = cast(x, FLOAT64) if is_float(x.dtype) else x
    return ops.movedim(_running_product(ops.movedim(x, op.axis, 0))[1], 0, op.axis)


@rule("contract")
def _contract(op: Contract, x: Variable, y: Variable) -> Variable:
    """One MatMul, with the operands in the order that the result has."""
    first, second, wanted = op.labels
    sizes: dict[str, Size] = dict(zip(first + second, x.shape + y.shape, strict=True))
    if wanted and wanted[-1] not in second:
        x, y, first, second = y, x, second, first
    batch = [label for label in wanted if label in first and label in second]
    rows = [label for label in wanted if label not in second]
    columns = [label for label in wanted if label not in first]
    inner = [label for label in first if label not in wanted]

    def grouped(x: Variable, labels: str, groups: Sequence[Sequence[str]]) -> Variable:
        x = transpose(x, [labels.index(label) for group in groups for label in group])
        return reshape(x, [product(sizes[label] for label in group) for group in groups])

    # Where there is no batch, MatMul itself takes rows of any rank.
    x = grouped(x, first, [*batch, rows, inner] if batch or not rows else [*rows, inner])
    y = grouped(y, second, [*batch, inner, columns])
    order = batch + rows + columns
    found = node("MatMul", x, y, shape=(*x.shape[:-1], y.shape[-1]))
    found = reshape(found, [sizes[label] for label in order])
    return transpose(found, [order.index(label) for label in wanted])


def top(x: Variable, axis: int, count: Size, largest: bool) -> tuple[Variable, ...]:
    """The first values and indices in stable order, in which onnxruntime too has NaN largest."""
    types = [TensorType(replaced(x.shape, axis, count), dtype) for dtype in (x.dtype, INT64)]
    return nodes("TopK", [x, (count,)], types, axis=axis, largest=int(largest))


@rule("argsort")
def _argsort(op: Argsort, x: Variable) -> Variable:
    return top(x, x.ndim - 1, x.shape[-1], op.descending)[1]
