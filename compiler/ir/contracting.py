"""Lowers a sum of products: to a `Product`, or to a plain reduction where tiles would not pay."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ...framework.lowering import Indices
from ...framework.types.dims import Shape, product
from ...framework.types.dtypes import computing_dtype, is_float, is_half
from . import expr
from .expr import Expr, Read, apply, narrowed, widened
from .index import Index, Var, count_of, fresh_indices, variables_of
from .narrow import codes_at, from_wide_copy, is_stored, narrow_product
from .sizes import surely_at_most, typical
from .stages import Stage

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
    steps, target = variables_of(inner), b.target
    if target.product_library:
        thin = any(surely_at_most(count_of(side), THIN) for side in (*own, steps))
        are_few_dots = thin and typical(product([*shape, *extents])) <= BRIEF_PRODUCT
    else:
        along_rows = all(side[-1:] in summed for side in (first, second))
        are_few_dots = along_rows and surely_at_most(count_of(own[0] | own[1]), FEW_DOTS)
    stage = b.stage(shape, computing_dtype(x.dtype), axes)
    may_tile = dense and bool(steps) and not are_few_dots
    if may_tile and not target.product_library and (found := _narrow(b, stage, left, right, steps)):
        return b.converted(found, x.dtype)
    has_tiles = is_float(x.dtype) or (x.dtype.itemsize >= 4 and not target.product_library)
    if not (may_tile and has_tiles and all(own)):
        # With a vector on one side no element is used twice, so tiles would gain nothing.
        def term(i: Indices, k: Indices) -> Expr:
            return apply("multiply", *map(widened, factors(i, k)))

        return b.converted(b.reduce("add", shape, extents, term, expr.fused_add), x.dtype)
    assert isinstance(left, Read) and isinstance(right, Read)
    if left.dtype != right.dtype or not target.multiplies(left.dtype):
        loops = *variables_of(axes), *steps
        left, right = (from_wide_copy(b, side, loops) for side in (left, right))
    elif target.product_library:  # It rounds its sums by itself.
        stage.dtype = x.dtype
    return b.converted(b.product(stage, left, right, steps), x.dtype)


def _narrow(b: StageBuilder, result: Stage, x: Any, y: Any, inner: tuple[Var, ...]) -> Stage | None:
    """The side that is packed stays narrow. That is the weights, or else the second."""
    if not (codes_at(x) or codes_at(y)):
        return None
    weights = [bool((codes := codes_at(side)) and is_stored(codes.code)) for side in (x, y)]
    if weights == [True, False]:
        x, y = y, x
    rows, columns = (one.variables - other.variables for one, other in ((x, y), (y, x)))
    # A single row pays only for weights that are packed once and for all.
    if not columns or not (rows or (any(weights) and y.source.codes)):
        return None
    if x.dtype == y.dtype and b.target.multiplies(x.dtype) and not y.source.codes:
        return None
    are_integers = all(
        (codes := codes_at(side)) and not is_half(codes.code.dtype) for side in (x, y)
    )
    return narrow_product(b, result, x, y, inner) if any(weights) or are_integers else None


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
    return b.product(stage, left, right, variables_of([inner]), bias=added, activation=activation)
