"""Turns a matrix product or a convolution into a `Contraction`, and the copies that it needs.

Each loop of the product is put in one of four groups, by which operands it indexes: both and the
result (batch), only `a` (row), only `b` (column), or both but not the result (inner). Each group
becomes one loop, so that every product looks like a batch of `a @ b`.

Our own kernel reads `a` where it lies, and wants `b` as *panels*: strips of a few columns, which it
loads as vectors. A library such as cuBLAS wants two strided matrices. An operand that is not in the
right form is copied first. Where the result is too small to share among threads, a long inner sum
is cut into *parts*, which are added up afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...framework.types import dims
from ...framework.types.dims import Size, ceil_divide, exact_quotient, is_at_most
from ..ir import expr
from ..ir.expr import Read, Rewriter
from ..ir.index import ZERO, Index, Var, count_of, flatten, unflatten, variables_of
from ..ir.loops import Buffer, Contraction, Kind, Store
from ..ir.sizes import surely_at_most, typical
from ..ir.stages import Product
from ..target import Target
from .nests import SHORTEST_LAST_AXIS, Nest, memory_order, reduced_over
from .transposes import tiled

WIDEST_IN_PLACE = 512  # Rows of b that lie more bytes apart than this crowd few cache sets.
ENOUGH_TILES, PER_TILE = 16, 192 * 128
LEAST_PER_PART = 1024
SMALL_RESULT = 8192


class _Loops:
    """Several of a product's variables, which its kernel runs as the one loop `flat`."""

    def __init__(self, variables: list[Var]) -> None:
        self.variables, self.flat = variables, Var(count_of(variables))


@dataclass(frozen=True)
class _Panels:
    """Where a kernel finds b."""

    buffer: Buffer
    start: Index
    panel_stride: Size
    inner_stride: Size
    rows: Buffer | None = None  # See `Contraction.b_rows`.


def lower_product(
    product: Product, x: Read, y: Read, target: Target, convolution: tuple[bool, Var] | None
) -> tuple[list[Nest], list[Contraction | Nest]]:
    """The copies of the operands `x` and `y`, and what computes the product. Lays out its stage.

    For `convolution`, see `Layouts.convolutions`.
    """
    stage, (a, b) = product.stage, _orient(variables_of(product.stage.axes), x, y)
    if convolution:
        a, b = (x, y) if convolution[0] else (y, x)
    elif not target.product_library and _is_better_turned(product, a, b):
        a, b = b, a
    form = _MatrixForm(product, a, b, convolution and convolution[1])
    batch, row, column, inner = (group.flat for group in form.groups)
    width = target.panel_width(stage.dtype, column.extent)
    if target.product_library:
        a = form.as_matrices(a, form.rows)
        panels = form.where_it_lies(form.as_matrices(b, form.columns))
    else:
        a, panels = form.separable(a), form.in_place(b, width) or form.packed(b, width)

    whole = result = Buffer(stage.name, stage.dtype, stage.size)
    # A grouped convolution is a batch of products, whose results lie side by side in each pixel.
    outer = (form.rows, form.batches) if convolution else (form.batches, form.rows)
    loops = [var for group in (*outer, form.columns) for var in group.variables]
    places = [[loops.index(var) for var in axis.variables] for axis in stage.axes]
    stage.lay_out(whole, sorted(range(len(places)), key=places.__getitem__))
    part, after = Var(1 if target.product_library else _parts(batch, row, column, inner)), []
    if part.extent != 1:
        result = Buffer(f"{whole.name}.partial", whole.dtype, part.extent * whole.size)
        element = Var(whole.size)
        added = reduced_over("add", [part], expr.read(result, [flatten([part, element])]))
        after = [Nest((element,), Store(whole, element.index, added), form.origins)]
    total = Buffer("total", stage.dtype, 0, Kind.SCRATCH)
    value = expr.read(total, [column.index])
    if isinstance(product.bias, Read):
        value = expr.apply("add", value, expr.read(product.bias.source.buffer, [column.index]))
    moving = [var for var in (part, *(x.flat for x in outer), column) if var.extent != 1]
    kernel = Contraction(
        *(part, batch, row, column, inner),
        inner_per_part=ceil_divide(inner.extent, part.extent),
        a=expr.read(a.source, [form.index(a)]),
        b=panels.buffer,
        b_start=panels.start,
        panel_width=width,
        panel_stride=panels.panel_stride,
        inner_stride=panels.inner_stride,
        total=total,
        epilogue=(Store(result, flatten(moving), value),),
        origins=form.origins,
        b_rows=panels.rows,
        activation=product.activation,
    )
    return form.copies, [kernel, *after]


class _MatrixForm:
    """A product's loops in their four groups, and the copies that fit its operands to those."""

    def __init__(self, product: Product, a: Read, b: Read, last_column: Var | None) -> None:
        outer, only_b = variables_of(product.stage.axes), b.variables - a.variables
        columns = _column_order([v for v in outer if v in only_b], b)
        self.columns = _Loops(sorted(columns, key=lambda var: var is last_column))
        self.batches = _Loops([v for v in outer if v in b.variables & a.variables])
        self.rows = _Loops(memory_order([v for v in outer if v not in b.variables], [a]))
        self.inner = _Loops(memory_order(product.inner, [a]))
        self.groups = self.batches, self.rows, self.columns, self.inner
        self.origins = (product.origin,) if product.origin else ()
        self.copies: list[Nest] = []
        bindings = (unflatten(group.flat.index, group.variables) for group in self.groups)
        self._as_flat = Rewriter({var: at for found in bindings for var, at in found.items()})

    def index(self, x: Read) -> Index:
        return self._as_flat.index(x.at[0])

    def _copied(self, x: Read, slow: _Loops, fast: _Loops) -> Read:
        variables = (*self.batches.variables, *slow.variables, *fast.variables)
        copy = Buffer(f"{x.source.name}.copy", x.dtype, count_of(variables))
        self.copies.append(Nest(variables, Store(copy, flatten(variables), x), self.origins))
        return expr.read(copy, [flatten(variables)])

    def separable(self, a: Read) -> Read:
        """`a` if each term of its index depends on one group, and else such a copy."""
        groups = [set(group.variables) for group in self.groups]
        fits = all(any(atom.variables <= group for group in groups) for atom in a.at[0].terms)
        return a if fits else self._copied(a, self.rows, self.inner)

    def as_matrices(self, x: Read, own: _Loops) -> Read:
        """`x` if it is evenly spaced matrices with contiguous rows or columns, or such a copy."""
        terms, batch, inner = self.index(x).terms, self.batches.flat, self.inner
        if terms.keys() <= {batch, own.flat, inner.flat} and is_at_most(0, terms.get(batch, 0)):
            for fast, slow in ((inner.flat, own.flat), (own.flat, inner.flat)):
                if terms.get(fast) == 1 and surely_at_most(fast.extent, terms.get(slow, 0)):
                    return x
        by_columns = memory_order([*own.variables, *inner.variables], [x])[-1] in own.variables
        return self._copied(x, inner, own) if by_columns else self._copied(x, own, inner)

    def where_it_lies(self, b: Read) -> _Panels:
        """With each column as a panel."""
        index, column, inner = self.index(b), self.columns.flat, self.inner.flat
        start = Rewriter({column: ZERO, inner: ZERO}).index(index)
        return _Panels(b.source, start, index.terms.get(column, 0), index.terms.get(inner, 0))

    def in_place(self, b: Read, width: int) -> _Panels | None:
        index, column = self.index(b), self.columns.flat
        stride = index.stride(self.inner.flat)
        if stride is None or index.stride(column) != 1 or not exact_quotient(column.extent, width):
            return None
        near = abs(typical(stride)) * b.source.dtype.itemsize <= WIDEST_IN_PLACE
        return replace(self.where_it_lies(b), panel_stride=width) if near else None

    def packed(self, b: Read, width: int) -> _Panels:
        """Copy b into panels of `width` columns, each contiguous, the last padded with zeros."""
        batches, columns, inner = self.batches, self.columns, self.inner
        panel, lane = Var(ceil_divide(columns.flat.extent, width)), Var(width)
        panels = [panel] * (panel.extent != 1)
        column = flatten([*panels, lane])
        inside = [column * -1 + columns.flat.extent - 1]
        value = Rewriter(unflatten(column, columns.variables))(b)
        layout = [*batches.variables, *panels, *inner.variables, lane]
        packed = Buffer(f"{b.source.name}.packed", b.dtype, count_of(layout))
        store = Store(packed, flatten(layout), expr.guard(inside, value, expr.number(0, b.dtype)))
        steps = memory_order(inner.variables, [b])
        nest = Nest((*batches.variables, *panels, *steps, lane), store, self.origins, alone=True)
        if b.at[0].stride(columns.variables[-1]) == 1:  # Then the source is read in its own order.
            self.copies.append(replace(nest, variables=(*batches.variables, *steps, *panels, lane)))
        else:
            self.copies.append(tiled(nest, steps, [lane]) or nest)
        stride = inner.flat.extent * width
        start, matrix = batches.flat.index * (panel.extent * stride), [columns.flat, inner.flat]
        is_whole = self.index(b) == flatten(matrix) and b.source.size == count_of(matrix)
        return _Panels(packed, start, stride, width, b.source if is_whole else None)


def _orient(outer: Sequence[Var], x: Read, y: Read) -> tuple[Read, Read]:
    """Which operand is broadcast element by element, and which is loaded as vectors.

    The one with fewer axes of its own is the weights, if either is: a convolution's windows then
    stay in place, and its result is channels-last. Otherwise the result keeps its declared order.
    """
    own_x = [var for var in outer if var in x.variables - y.variables]
    own_y = [var for var in outer if var in y.variables - x.variables]
    if len(own_x) != len(own_y):
        return (x, y) if len(own_y) < len(own_x) else (y, x)
    return (x, y) if outer.index(own_y[-1]) > outer.index(own_x[-1]) else (y, x)


def _is_better_turned(product: Product, a: Read, b: Read) -> bool:
    """Whether `a` would fill vectors better, as in the gradient of a narrow layer's weights.

    The result then comes out transposed, which costs little if it is small beside the sum.
    """
    own = [a.variables - b.variables, b.variables - a.variables]
    if any(len(variables) != 1 for variables in own):
        return False
    ((row,), (column,)), size = own, product.stage.size
    return (
        surely_at_most(size, SMALL_RESULT)
        and surely_at_most(2 * column.extent, row.extent)
        and a.at[0].stride(row) == 1
        and not surely_at_most(count_of(product.inner), size)
    )


def _column_order(variables: list[Var], b: Read) -> list[Var]:
    """That of b, unless it ends in a window's taps: those who read the result need a long axis."""
    order = memory_order(variables, [b])
    longest = max(order, key=lambda var: typical(var.extent))
    if typical(order[-1].extent) >= SHORTEST_LAST_AXIS:
        return order
    return [*(var for var in order if var is not longest), longest]


def _parts(batch: Var, row: Var, column: Var, inner: Var) -> Size:
    """Into how many parts to cut a long sum, when the result alone is too small to share out."""
    result = count_of([batch, row, column])
    if (
        not surely_at_most(result, ENOUGH_TILES * PER_TILE)
        or typical(inner.extent) < 2 * LEAST_PER_PART
    ):
        return 1
    wanted = ENOUGH_TILES // max(-(-typical(result) // PER_TILE), 1)
    if wanted <= 3:  # Then parts are not worth losing the epilogue.
        return 1
    return dims.minimum(wanted, dims.maximum(inner.extent // LEAST_PER_PART, 1))
