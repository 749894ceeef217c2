"""Splits a reduction in two where it has too few results to keep a GPU's threads busy.

The first step keeps one of the reduced loops, or the outer part of one, and the second reduces
that. A sum of `[2, 2**24]` along its rows becomes a sum of `[2, 528, 31776]` and one of `[2, 528]`.
"""

from __future__ import annotations

from dataclasses import replace

from ...framework.types.dims import Size, ceil_divide, exact_quotient
from ..ir import expr
from ..ir.index import Var, count_of, flatten
from ..ir.loops import Buffer
from ..ir.sizes import typical
from ..target import Target
from .nests import Nest

LONG_ROW, LONGEST_ROW = 1 << 12, 1 << 16
MANY_ELEMENTS = 1 << 19  # One block would take several microseconds for these.
ENOUGH_THREADS = 1 << 18
SHORTEST_SHARED, SHORTEST_OWN = 256, 32  # of a part that a team reduces, and that a thread does


def starves(rows: Size, length: Size, target: Target) -> bool:
    """Whether a team for each row would leave most of the device idle for long."""
    count, each = typical(rows), typical(length)
    is_long = each > LONGEST_ROW or (each >= LONG_ROW and count * each > MANY_ELEMENTS)
    return count < target.fewest_rows and is_long


def in_two_steps(nest: Nest, target: Target) -> tuple[Nest, Nest] | None:
    """None if one step fills the device, or if chunks of its leading loops will."""
    kept = [var for var in nest.variables if var in nest.store.index.variables]
    first, *others = reduced = [var for var in nest.variables if var not in kept]
    width, depth = typical(count_of(kept)), typical(count_of(reduced))
    leads, along_rows = nest.variables[0] is first, nest.variables[-1] in reduced
    if not along_rows:
        needed = not leads and width * depth >= MANY_ELEMENTS and 2 * width < ENOUGH_THREADS
        parts = min(ENOUGH_THREADS // max(width, 1), depth // SHORTEST_OWN)
    else:
        rows = count_of(kept or reduced[:-1])
        needed = bool(kept or others) and starves(
            rows, width * depth // max(typical(rows), 1), target
        )
        parts = min(target.most_chunks // max(width, 1), depth // (LONG_ROW // 2))
        if leads and kept and typical(count_of(others)) >= SHORTEST_SHARED and not nest.is_small:
            # Its rows are then those of the elementwise loops around it, and can be fused.
            needed, parts = True, max(typical(first.extent), 2)
    if not needed or parts < 2:
        return None
    if others and typical(first.extent) <= parts:
        return _keeping(nest, first)
    return _keeping(*_cut(nest, first, parts))


def _cut(nest: Nest, var: Var, parts: int) -> tuple[Nest, Var]:
    """The nest with `var` as two loops, and the outer one. Whole vectors fit into the inner."""
    assert nest.store.combiner
    unit = 8 if var is nest.variables[-1] else 1
    length = ceil_divide(typical(var.extent), parts * unit) * unit
    count = exact_quotient(var.extent, length) or ceil_divide(var.extent, length)
    at, cut = nest.variables.index(var), nest.split(var, length, count)
    inside = flatten(cut.variables[at : at + 2]) * -1 + var.extent - 1
    nothing = expr.neutral(nest.store.combiner, nest.store.value.dtype)
    store = replace(cut.store, value=expr.guard([inside], cut.store.value, nothing))
    return replace(cut, store=store), cut.variables[at]


def _keeping(nest: Nest, part: Var) -> tuple[Nest, Nest]:
    store = nest.store
    loops = tuple(var for var in nest.variables if var is part or var in store.index.variables)
    partial = Buffer(f"{store.buffer.name}.parts", store.buffer.dtype, count_of(loops))
    first = replace(nest, store=replace(store, buffer=partial, index=flatten(loops)))
    second = replace(store, value=expr.read(partial, [flatten(loops)]))
    return first, Nest(loops, second, nest.origins[-1:])
