"""Turns a product of two stored operands into a contraction kernel, and nests that prepare it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..framework import dims
from ..framework.dims import Size, ceil_divide, exact_quotient
from . import expr
from .expr import Read, Rewriter
from .index import ZERO, Index, Var, count_of, flatten, typical, unflatten, variables_of
from .loops import Buffer, Contraction, Kind, Origins, Store, Target
from .nests import Nest, folded, memory_order
from .stages import Product

WIDEST_IN_PLACE = 512  # Rows of b that lie more bytes apart than this crowd few cache sets.
ENOUGH_TILES = 16
LEAST_PER_PART = 1024


@dataclass(frozen=True)
class Lowered:
    before: list[Nest]  # copies of the operands
    kernel: Contraction
    after: list[Nest]


def lower_product(product: Product, x: Read, y: Read, target: Target) -> Lowered:
    """`x` and `y` are the product's operands as reads of buffers. Lays out the product's stage."""
    stage, origins = product.stage, (product.origin,) if product.origin else ()
    outer = variables_of(stage.axes)
    a, b = _orient(outer, x, y)
    columns = memory_order([v for v in outer if v in b.variables - a.variables], [b])
    batches = [v for v in outer if v in b.variables and v not in columns]
    rows = memory_order([v for v in outer if v not in b.variables], [a])
    groups = (batches, rows, columns, memory_order(product.inner, [a]))
    batch, row, column, inner = flat = [Var(count_of(group)) for group in groups]
    binding = {
        v: i
        for var, group in zip(flat, groups, strict=True)
        for v, i in unflatten(var.index, group).items()
    }

    before: list[Nest] = []
    if not _is_separable(a.at[0], groups):
        a = _copied(a, [*batches, *rows, *groups[3]], origins, before)
    width = target.panel_width(stage.dtype, column.extent)
    rewrite = Rewriter(binding)
    b_index = rewrite.index(b.at[0])
    b_buffer, inner_stride, panel_stride = b.source, b_index.stride(inner), width
    if inner_stride is None or not _usable_in_place(b, b_index, column, inner_stride, width):
        before.append(_packed(b.source, b_index, batch, column, inner, width, origins))
        b_buffer, inner_stride, panel_stride = before[-1].store.buffer, width, inner.extent * width
        b_index = batch.index * (ceil_divide(column.extent, width) * panel_stride)

    result = Buffer(stage.name, stage.dtype, stage.size)
    place = {var: at for at, var in enumerate([*batches, *rows, *columns])}
    order = sorted(
        range(len(stage.axes)), key=lambda n: [place[v] for v in stage.axes[n].variables]
    )
    stage.lay_out(result, order)
    part, after = Var(_parts(batch, row, column, inner)), []
    if part.extent != 1:
        result, element = (
            Buffer(f"{stage.name}.partial", stage.dtype, part.extent * stage.size),
            Var(stage.size),
        )
        total = folded("add", [part], expr.read(result, [flatten([part, element])]))
        assert stage.buffer is not None
        after.append(Nest((element,), Store(stage.buffer, element.index, total), origins))
    sums = Buffer("total", stage.dtype, 0, Kind.SCRATCH)
    moving = [var for var in (part, batch, row, column) if var.extent != 1]
    kernel = Contraction(
        part, batch, row, column, inner,
        inner_per_part=ceil_divide(inner.extent, part.extent),
        a=expr.read(a.source, [rewrite.index(a.at[0])]),
        b=b_buffer,
        b_start=Rewriter({column: ZERO, inner: ZERO}).index(b_index),
        panel_width=width,
        panel_stride=panel_stride,
        inner_stride=inner_stride,
        total=sums,
        epilogue=(Store(result, flatten(moving), expr.read(sums, [column.index])),),
        origins=origins,
    )  # fmt: skip
    return Lowered(before, kernel, after)


def _orient(outer: Sequence[Var], x: Read, y: Read) -> tuple[Read, Read]:
    """Which operand is broadcast element by element, and which is loaded as vectors.

    The one with fewer axes of its own is the weights, if either is: a convolution's windows then
    stay in place, and its result is channels-last. Otherwise the result keeps its declared order.
    """
    own_x, own_y = (
        [v for v in outer if v in p.variables - q.variables] for p, q in ((x, y), (y, x))
    )
    if len(own_x) != len(own_y):
        return (x, y) if len(own_y) < len(own_x) else (y, x)
    return (x, y) if outer.index(own_y[-1]) > outer.index(own_x[-1]) else (y, x)


def _is_separable(index: Index, groups: Sequence[Sequence[Var]]) -> bool:
    return all(any(atom.variables <= set(group) for group in groups) for atom in index.terms)


def _copied(x: Read, variables: list[Var], origins: Origins, nests: list[Nest]) -> Read:
    copy = Buffer(f"{x.source.name}.copy", x.dtype, count_of(variables))
    nests.append(Nest(tuple(variables), Store(copy, flatten(variables), x), origins))
    return expr.read(copy, [flatten(variables)])


def _usable_in_place(b: Read, index: Index, column: Var, inner_stride: Size, width: int) -> bool:
    return (
        index.stride(column) == 1
        and exact_quotient(column.extent, width) is not None
        and abs(typical(inner_stride)) * b.dtype.itemsize <= WIDEST_IN_PLACE
    )


def _packed(
    source: Buffer, index: Index, batch: Var, column: Var, inner: Var, width: int, origins: Origins
) -> Nest:
    """Copy b into panels of `width` columns, each contiguous, the last one padded with zeros."""
    panel, lane = Var(ceil_divide(column.extent, width)), Var(width)
    layout = [var for var in (batch, panel, inner, lane) if var.extent != 1]
    position = flatten([var for var in (panel, lane) if var in layout])
    value = Rewriter({column: position})(expr.read(source, [index]))
    value = expr.guard([position * -1 + column.extent - 1], value, expr.number(0, source.dtype))
    packed = Buffer(f"{source.name}.packed", source.dtype, count_of(layout))
    # Walk the source in its own order, where its rows run along the columns.
    loops = (batch, inner, panel, lane) if index.stride(column) == 1 else layout
    return Nest(
        tuple(var for var in loops if var in layout), Store(packed, flatten(layout), value), origins
    )


def _parts(batch: Var, row: Var, column: Var, inner: Var) -> Size:
    """Into how many parts to cut a long sum, when the result alone is too small to share out."""
    result = count_of([batch, row, column])
    if not isinstance(result, int) or typical(inner.extent) < 2 * LEAST_PER_PART:
        return 1
    wanted = ENOUGH_TILES // ceil_divide(result, 48 * 64)
    if dims.is_at_most(wanted, 1):
        return 1
    return dims.minimum(wanted, dims.maximum(inner.extent // LEAST_PER_PART, 1))
