"""Keeps vector loads contiguous where a nest reads an array in another order than it is stored in.

In `y[i, j] = x[j, i] + z[i, j]`, neighbouring iterations of the inner loop read elements of `x`
that are a whole row apart, which we call reading across its *grain*. So `x` is first transposed by
a nest of its own, which a back end runs on small square tiles in registers. The sum then reads that
copy. A GPU needs no copy, since a block can turn a tile in its shared memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...framework.types.dims import ceil_divide
from ...framework.types.dtypes import BOOL
from ..ir import expr
from ..ir.expr import Expr, Guard, Read, Reduction, reads_of, walk
from ..ir.index import Var, count_of, flatten, unflatten
from ..ir.loops import TILE, Buffer, Store, Sweep
from ..ir.sizes import surely_at_most, typical
from .nests import Nest, with_reads_replaced

FEWEST_ELEMENTS = 1024
FEWEST_IN_TILES, SHORTEST_SIDE = 1 << 15, 16  # for a GPU
FAR = 32  # Elements that lie so many bytes apart are loaded separately.
STRIPE = 16  # One row of a transposing copy takes whole cache lines of this many elements.


def tiled(nest: Nest, along_source: Sequence[Var], along_target: Sequence[Var]) -> Nest | None:
    """A copy in the form for tiles, given the loops that run through each side contiguously."""
    source, target = Var(count_of(along_source)), Var(count_of(along_target))
    fills_tiles = all(surely_at_most(TILE, var.extent) for var in (source, target))
    if nest.store.buffer.dtype.itemsize > 4 or nest.store.buffer.dtype == BOOL or not fills_tiles:
        return None
    binding = unflatten(source.index, along_source) | unflatten(target.index, along_target)
    others = [var for var in nest.variables if var not in binding]
    nest = replace(nest.rewritten([*others, source, target], binding), alone=True, tiled=True)
    reads_in_order = all(read.at[0].stride(source) in (1, 2) for read in nest.store.reads)
    if nest.store.index.stride(target) != 1 or not reads_in_order:
        return None
    width = STRIPE * (16 if surely_at_most(target.extent, 4 * STRIPE) else 1)
    if not surely_at_most(width + 1, source.extent):
        return nest
    # The last stripe overlaps the one before it, which does a copy no harm.
    stripe, within = Var(ceil_divide(source.extent, width)), Var(width)
    overlap = (stripe.index + 1) // stripe.extent * (stripe.extent * width - source.extent)
    binding = {source: flatten([stripe, within]) - overlap}
    return nest.rewritten([*others, stripe, within, target], binding)


def with_the_grain(nest: Nest, copies: dict[Hashable, Buffer]) -> list[Nest]:
    """`nest`, after the copies that it needs and that `copies` does not hold yet."""
    guards = (x for x in walk(nest.store.roots) if isinstance(x, Guard))
    guarded = set(reads_of(guard.value for guard in guards))
    before: list[Nest] = []
    moved: dict[Read, Expr] = {}
    for read in (read for read in nest.store.reads if read not in guarded):
        (index,), loops = read.at, [var for var in nest.variables if var in read.variables]
        if len(loops) != len(index.terms) or any(var not in index.terms for var in loops):
            continue
        key = (read.source, index.offset, *((var.extent, index.terms[var]) for var in loops))
        if key not in copies and (copy := _transposing_copy(read, loops, nest)):
            before.append(copy)
            copies[key] = copy.store.buffer
        if key in copies:
            moved[read] = expr.read(copies[key], [flatten(loops)])
    return [*before, replace(nest, store=with_reads_replaced(nest.store, moved))]


def _transposing_copy(read: Read, loops: list[Var], reader: Nest) -> Nest | None:
    if typical(count_of(loops)) < FEWEST_ELEMENTS or loops[-1] is not reader.variables[-1]:
        return None
    run: list[Var] = []  # the loops that walk the source contiguously, until there are enough
    while not surely_at_most(TILE, count_of(run)):
        following = [
            var for var in loops if read.at[0].terms[var] == count_of(run) and var not in run
        ]
        if not following:
            return None
        run.insert(0, following[0])
    copy = Buffer(f"{read.source.name}.transposed", read.dtype, count_of(loops))
    nest = Nest(tuple(loops), Store(copy, flatten(loops), read), reader.origins[:1])
    return tiled(nest, run, loops[max(map(loops.index, run)) + 1 :])


def across_the_grain(sweep: Sweep) -> tuple[Var, list[Read]] | None:
    """Reads that are contiguous along another loop than the last, which the stores follow."""
    if sweep.ordered or len(sweep.variables) < 2 or any(store.when for store in sweep.stores):
        return None
    *others, last = sweep.variables
    if typical(last.extent) < SHORTEST_SIDE or typical(count_of(sweep.variables)) < FEWEST_IN_TILES:
        return None
    strided = [
        x
        for x in _certain_reads(sweep)
        if abs(typical(x.at[0].stride(last) or 0)) * x.dtype.itemsize >= FAR
    ]
    for var in (var for var in others if typical(var.extent) >= SHORTEST_SIDE):
        if reads := [x for x in strided if x.at[0].stride(var) == 1]:
            return var, reads
    return None


def _certain_reads(sweep: Sweep) -> list[Read]:
    """The reads that every iteration makes, and so may make early."""
    seen: dict[Expr, None] = {}
    stack = [root for store in sweep.stores for root in store.roots]
    while stack:
        if (x := stack.pop()) not in seen:
            seen[x] = None
            stack += () if isinstance(x, (Guard, Reduction)) else x.children
    return [x for x in seen if isinstance(x, Read)]
