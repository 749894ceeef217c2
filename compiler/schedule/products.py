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
from ...framework.types.dims import Size, ceil_divide, exact_quotient
from ..ir import expr
from ..ir.expr import Read, Rewriter
from ..ir.index import ZERO, Index, Var, count_of, flatten, typical, unflatten, variables_of
from ..ir.loops import Buffer, Contraction, Kind, Origins, Store
from ..ir.stages import Product
from ..target import Target
from .nests import SHORTEST_LAST_AXIS, Nest, memory_order, reduced_over
from .transposes import tiled

WIDEST_IN_PLACE = 512  # Rows of b that lie more bytes apart than this crowd few cache sets.
ENOUGH_TILES = 16
LEAST_PER_PART = 1024


@dataclass(frozen=True)
class Lowered:
    before: list[Nest]  # copies of the operands
    kernel: Contraction
    after: list[Nest]


@dataclass(frozen=True)
class _Loops:
    """Several of a product's variables, which its kernel runs as the one loop `flat`."""

    variables: list[Var]
    flat: Var

    @staticmethod
    def of(variables: list[Var]) -> _Loops:
        return _Loops(variables, Var(count_of(variables)))


@dataclass(frozen=True)
class _Panels:
    """Where a kernel finds b."""

    buffer: Buffer
    start: Index
    panel_stride: Size
    inner_stride: Size


def lower_product(product: Product, x: Read, y: Read, target: Target) -> Lowered:
    """`x` and `y` are the product's operands as reads of buffers. Lays out the product's stage."""
    stage, origins = product.stage, (product.origin,) if product.origin else ()
    outer = variables_of(stage.axes)
    a, b = _orient(outer, x, y)
    columns = _Loops.of(_column_order([v for v in outer if v in b.variables - a.variables], b))
    batches = _Loops.of([v for v in outer if v in b.variables & a.variables])
    rows = _Loops.of(memory_order([v for v in outer if v not in b.variables], [a]))
    inner = _Loops.of(memory_order(product.inner, [a]))
    groups = (batches, rows, columns, inner)
    as_flat = Rewriter(
        {v: i for g in groups for v, i in unflatten(g.flat.index, g.variables).items()}
    )

    before: list[Nest] = []
    width = target.panel_width(stage.dtype, columns.flat.extent)
    if target.product_library:
        a, b = (
            _as_matrices(x, batches, own, inner, as_flat, origins, before)
            for x, own in ((a, rows), (b, columns))
        )
        panels = _columns(b.source, as_flat.index(b.at[0]), columns.flat, inner.flat)
    else:
        if not _is_separable(a.at[0], [group.variables for group in groups]):
            a = _copied(a, [*batches.variables, *rows.variables, *inner.variables], origins, before)
        panels = _in_place(b.source, as_flat.index(b.at[0]), columns.flat, inner.flat, width)
        if panels is None:
            panels = _packed(b, batches, columns, inner, width, origins, before)

    whole = Buffer(stage.name, stage.dtype, stage.size)
    loops = [var for group in groups for var in group.variables]
    places = [[loops.index(var) for var in axis.variables] for axis in stage.axes]
    stage.lay_out(whole, sorted(range(len(places)), key=places.__getitem__))
    part = Var(1 if target.product_library else _parts(*(group.flat for group in groups)))
    result, after = (whole, []) if part.extent == 1 else _in_parts(whole, part, origins)
    total = Buffer("total", stage.dtype, 0, Kind.SCRATCH)
    moving = [var for var in (part, batches.flat, rows.flat, columns.flat) if var.extent != 1]
    kernel = Contraction(
        part,
        *(group.flat for group in groups),
        inner_per_part=ceil_divide(inner.flat.extent, part.extent),
        a=expr.read(a.source, [as_flat.index(a.at[0])]),
        b=panels.buffer,
        b_start=panels.start,
        panel_width=width,
        panel_stride=panels.panel_stride,
        inner_stride=panels.inner_stride,
        total=total,
        epilogue=(Store(result, flatten(moving), expr.read(total, [columns.flat.index])),),
        origins=origins,
    )
    return Lowered(before, kernel, after)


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


def _column_order(variables: list[Var], b: Read) -> list[Var]:
    """That of b, unless it ends in a window's taps: those who read the result need a long axis."""
    order = memory_order(variables, [b])
    longest = max(order, key=lambda var: typical(var.extent))
    if typical(order[-1].extent) >= SHORTEST_LAST_AXIS:
        return order
    return [*(var for var in order if var is not longest), longest]


def _is_separable(index: Index, groups: Sequence[Sequence[Var]]) -> bool:
    return all(any(atom.variables <= set(group) for group in groups) for atom in index.terms)


def _copied(x: Read, variables: list[Var], origins: Origins, nests: list[Nest]) -> Read:
    copy = Buffer(f"{x.source.name}.copy", x.dtype, count_of(variables))
    nests.append(Nest(tuple(variables), Store(copy, flatten(variables), x), origins))
    return expr.read(copy, [flatten(variables)])


def _as_matrices(
    x: Read,
    batches: _Loops,
    own: _Loops,
    inner: _Loops,
    as_flat: Rewriter,
    origins: Origins,
    nests: list[Nest],
) -> Read:
    """`x` if it is evenly spaced matrices with contiguous rows or columns, and else such a copy."""
    terms = as_flat.index(x.at[0]).terms
    if terms.keys() <= {batches.flat, own.flat, inner.flat}:
        for fast, slow in ((inner.flat, own.flat), (own.flat, inner.flat)):
            apart = terms.get(fast) == 1 and dims.is_at_most(fast.extent, terms.get(slow, 0))
            if apart and dims.is_at_most(0, terms.get(batches.flat, 0)):
                return x
    fastest = memory_order([*own.variables, *inner.variables], [x])[-1]
    slow, fast = (inner, own) if fastest in own.variables else (own, inner)
    return _copied(x, [*batches.variables, *slow.variables, *fast.variables], origins, nests)


def _columns(source: Buffer, index: Index, column: Var, inner: Var) -> _Panels:
    start = Rewriter({column: ZERO, inner: ZERO}).index(index)
    return _Panels(source, start, index.terms[column], index.terms[inner])


def _in_place(source: Buffer, index: Index, column: Var, inner: Var, width: int) -> _Panels | None:
    stride = index.stride(inner)
    if stride is None or index.stride(column) != 1 or not exact_quotient(column.extent, width):
        return None
    if abs(typical(stride)) * source.dtype.itemsize > WIDEST_IN_PLACE:
        return None
    return _Panels(source, Rewriter({column: ZERO, inner: ZERO}).index(index), width, stride)


def _packed(
    b: Read,
    batches: _Loops,
    columns: _Loops,
    inner: _Loops,
    width: int,
    origins: Origins,
    nests: list[Nest],
) -> _Panels:
    """Copy b into panels of `width` columns, each contiguous, the last one padded with zeros."""
    panel, lane = Var(ceil_divide(columns.flat.extent, width)), Var(width)
    panels = [panel] * (panel.extent != 1)
    column = flatten([*panels, lane])
    inside = [column * -1 + columns.flat.extent - 1]
    value = Rewriter(unflatten(column, columns.variables))(b)
    layout = [*batches.variables, *panels, *inner.variables, lane]
    packed = Buffer(f"{b.source.name}.packed", b.dtype, count_of(layout))
    store = Store(packed, flatten(layout), expr.guard(inside, value, expr.number(0, b.dtype)))
    steps = memory_order(inner.variables, [b])
    nest = Nest((*batches.variables, *panels, *steps, lane), store, origins, alone=True)
    if b.at[0].stride(columns.variables[-1]) == 1:  # Then the source is read in its own order.
        nests.append(replace(nest, variables=(*batches.variables, *steps, *panels, lane)))
    else:
        nests.append(tiled(nest, steps, [lane]) or nest)
    stride = inner.flat.extent * width
    return _Panels(packed, batches.flat.index * (panel.extent * stride), stride, width)


def _in_parts(whole: Buffer, part: Var, origins: Origins) -> tuple[Buffer, list[Nest]]:
    """A buffer for the result of each part, and the nest that adds them up."""
    parts = Buffer(f"{whole.name}.partial", whole.dtype, part.extent * whole.size)
    element = Var(whole.size)
    total = reduced_over("add", [part], expr.read(parts, [flatten([part, element])]))
    return parts, [Nest((element,), Store(whole, element.index, total), origins)]


def _parts(batch: Var, row: Var, column: Var, inner: Var) -> Size:
    """Into how many parts to cut a long sum, when the result alone is too small to share out."""
    result = count_of([batch, row, column])
    if not isinstance(result, int) or typical(inner.extent) < 2 * LEAST_PER_PART:
        return 1
    wanted = ENOUGH_TILES // ceil_divide(result, 192 * 128)
    if dims.is_at_most(wanted, 3):  # Then parts are not worth losing the epilogue.
        return 1
    return dims.minimum(wanted, dims.maximum(inner.extent // LEAST_PER_PART, 1))
