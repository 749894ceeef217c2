"""Which values occur, and how often. The run binds the size of each result."""

from __future__ import annotations

from typing import NamedTuple

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Size, product
from ...framework.types.dtypes import FLOAT32, FLOAT64
from ...framework.types.shapes import SizeLike, as_axis, as_size
from ..control.loops import scan
from ..math.arithmetic import maximum
from ..neural.options import require_shape
from ..operands import Operand, as_indices, as_variable
from ..tensor.axes import flatten, movedim
from ..tensor.checks import bind_dim, check
from ..tensor.creation import cast, iota, ones_like, zeros, zeros_like
from ..tensor.indexed import index_add, index_select, scatter, scatter_add
from ..tensor.indexing import Nonzero
from ..tensor.views import in_shape, reshape
from .cumulative import cumsum
from .ordering import argsort
from .reduction import Max
from .statistics import any


class Groups(NamedTuple):
    firsts: Variable  # for each group, the position of its first member
    inverse: Variable  # for each member, the number of its group
    counts: Variable  # for each group, how many members it has


@register
class Unique(CompositeOp):
    """Groups equal slices along an axis, in sorted order. With `consecutive`, only neighbours.

    It gives where each group first occurs, the group of each slice, and the groups' sizes.
    """

    type = "unique"
    axis: int = 0
    consecutive: bool = False

    def decompose(self, x: Variable) -> Groups:
        x = movedim(x, as_axis(self.axis, x.ndim), 0)
        rows, places = reshape(x, (x.shape[0], product(x.shape[1:]))), iota(x.shape[0])
        order = places if self.consecutive else _row_order(rows)
        ranked = index_select(rows, 0, order)
        opens = any(ranked != index_select(ranked, 0, maximum(places - 1, 0)), 1) | (places == 0)
        firsts = index_select(order, 0, flatten(Nonzero()(opens)))
        groups = cumsum(opens, 0) - 1
        inverse = groups if self.consecutive else scatter(zeros_like(order), 0, order, groups)
        return Groups(firsts, inverse, scatter_add(zeros_like(firsts), 0, groups, 1))


def _row_order(rows: Variable) -> Variable:
    """The stable order of a matrix's rows: by the first column, then by the second, and so on."""
    if rows.shape[1] == 1:
        return argsort(flatten(rows))

    def refine(order: Variable, column: Variable) -> tuple[Variable, None]:
        return index_select(order, 0, argsort(index_select(column, 0, order))), None

    return scan(refine, iota(rows.shape[0]), rows.T, reverse=True)[0]


def grouped(x: Variable, axis: int | None, consecutive: bool = False) -> tuple[Variable, Groups]:
    """The distinct slices along `axis`, or without one the distinct elements, and their groups."""
    if axis is None:
        values, groups = grouped(flatten(x), 0, consecutive)
        return values, groups._replace(inverse=in_shape(groups.inverse, x.shape))
    groups = Groups(*Unique(axis=axis, consecutive=consecutive)(x))
    return index_select(x, axis, groups.firsts), groups


@op_function
def unique(
    x: Operand,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Variable | tuple[Variable, ...]:
    """The distinct elements, or slices along `axis`, always sorted. The run binds their number.

    `return_inverse` adds where each of the input's stands among them, and `return_counts` how often
    each occurs. No NaN equals another.
    """
    values, groups = grouped(as_variable(x), axis)
    more = [groups.inverse] * bool(return_inverse) + [groups.counts] * bool(return_counts)
    return (values, *more) if more else values


@register
class Bincount(CompositeOp):
    """The sum of the weights of each integer from 0 up to `size`. Without weights, its count."""

    type = "bincount"
    size: Size

    def decompose(self, x: Variable, weights: Variable | None) -> Variable:
        if x.ndim != 1:
            raise ShapeError(f"bincount takes a vector, not {x}")
        require_shape(self, weights, x.shape, "weights")
        x = check(x, x >= 0, "bincount cannot count the negative number {value}")
        terms = ones_like(x) if weights is None else weights
        return index_add(zeros(self.size, terms.dtype), 0, x, terms)


@op_function
def bincount(x: Operand, weights: Operand | None = None, minlength: SizeLike = 0) -> Variable:
    """How often each integer from 0 up occurs in a vector, or the sum of its `weights`.

    The run binds the length, which is at least `minlength`. Weights that are not float32 give
    float64.
    """
    x, least = as_indices(x, "the values of bincount"), as_size(minlength)
    if isinstance(least, int) and least < 0:
        raise ArgumentError(f"minlength must be at least 0, not {least}")
    if weights is not None and (weights := as_variable(weights)).dtype != FLOAT32:
        weights = cast(weights, FLOAT64)
    largest = Max.over(x, None, False, allow_empty=True)
    size = bind_dim(maximum(largest + 1, least), "bins")
    return Bincount(size=size)(x, weights)
