"""Lowers a sum of products: to a `Product`, or to a plain reduction where tiles would not pay."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...framework.lowering import Indices
from ...framework.types.dims import Shape, product
from ...framework.types.dtypes import FLOAT32, computing_dtype, is_float, is_half
from . import expr
from .expr import Expr, Read, apply, narrowed, reads_of, widened
from .index import Index, Var, count_of, fresh_indices, variables_of
from .sizes import surely_at_most, typical
from .stages import Product, Stage

if TYPE_CHECKING:
    from .builder import StageBuilder

FEW_DOTS = 8  # So few products of contiguous rows are done before their operands would be packed.
# With a side this thin, a brief product gains more from fusing than from a library.
THIN, BRIEF_PRODUCT = 16, 1 << 22


def contract(
    b: StageBuilder, x: Stage, y: Stage, labels: tuple[str, str, str], shape: Shape
) -> Stage:
    first, second, result = labels
    sizes = dict(zip(first, x.shape, strict=True))
    summed = [label for label in first if label not in result]
    extents = tuple(sizes[label] for label in summed)

    def factors(outer: Indices, inner: Indices) -> tuple[Expr, Expr]:
        at = dict(zip([*result, *summed], outer + inner, strict=True))
        return x[[at[label] for label in first]], y[[at[label] for label in second]]

    axes, inner = fresh_indices(shape), fresh_indices(extents)
    left, right = map(narrowed, factors(axes, inner))
    own = [
        set(variables_of(axes)) & (a.variables - b.variables)
        for a, b in ((left, right), (right, left))
    ]
    dense = all(isinstance(side, Read) for side in (left, right)) and 0 not in shape + extents
    if b.target.product_library:
        thin = any(surely_at_most(count_of(side), THIN) for side in (*own, variables_of(inner)))
        are_few_dots = thin and typical(product([*shape, *extents])) <= BRIEF_PRODUCT
    else:
        along_rows = all(side[-1:] in summed for side in (first, second))
        are_few_dots = along_rows and surely_at_most(count_of(own[0] | own[1]), FEW_DOTS)
    if are_few_dots or not (dense and is_float(x.dtype) and all(own) and variables_of(inner)):
        # With a vector on one side no element is used twice, so tiles would gain nothing.
        def term(i: Indices, k: Indices) -> Expr:
            return apply("multiply", *map(widened, factors(i, k)))

        return b.converted(b.reduce("add", shape, extents, term, expr.fused_add), x.dtype)
    dtype = x.dtype  # A library rounds its sums by itself.
    if not b.target.multiplies(left.dtype) or left.dtype != right.dtype:
        left, right = (_from_wide_copy(b, side) for side in (left, right))
        dtype = computing_dtype(dtype)
    stage = b.stage(shape, dtype, axes)
    return b.converted(_product(b, stage, left, right, variables_of(inner)), x.dtype)


def _product(
    b: StageBuilder,
    stage: Stage,
    x: Expr,
    y: Expr,
    inner: tuple[Var, ...],
    bias: Expr | None = None,
    activation: str = "",
) -> Stage:
    reads = reads_of(filter(None, [x, y, bias]))
    depths = {read.source: read.source.depth for read in reads}
    return b.add(Product(stage, x, y, inner, b.op, depths, bias, activation), stage, reads)


def dense(b: StageBuilder, x: Stage, weight: Stage, bias: Stage, activation: str = "") -> Stage:
    """A dense layer as one call of a library. No size may be 0, and it needs several rows."""
    stage, (inner,) = (
        b.stage((*x.shape[:-1], *bias.shape), x.dtype),
        fresh_indices(x.shape[-1:]),
    )
    *rows, column = stage.axes

    def stored(operand: Stage, *at: Index) -> Expr:
        found = operand[at]
        is_dense = isinstance(found, Read) and found.variables.issuperset(variables_of(at))
        return found if is_dense else b.copy(operand)[at]

    left, right = stored(x, *rows, inner), stored(weight, column, inner)
    added = (b.copy(bias) if bias.is_view else bias)[[column]]
    return _product(b, stage, left, right, variables_of([inner]), added, activation)


def _from_wide_copy(b: StageBuilder, x: Expr) -> Expr:
    """A read of halves as one of a stored float32 copy, which later products share."""
    if not isinstance(x, Read) or not is_half(x.dtype):
        return x

    def wide_copy() -> Stage:
        copy = b.stage(x.source.shape, FLOAT32)
        copy.element = widened(x.source[copy.axes])
        return b.add(b.define(copy, copy.element), copy, [x])

    return b.shared(("wide copy", x.source), wide_copy)[x.at]
