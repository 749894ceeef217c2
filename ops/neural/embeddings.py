"""Looking up rows of a table, singly or in bags.

The work grows with the number of ids, not with the table, except for the counts that
`scale_grad_by_freq` needs. The table's gradient is always one `index_add` into zeros. Optimizers
recognize that form, and then update only the rows that were looked up.
"""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.lowering import Combiner, neutral
from ...framework.types import dims
from ...framework.types.dtypes import INT64, Number, extreme
from ...framework.types.shapes import as_int
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..operands import Operand, as_indices, as_variable, require_dtype
from ..reduce.cumulative import cumsum
from ..reduce.reduction import Max, Min, sum
from ..tensor.checks import check
from ..tensor.creation import cast, full, iota, zeros
from ..tensor.indexed import Scatter, index_add, index_select
from ..tensor.views import expand, pad_axis, reshape, slice_axis
from .options import float_inputs, given, require_choice, require_shape


def _column(x: Variable) -> Variable:
    return reshape(x, (*x.shape, 1))


class LookupOp(CompositeOp):
    padding_idx: int | None = None

    def validate(self, weight: Variable) -> None:
        if weight.ndim != 2:
            raise ShapeError(f"{self.type} needs a table [rows, features], not {weight}")
        if self.padding_idx is not None:
            index = as_int(self.padding_idx, "padding_idx")
            what = f"padding_idx {index} needs more rows than {weight} has"
            self.require_at_most(-index if index < 0 else index + 1, weight.shape[0], what)

    def checked(self, ids: Variable, weight: Variable) -> Variable:
        rows = weight.shape[0]
        message = "the id {value} is out of range for a table of {0} rows"
        return check(ids, (ids >= 0) & (ids < rows), message, rows)

    def unpadded(self, values: Variable, ids: Variable, weight: Variable, fill: Number) -> Variable:
        """`values`, which have a row for each id, with `fill` in those of the padding."""
        if self.padding_idx is None:
            return values
        padding = self.padding_idx + (weight.shape[0] if self.padding_idx < 0 else 0)
        return where(_column(ids) == padding, fill, values)

    def table_gradient(self, rows: Variable, ids: Variable, weight: Variable) -> Variable:
        rows = expand(self.unpadded(rows, ids, weight, 0), (*ids.shape, weight.shape[1]))
        return index_add(zeros(weight.shape, weight.dtype), 0, ids, rows)


@register
class Embedding(LookupOp):
    """The table's row for each id. That of `padding_idx` is read too, but gets no gradient."""

    type = "embedding"
    scale_grad_by_freq: bool = False

    def decompose(self, ids: Variable, weight: Variable) -> Variable:
        self.validate(weight)
        return index_select(weight, 0, self.checked(ids, weight))

    def grad(self, g: Variable, out: Variable, ids: Variable, weight: Variable) -> Gradients:
        ids = self.checked(ids, weight)
        if self.scale_grad_by_freq:
            counts = index_add(zeros(weight.shape[0], INT64), 0, ids, full(ids.shape, 1))
            g = g / cast(_column(index_select(counts, 0, ids)), g.dtype)
        return None, self.table_gradient(g, ids, weight)


@op_function
def embedding(
    ids: Operand,
    weight: Operand,
    padding_idx: int | None = None,
    *,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Variable:
    """The row of `weight` [rows, features] for each id. Row `padding_idx` gets no gradient.

    `scale_grad_by_freq` divides a row's gradient by how often its id occurs. `sparse` changes
    nothing: optimizers find sparse gradients themselves.
    """
    op = Embedding(padding_idx=padding_idx, scale_grad_by_freq=bool(scale_grad_by_freq))
    return op(as_indices(ids, "ids"), as_variable(weight))


class _Rows:
    """Bags that are the rows of 2-D ids."""

    def __init__(self, ids: Variable) -> None:
        self.shape = ids.shape

    def combine(self, values: Variable, mode: Combiner) -> Variable:
        """A row for each bag, from one for each id."""
        values = expand(values, (*self.shape, values.shape[-1]))
        if mode == "add":
            return sum(values, 1)
        return (Max if mode == "maximum" else Min)(axes=(1,), allow_empty=True)(values)

    def spread(self, values: Variable) -> Variable:
        """For each id, the row of its bag."""
        return reshape(values, (values.shape[0], 1, values.shape[1]))


class _Runs:
    """Bags that are runs of 1-D ids, each from an offset up to the next."""

    def __init__(self, ids: Variable, offsets: Variable, include_last_offset: bool) -> None:
        (length,), (count,) = ids.shape, offsets.shape
        places = iota(count)
        previous = slice_axis(pad_axis(offsets, 0, 1, count + 1), 0, 0, count)
        rules = {
            "the offsets must start at 0, not {value}": (places > 0) | (offsets == 0),
            "the offsets must not decrease, but fall to {value}": offsets >= previous,
            "the offset {value} lies beyond the {0} ids": offsets <= length,
        }
        if include_last_offset:
            message = "with include_last_offset, the last offset {value} must count the {0} ids"
            rules[message] = (places < count - 1) | (offsets == length)
        for message, valid in rules.items():
            offsets = check(offsets, valid, message, length)
        self.count = count - include_last_offset
        starts = index_add(zeros(length + 1, INT64), 0, offsets, full(count, 1))
        self.numbers = cumsum(slice_axis(starts, 0, 0, length), 0) - 1

    def combine(self, values: Variable, mode: Combiner) -> Variable:
        bags = full((self.count, values.shape[-1]), neutral(mode, values.dtype), values.dtype)
        values = expand(values, (*self.numbers.shape, values.shape[-1]))
        return Scatter(axis=0, whole=True, mode=mode)(bags, self.numbers, values)

    def spread(self, values: Variable) -> Variable:
        return index_select(values, 0, self.numbers)


@register
class EmbeddingBag(LookupOp):
    """The sum, mean or maximum of the table's rows in each bag of ids. An empty bag gives zeros."""

    type = "embedding_bag"
    mode: str = "mean"
    include_last_offset: bool = False

    def _bags(self, ids: Variable, offsets: Variable | None) -> _Rows | _Runs:
        return _Rows(ids) if offsets is None else _Runs(ids, offsets, self.include_last_offset)

    def _validate_bags(self, ids: Variable, offsets: Variable | None) -> None:
        if ids.ndim == 2 and offsets is not None:
            raise ArgumentError(f"each row of the 2-D ids {ids} is a bag, so offsets must be None")
        if ids.ndim == 2:
            return
        if ids.ndim != 1 or offsets is None or offsets.ndim != 1:
            raise ShapeError(
                "embedding_bag takes 2-D ids, or 1-D ids with 1-D offsets, "
                f"not the ids {ids} with the offsets {offsets}"
            )
        what = f"there are too few offsets in {offsets} to make a bag for the ids {ids}"
        least = dims.minimum(ids.shape[0], 1) + self.include_last_offset
        self.require_at_most(least, offsets.shape[0], what)

    def _sizes(self, bags: _Rows | _Runs, ids: Variable, weight: Variable) -> Variable:
        """How many ids each bag has that are not padding, as a column."""
        return bags.combine(self.unpadded(full((1,), 1), ids, weight, 0), "add")

    def decompose(
        self, ids: Variable, weight: Variable, offsets: Variable | None, factors: Variable | None
    ) -> Variable:
        self.validate(weight)
        self._validate_bags(ids, offsets)
        require_choice(self.mode, "mode", "sum", "mean", "max")
        if factors is not None and self.mode != "sum":
            raise ArgumentError(f"per_sample_weights need the mode 'sum', not {self.mode!r}")
        require_shape(self, factors, ids.shape, "per_sample_weights")
        require_dtype(self.type, "f", *given(weight, factors))
        bags, ids = self._bags(ids, offsets), self.checked(ids, weight)
        rows = index_select(weight, 0, ids)
        if self.mode == "max":
            highest = bags.combine(self.unpadded(rows, ids, weight, -math.inf), "maximum")
            return where(self._sizes(bags, ids, weight) > 0, highest, 0)
        rows = rows if factors is None else rows * _column(factors)
        totals = bags.combine(self.unpadded(rows, ids, weight, 0), "add")
        return totals if self.mode == "sum" else self._averaged(totals, bags, ids, weight)

    def _averaged(
        self, values: Variable, bags: _Rows | _Runs, ids: Variable, weight: Variable
    ) -> Variable:
        return values / cast(maximum(self._sizes(bags, ids, weight), 1), values.dtype)

    def grad(
        self, g: Variable, out: Variable, ids: Variable, weight: Variable, *others: Variable | None
    ) -> Gradients:
        offsets, factors = others
        bags, ids = self._bags(ids, offsets), self.checked(ids, weight)
        shares = bags.spread(self._averaged(g, bags, ids, weight) if self.mode == "mean" else g)
        rows, for_factors = index_select(weight, 0, ids), None
        if self.mode == "max":  # All of it goes to the first id that has the maximum.
            never = extreme(INT64, highest=True)
            places = self.unpadded(_column(iota(ids.shape[-1])), ids, weight, never)
            hits = where((rows == bags.spread(out)) | (rows != rows), places, never)
            shares = where(places == bags.spread(bags.combine(hits, "minimum")), shares, 0)
        if factors is not None:
            for_factors = sum(self.unpadded(shares * rows, ids, weight, 0), -1)
            shares = shares * _column(factors)
        return None, self.table_gradient(shares, ids, weight), None, for_factors


@op_function
def embedding_bag(
    ids: Operand,
    weight: Operand,
    offsets: Operand | None = None,
    *,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Variable:
    """The "sum", "mean" or "max" of the rows of `weight` in each bag of ids: [bags, features].

    Each row of 2-D `ids` is a bag. 1-D `ids` need `offsets`, where each bag starts; with
    `include_last_offset` they end in the number of ids. Ids equal to `padding_idx` are left out,
    and an empty bag gives zeros. `per_sample_weights` scale the rows of a sum. `sparse` changes
    nothing.
    """
    table, factors = float_inputs(weight, per_sample_weights)
    starts = None if offsets is None else as_indices(offsets, "offsets")
    op = EmbeddingBag(
        mode=mode, include_last_offset=bool(include_last_offset), padding_idx=padding_idx
    )
    return op(as_indices(ids, "ids"), table, starts, factors)
