"""Turns a matrix product or a convolution into a `Contraction`, and the copies that it needs.

Each loop of the product is put in one of four groups, by which operands it indexes: both and the
result (batch), only `a` (row), only `b` (column), or both but not the result (inner). Each group
becomes one loop, so that every product looks like a batch of `a @ b`.

Our own kernel reads `a` where it lies, and wants `b` as *panels*: strips of a few columns, which it
loads as vectors. A library such as cuBLAS wants two strided matrices. An operand that is not in the
right form is copied first. A microkernel for narrow types takes several elements of the inner loop
in a step, and those of `a` must then lie side by side. Where the result is too small to share among
threads, a long inner sum is cut into *parts*, which are added up afterwards.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...framework.types import dims
from ...framework.types.dims import Size, ceil_divide, exact_quotient, is_at_most
from ...framework.types.dtypes import INT16, is_half
from ..ir import expr
from ..ir.expr import Expr, Read, Rewriter
from ..ir.index import ZERO, Index, Var, count_of, flatten, unflatten, variables_of
from ..ir.loops import Buffer, Contraction, Kind, Store
from ..ir.sizes import surely_at_most, typical
from ..ir.stages import Product
from ..ir.terms import both, either, shift_left
from ..microkernel import Microkernel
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
    product: Product,
    x: Read,
    y: Read,
    scales: Expr | None,
    target: Target,
    convolution: tuple[bool, Var] | None,
) -> tuple[list[Nest], list[Contraction | Nest]]:
    """The copies of the operands `x` and `y`, and what computes the product. Lays out its stage.

    For `convolution`, see `Layouts.convolutions`.
    """
    stage, how = product.stage, product.microkernel
    if how or convolution:
        a, b = (x, y) if how or (convolution and convolution[0]) else (y, x)
    else:
        a, b = _orient(variables_of(stage.axes), x, y)
        if not target.product_library and _is_better_turned(product, a, b):
            a, b = b, a
    how = how or target.microkernel(b.dtype) or Microkernel(a.dtype, b.dtype, stage.dtype)
    form, packed_scales = _MatrixForm(product, a, b, convolution and convolution[1]), None
    width = how.width or target.panel_width(stage.dtype, form.columns.flat.extent)
    if target.product_library:
        a = form.as_matrices(a, form.rows)
        panels = form.where_it_lies(form.as_matrices(b, form.columns))
    elif how.depth == 1:
        a, panels = form.separable(a), form.in_place(b, width) or form.packed(b, width)
    else:
        a, width = form.in_steps(a, how.depth), max(width, target.lanes(stage.dtype))
        panels = form.packed(b, width, how)
        packed_scales = form.packed(scales, width).buffer if isinstance(scales, Read) else None
    batch, row, column, inner = (group.flat for group in form.groups)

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
        microkernel=how,
        scales=packed_scales,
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
        grouped = product.inner[-1] if product.scales else None
        self.inner = _Loops(
            sorted(memory_order(product.inner, [a]), key=lambda var: var is grouped)
        )
        self.origins = (product.origin,) if product.origin else ()
        self.copies: list[Nest] = []
        self._within = Var(1)  # a step
        self._in_steps: Callable[[Expr], Expr] = lambda x: x

    @property
    def groups(self) -> tuple[_Loops, ...]:
        return self.batches, self.rows, self.columns, self.inner

    def index(self, x: Read) -> Index:
        bindings = (unflatten(group.flat.index, group.variables) for group in self.groups)
        return Rewriter({var: at for found in bindings for var, at in found.items()}).index(x.at[0])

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

    def in_steps(self, a: Read, depth: int) -> Read:
        """Let the inner loops count steps of `depth` neighbours. Gives the first of each in `a`."""
        a, old, self._within = self.separable(a), self.inner, Var(depth)
        *slow, fast = old.variables
        if a.at[0].stride(fast) == 1 and (count := exact_quotient(fast.extent, depth)):
            self.inner = _Loops([*slow, step := Var(count)])
            self._in_steps = Rewriter({fast: flatten([step, self._within])})
            return expr.read(a.source, [Rewriter({fast: step.index * depth}).index(a.at[0])])
        self.inner = _Loops([step := Var(ceil_divide(old.flat.extent, depth))])
        place = flatten([step, self._within])
        rewrite = Rewriter(unflatten(place, old.variables))
        inside = place * -1 + old.flat.extent - 1
        self._in_steps = lambda x: expr.guard([inside], rewrite(x), expr.number(0, x.dtype))
        outer, length = [*self.batches.variables, *self.rows.variables], step.extent * depth
        copy = Buffer(f"{a.source.name}.copy", a.dtype, count_of(outer) * length)
        start, tail = flatten(outer) * length, Var(length - old.flat.extent)
        parts = [
            (old.variables, start, a),
            ([tail], start + old.flat.extent, expr.number(0, a.dtype)),
        ]
        for loops, first, value in parts[: 1 if tail.extent == 0 else 2]:
            store = Store(copy, first + flatten(loops), value)
            nest, rows = Nest((*outer, *loops), store, self.origins), self.rows.variables[-1:]
            self.copies.append((tiled(nest, rows, loops[-1:]) if value is a else None) or nest)
        return expr.read(copy, [start + step.index * depth])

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

    def _word(self, b: Expr, number: Index, how: Microkernel | None) -> Expr:
        """One of a step's words. Without a microkernel, it is the step's first element."""
        b = self._in_steps(b)
        if not how or how.per_word == 1:
            return Rewriter({self._within: number})(b)

        def part(at: int) -> Expr:
            x = Rewriter({self._within: number * how.per_word + at})(b)
            bits = expr.cast(expr.cast(x, INT16, "bitcast") if is_half(x.dtype) else x, how.word)
            return shift_left(both(bits, 2**how.bits - 1), how.shift(at))

        return functools.reduce(either, map(part, range(how.per_word)))

    def packed(self, b: Read, width: int, how: Microkernel | None = None) -> _Panels:
        """Copy b into panels of `width` columns, each contiguous, the last padded with zeros."""
        batches, columns, word = self.batches, self.columns, Var(how.words if how else 1)
        inner = [*self.inner.variables, *[word] * (word.extent != 1)]
        panel, lane = Var(ceil_divide(columns.flat.extent, width)), Var(width)
        panels = [panel] * (panel.extent != 1)
        column = flatten([*panels, lane])
        inside = [column * -1 + columns.flat.extent - 1]
        words = self._word(b, word.index if word in inner else ZERO, how)
        value = Rewriter(unflatten(column, columns.variables))(words)
        layout = [*batches.variables, *panels, *inner, lane]
        packed = Buffer(f"{b.source.name}.packed", value.dtype, count_of(layout))
        store = Store(
            packed, flatten(layout), expr.guard(inside, value, expr.number(0, value.dtype))
        )
        steps = memory_order(inner, expr.reads_of([words]))
        nest = Nest((*batches.variables, *panels, *steps, lane), store, self.origins, alone=True)
        if b.at[0].stride(columns.variables[-1]) == 1:  # Then the source is read in its own order.
            self.copies.append(replace(nest, variables=(*batches.variables, *steps, *panels, lane)))
        else:
            self.copies.append(tiled(nest, steps, [lane]) or nest)
        stride = count_of(inner) * width
        matrix = [*columns.variables, *self.inner.variables, self._within]
        as_rows = expr.read(
            b.source, [Rewriter({} if how else {self._within: ZERO}).index(flatten(matrix))]
        )
        is_whole = self._in_steps(b) is as_rows and b.source.size == count_of(matrix)
        start, rows = batches.flat.index * (panel.extent * stride), b.source if is_whole else None
        return _Panels(packed, start, stride, word.extent * width, rows)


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
        row.extent == 1
        or not surely_at_most(result, ENOUGH_TILES * PER_TILE)
        or typical(inner.extent) < 2 * LEAST_PER_PART
    ):
        return 1
    wanted = ENOUGH_TILES // max(-(-typical(result) // PER_TILE), 1)
    if wanted <= 3:  # Then parts are not worth losing the epilogue.
        return 1
    return dims.minimum(wanted, dims.maximum(inner.extent // LEAST_PER_PART, 1))
