"""Reading and writing at positions that a tensor holds. Every index is checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, get_args

from ...framework import CompositeOp, Gradients, OperatorWithKernel, Variable, op_function, register
from ...framework.errors import ArgumentError, DTypeError, RunError, ShapeError
from ...framework.labels import AxisLabels, Labels
from ...framework.lowering import Builder, Combiner, Indices, Value, neutral
from ...framework.rewrite import rebuild_op
from ...framework.types import dims
from ...framework.types.dims import Size
from ...framework.types.dtypes import INT64, Array, ArrayModule, Number, is_float
from ...framework.types.shapes import TensorType, as_axis, replaced
from ..families import has_rows, on_all_rows, with_rows
from ..math.elementwise import where
from ..operands import Operand, as_indices, as_variable, require_dtype
from .creation import cast, full, iota, zeros, zeros_like
from .views import expand, reshape, slice_axis, transpose

Mode = Literal["replace", "add", "multiply", "maximum", "minimum"]
_REDUCTIONS: dict[str, Combiner] = {
    "sum": "add",
    "prod": "multiply",
    "mean": "add",
    "amax": "maximum",
    "amin": "minimum",
}


class IndexedOp(OperatorWithKernel):
    """An op whose second input holds positions along `axis` of its first.

    By default the index has the rank of the tensor, and each element stands for one element of it.
    With `whole`, the index has any rank, and each element stands for a whole slice.
    """

    can_fail = True
    axis: int
    whole: bool = False

    def _labels(self) -> tuple[Labels, Labels, Labels]:
        """Those of the tensor, of the index, and of the selected elements."""
        table = replaced(range(self.inputs[0].ndim), self.axis, None)
        own = [("index", axis) for axis in range(self.inputs[1].ndim if self.whole else 1)]
        picked = replaced(table, self.axis, *own)
        return table, own if self.whole else picked, picked

    def with_rows(
        self, rows: Size, x: Variable, index: Variable, *updates: Variable
    ) -> Sequence[Variable]:
        axis, (table, own, *_) = self.axis, self.inputs
        if not self.whole:
            return on_all_rows(self, rows, [x, index, *updates], axis=axis + 1)
        if not (updates or has_rows(x, table)):
            (found,) = rebuild_op(self, [x, index])
            return [transpose(found, [axis, *(at for at in range(found.ndim) if at != axis)])]
        x, terms = with_rows(x, table, rows), [with_rows(y, self.inputs[2], rows) for y in updates]
        if not has_rows(index, own):
            return rebuild_op(self, [x, index, *terms], axis=axis + 1)
        # Each row picks slices of a tensor of its own, which takes an index for each element.
        count = dims.product(own.shape)
        shape = (rows, *replaced(table.shape, axis, count))
        index = expand(reshape(index, (rows, *replaced([1] * table.ndim, axis, count))), shape)
        inputs = [x, index, *(reshape(y, shape) for y in terms)]
        (found,) = rebuild_op(self, inputs, axis=axis + 1, whole=False)
        return [reshape(found, (rows, *self.outputs[0].shape))]

    def _selected_shape(self, x: Variable, index: Variable) -> tuple[Size, ...]:
        self.axis = as_axis(self.axis, x.ndim)
        if index.dtype != INT64:
            raise DTypeError(f"{self.type} needs int64 indices, not {index}")
        what = f"{index} cannot index axis {self.axis} of {x}"
        self.require_at_most(dims.minimum(dims.product(index.shape), 1), x.shape[self.axis], what)
        if self.whole:
            return replaced(x.shape, self.axis, *index.shape)
        if index.ndim != x.ndim:
            raise ShapeError(f"{what}: their ranks differ")
        for axis in range(x.ndim):
            if axis != self.axis:
                too_long = f"{what}: it is longer on axis {axis}"
                self.require_at_most(index.shape[axis], x.shape[axis], too_long)
        return index.shape

    def _key(self, xp: ArrayModule, x: Array, index: Array) -> tuple[Any, ...]:
        """The NumPy index of the selected elements."""
        size = x.shape[self.axis]
        if (bad := index[(index < 0) | (index >= size)]).size:
            raise RunError(
                f"the index {bad[0]} is out of range for axis {self.axis} of size {size}"
            )
        if self.whole:
            return (slice(None),) * self.axis + (index,)
        return replaced(xp.ix_(*map(xp.arange, index.shape)), self.axis, index)

    def _locator(self, b: Builder, x: Value, index: Value) -> Any:
        """The function from the indices of a selected element to its indices in `x`."""
        size, unchecked = x.shape[self.axis], index

        def valid(i: Indices) -> Any:
            return b.apply(
                "bitwise_and",
                b.apply("greater_equal", unchecked[i], b.number(0, INT64)),
                b.apply("less", unchecked[i], b.position(size)),
            )

        index = b.checked(unchecked, valid)
        end = self.axis + (len(index.shape) if self.whole else 1)

        def locate(i: Indices) -> Indices:
            position = b.index(index[i[self.axis : end] if self.whole else i], size)
            return (*i[: self.axis], position, *i[end:])

        return locate


@register
class Gather(IndexedOp):
    """The elements, or whole slices, at the given positions along an axis."""

    type = "gather"
    linear_inputs = ((0,),)
    only_moves = True

    def axis_labels(self) -> AxisLabels:
        table, index, picked = self._labels()
        return AxisLabels([table, index], picked)

    def infer(self, x: Variable, index: Variable) -> TensorType:
        return TensorType(self._selected_shape(x, index), x.dtype)

    def kernel(self, xp: ArrayModule, x: Array, index: Array) -> Array:
        return x[self._key(xp, x, index)]

    def grad(self, g: Variable, out: Variable, x: Variable, index: Variable) -> Gradients:
        adjoint = Scatter(axis=self.axis, whole=self.whole, mode="add")
        return adjoint(zeros(x.shape, x.dtype), index, g), None

    def lower(self, b: Builder, x: Value, index: Value) -> Value:
        locate = self._locator(b, x, index)
        return b.compute(self.outputs[0].shape, lambda i: x[locate(i)])


@op_function
def gather(x: Operand, axis: int, index: Operand) -> Variable:
    """For each element of `index`, the element of `x` that has it as its position along `axis`."""
    return Gather(axis=axis)(as_variable(x), as_indices(index))


@op_function
def index_select(x: Operand, axis: int, index: Operand) -> Variable:
    """The slices of `x` at `index` along `axis`. The axes of `index` replace that axis."""
    return Gather(axis=axis, whole=True)(as_variable(x), as_indices(index))


@register
class Scatter(IndexedOp):
    """The adjoint of `gather`: combines updates into a copy of the tensor, in index order."""

    type = "scatter"
    needs_numpy = True
    mode: Mode = "replace"

    def axis_labels(self) -> AxisLabels:
        labels = self._labels()
        return AxisLabels(labels, labels[0], None if self.mode == "replace" else self.mode)

    def infer(self, x: Variable, index: Variable, updates: Variable) -> TensorType:
        self.linear_inputs = ((0, 2),) if self.mode in ("add", "replace") else ()
        if self.mode not in get_args(Mode):
            raise ArgumentError(f"scatter has no mode {self.mode!r}")
        shape = self._selected_shape(x, index)
        what = f"{updates} does not fit what {index} selects on axis {self.axis} of {x}"
        if updates.ndim != len(shape):
            raise ShapeError(f"{what}: that has the shape {dims.format_shape(shape)}")
        for size, wanted in zip(updates.shape, shape, strict=True):
            self.require_equal(size, wanted, what)
        return TensorType(x.shape, require_dtype(self.type, "bif", x, updates))

    def kernel(self, xp: ArrayModule, x: Array, index: Array, updates: Array) -> Array:
        result, key = x.copy(), self._key(xp, x, index)
        if self.mode == "replace":
            result[key] = updates
        else:
            getattr(xp, self.mode).at(result, key, updates)
        return result

    def grad(
        self, g: Variable, out: Variable, x: Variable, index: Variable, updates: Variable
    ) -> Gradients:
        pick = Gather(axis=self.axis, whole=self.whole)
        if self.mode == "add":
            return g, None, pick(g, index)
        if self.mode == "replace":
            for_updates = where(self._is_last(x, index, updates), pick(g, index), 0)
            return self(g, index, zeros(updates.shape, g.dtype)), None, for_updates
        if self.mode == "multiply":
            for_updates = self._factor_gradient(g, out, x, index, updates)
            return self(g, index, updates), None, for_updates
        stayed, won = x == out, updates == pick(out, index)
        count = Scatter(axis=self.axis, whole=self.whole, mode="add")
        share = g / count(cast(stayed, g.dtype), index, cast(won, g.dtype))
        return where(stayed, share, 0), None, where(won, pick(share, index), 0)

    def _is_last(self, x: Variable, index: Variable, updates: Variable) -> Variable:
        """Which updates no later one overwrites."""
        own = index.shape if self.whole else (index.shape[self.axis],)
        after = (1,) * (x.ndim - self.axis - 1)
        turns = expand(reshape(iota(dims.product(own)), (*own, *after)), updates.shape)
        last = self(zeros(x.shape, INT64), index, turns)
        return Gather(axis=self.axis, whole=self.whole)(last, index) == turns

    def _factor_gradient(
        self, g: Variable, out: Variable, x: Variable, index: Variable, updates: Variable
    ) -> Variable:
        """For each update, `g` times the other factors of its element.

        Zeros are counted and not divided by, so this and its own gradient are right there too.
        """
        pick = Gather(axis=self.axis, whole=self.whole)
        add = Scatter(axis=self.axis, whole=self.whole, mode="add")
        is_zero = updates == 0
        safe, own = where(is_zero, 1, updates), where(is_zero, updates, 0)
        count, total = (
            pick(add(zeros_like(x), index, v), index) for v in (cast(is_zero, x.dtype), own)
        )
        other_zero = where(count == 1, 1, where(count == 2, total - own, 0))
        at_zero = pick(g * self(x, index, safe), index) * other_zero
        return where(is_zero, at_zero, pick(g * out, index) / safe)

    def lower(self, b: Builder, x: Value, index: Value, updates: Value) -> Value:
        combiner: Combiner | None = None if self.mode == "replace" else self.mode
        ordered = range(self.axis, self.axis + (len(index.shape) if self.whole else 1))
        return b.scatter(combiner, x, updates, ordered, self._locator(b, x, index))


@op_function
def scatter(x: Operand, axis: int, index: Operand, src: Operand) -> Variable:
    """`x` with `src` written where `gather` would read. Of repeated indices the last one wins."""
    return _scatter(x, axis, index, src, "replace")


@op_function
def scatter_add(x: Operand, axis: int, index: Operand, src: Operand) -> Variable:
    """`x` with `src` added where `gather` would read."""
    return _scatter(x, axis, index, src, "add")


@op_function
def index_add(
    x: Operand, axis: int, index: Operand, source: Operand, *, alpha: Number = 1
) -> Variable:
    """`x` with `alpha * source` added where `index_select` would read."""
    x = as_variable(x)
    updates = _like(x, source) if alpha == 1 else _like(x, source) * alpha
    return Scatter(axis=axis, whole=True, mode="add")(x, as_indices(index), updates)


@register
class ScatterReduce(CompositeOp):
    """Combines updates into a copy of the tensor by their sum, product, mean or extreme."""

    type = "scatter_reduce"
    axis: int
    reduce: str
    include_self: bool = True

    def decompose(self, x: Variable, index: Variable, src: Variable) -> Variable:
        if self.reduce not in _REDUCTIONS:
            known = ", ".join(_REDUCTIONS)
            raise ArgumentError(
                f"scatter_reduce cannot reduce by {self.reduce!r}; use one of {known}"
            )
        mode = _REDUCTIONS[self.reduce]
        if not self.include_self:
            x = scatter(x, self.axis, index, neutral(mode, x.dtype))
        result = _scatter(x, self.axis, index, src, mode)
        if self.reduce != "mean":
            return result
        count = scatter_add(full(x.shape, self.include_self, INT64), self.axis, index, 1)
        count = where(count == 0, 1, count)
        return result / count if is_float(x.dtype) else cast(result // count, x.dtype)


@op_function
def scatter_reduce(
    x: Operand, axis: int, index: Operand, src: Operand, reduce: str, *, include_self: bool = True
) -> Variable:
    """`x` with `src` combined where `gather` would read, by `reduce`.

    That is "sum", "prod", "mean", "amax" or "amin". Without `include_self`, an element of `x`
    counts only where nothing is sent.
    """
    x = as_variable(x)
    op = ScatterReduce(axis=axis, reduce=reduce, include_self=bool(include_self))
    return op(x, as_indices(index), _like(x, src))


def _like(x: Variable, values: Operand) -> Variable:
    """A variable as it is, and anything else in the dtype of `x`."""
    if isinstance(values, (bool, int, float)):
        return full((), values, x.dtype)
    return values if isinstance(values, Variable) else cast(values, x.dtype)


def _scatter(x: Operand, axis: int, index: Operand, src: Operand, mode: Mode) -> Variable:
    x, index = as_variable(x), as_indices(index)
    updates = _like(x, src)
    if not updates.ndim:
        updates = expand(updates, index.shape)
    for position, (size, wanted) in enumerate(zip(updates.shape, index.shape, strict=False)):
        if size != wanted:  # As in PyTorch, what the index does not reach is left out.
            updates = slice_axis(updates, position, 0, wanted)
    return Scatter(axis=axis, mode=mode)(x, index, updates)
