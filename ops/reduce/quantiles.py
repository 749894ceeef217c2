"""Medians and quantiles, which are read from the sorted elements."""

from __future__ import annotations

import math

import numpy as np

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types.dims import Shape
from ...framework.types.dtypes import FLOAT64, INT64, computing_dtype, extreme, is_float, promote
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..math.piecewise import isnan, lerp
from ..math.rounding import ceil, floor, round
from ..neural.options import as_real, require_choice
from ..operands import Operand, as_variable, require_dtype
from ..tensor.axes import axis_of, flatten, movedim
from ..tensor.checks import check
from ..tensor.creation import as_array, cast, constant, full, full_like
from ..tensor.indexed import gather
from ..tensor.views import in_shape, pad_axis
from .ordering import Sorted, argsort, sort
from .reduction import kept_shape, reduced_axes, sum

_ROUNDINGS = {"lower": floor, "higher": ceil, "nearest": round}
_EXACT_IN_FLOAT32 = 2**24


class RankOp(CompositeOp):
    """Picks by rank along `axis`, or among all elements. NaN wins, unless it is to `skip_nan`."""

    axis: int | None = None
    keepdims: bool = False
    skip_nan: bool = False

    def rows(self, x: Variable) -> Variable:
        """`x` with the elements of each result along its last axis."""
        axis = None if self.axis is None else axis_of(x, self.axis)
        rows = flatten(x) if axis is None or not x.ndim else movedim(x, axis, -1)
        empty = x if axis is None else f"axis {axis} of {x}"
        what = f"{self.type} of nothing is undefined, and {empty} has size 0"
        self.require_at_most(1, rows.shape[-1], what)
        return rows

    def result_shape(self, x: Variable) -> Shape:
        axes = reduced_axes(x, self.axis)
        others = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return kept_shape(x.shape, axes) if self.keepdims else others


def _numbers_in(rows: Variable) -> Variable:
    """How many elements of each row are not NaN. Sorted, they come first."""
    if not is_float(rows.dtype):
        return full((*rows.shape[:-1], 1), rows.shape[-1], INT64)
    return sum(~isnan(rows), -1, keepdims=True)


def _median_rank(rows: Variable, skip_nan: bool) -> Variable:
    numbers = _numbers_in(rows)
    middle = maximum(numbers - 1, 0) // 2
    return middle if skip_nan else where(numbers < rows.shape[-1], numbers, middle)


@register
class Median(RankOp):
    """The lower middle element along an axis, and where it came from."""

    type = "median"

    def decompose(self, x: Variable) -> Sorted:
        require_dtype(self.type, "if", x)
        rows, shape = self.rows(x), self.result_shape(x)
        indices = gather(argsort(rows), -1, _median_rank(rows, self.skip_nan))
        return Sorted(in_shape(gather(rows, -1, indices), shape), in_shape(indices, shape))


@register
class MedianOfAll(CompositeOp):
    """The lower middle of all elements. Those that equal it share the gradient evenly."""

    type = "median_of_all"
    keepdims: bool = False
    skip_nan: bool = False

    def decompose(self, x: Variable) -> Variable:
        require_dtype("median", "if", x)
        row = flatten(x)
        of_nothing = math.nan if is_float(x.dtype) else extreme(x.dtype, highest=False)
        ranked = pad_axis(sort(row).values, 0, 0, row.shape[0] + 1, value=of_nothing)
        middle = gather(ranked, 0, _median_rank(row, self.skip_nan))
        return in_shape(middle, (1,) * x.ndim if self.keepdims else ())

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        hit = (x == out) | (isnan(x) & isnan(out))
        return where(hit, g / sum(hit), 0)


@op_function
def median(x: Operand, axis: int | None = None, keepdims: bool = False) -> Variable | Sorted:
    """The middle element, or the lower of two. Along an `axis` it gives `(values, indices)`."""
    if axis is None:
        return MedianOfAll(keepdims=bool(keepdims))(as_variable(x))
    return Sorted(*Median(axis=axis, keepdims=bool(keepdims))(as_variable(x)))


@register
class Quantile(RankOp):
    """The values below which the fractions `q` of the elements along an axis lie."""

    type = "quantile"
    interpolation: str = "linear"

    def decompose(self, x: Variable, q: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        require_choice(self.interpolation, "interpolation", "linear", "midpoint", *_ROUNDINGS)
        if q.ndim > 1:
            raise ShapeError(f"quantile takes one number or a vector for q, not {q}")
        rows = self.rows(x)
        ranked, ranks = sort(rows).values, self._ranks(rows, q)

        def at(ranks: Variable) -> Variable:
            return gather(ranked, -1, cast(ranks, INT64))

        if self.interpolation in _ROUNDINGS:
            found = at(_ROUNDINGS[self.interpolation](ranks))
        else:
            is_linear = self.interpolation == "linear"
            weights = ranks - floor(ranks) if is_linear else full_like(ranks, 0.5)
            found = lerp(at(floor(ranks)), at(ceil(ranks)), cast(weights, x.dtype))
        return in_shape(movedim(found, -1, 0), (*q.shape, *self.result_shape(x)))

    def _ranks(self, rows: Variable, q: Variable) -> Variable:
        """Where each `q` lies in each sorted row.

        They are rounded to the operands' precision, so that 0.7 of ten steps is 7 in float32 too,
        except in rows so long that this would lose positions.
        """
        q = check(q, (q >= 0) & (q <= 1), "q must be from 0 to 1, not {value}")
        numbers, size = _numbers_in(rows), rows.shape[-1]
        exact = cast(q, FLOAT64) * maximum(numbers - 1, 0)
        rounded = cast(exact, promote(q.dtype, rows.dtype))
        ranks = where(numbers <= _EXACT_IN_FLOAT32, rounded, exact)
        return ranks if self.skip_nan else where(numbers < size, size - 1, ranks)


def fractions(q: Operand, x: Variable) -> Variable:
    """`q` as a variable. Numbers take the precision of `x`, which decides ranks on the border."""
    if isinstance(q, Variable):
        return q
    for fraction in np.ravel(as_array(q, FLOAT64)).tolist():
        as_real(fraction, "q", 0, 1)
    return constant(q, computing_dtype(x.dtype))


@op_function
def quantile(
    x: Operand,
    q: Operand,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    interpolation: str = "linear",
) -> Variable:
    """The value below which the fraction `q` of the elements lies, along `axis` or of all.

    A vector `q` adds a first axis. Between two elements, `interpolation` is "linear", "midpoint",
    "lower", "higher" or "nearest".
    """
    x = as_variable(x)
    op = Quantile(axis=axis, keepdims=bool(keepdims), interpolation=interpolation)
    return op(x, fractions(q, x))
