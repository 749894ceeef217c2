"""Nests, and the ways to rearrange one. A nest is a set of nested loops around a single store:

    for i < batch, j < 512:
        y[512 * i + j] = exp(x[512 * i + j])

It is the unit that `fusion` works with. To be shared among threads, or fused with another, a nest
is cut into *rows*: its outer loops become one loop over rows, and the rest run inside each row.

The functions here split, merge and reorder a nest's loops, and choose the loops of a reduction. A
reduction across rows becomes two nests: in the first each chunk of rows makes a partial result, and
the second combines those. Chunks depend on sizes alone, so the number of threads changes no bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...framework.lowering import Combiner
from ...framework.types import dims
from ...framework.types.dims import Size, exact_quotient
from ...framework.types.dtypes import FLOAT32, FLOAT64
from ..ir import expr
from ..ir.expr import Expr, Guard, Read, Rewriter, cost_of
from ..ir.index import Index, Loaded, Quotient, Var, count_of, flatten, unflatten
from ..ir.loops import CHUNK, Buffer, Kind, Origins, Store, Sweep
from ..ir.sizes import few, surely_at_most, typical
from ..target import Target

SHORTEST_ROW = 128  # In shorter ones, finding a row's addresses takes as long as its work.
SHORTEST_LAST_AXIS = 8
ENOUGH_ROWS = 16  # to share among threads
MOST_SUMMED_ROWS = 1024  # A chunk adds its rows one by one, so its sums must stay short.
SMALL = 4096  # Work that is not worth a second thread, in elements.


@dataclass(frozen=True, eq=False)
class Nest:
    variables: tuple[Var, ...]  # outermost first
    store: Store
    origins: Origins
    ordered: frozenset[Var] = frozenset()
    commits: bool = False
    scatters: bool = False
    undoes: bool = False
    is_brief: bool = False  # See `Definition.is_brief`.
    alone: bool = False  # It prepares an operand, so it runs by itself, just before that is needed.
    tiled: bool = False  # See `Sweep.tiled`.
    chunks: str | None = None  # If each chunk makes a partial result: the dim that counts them.

    @cached_property
    def count(self) -> Size:
        return count_of(self.variables)

    @cached_property
    def work(self) -> Size:
        """Roughly its cost, in additions."""
        return self.count * (cost_of(self.store.roots) + 2 * len(self.store.reads) + 2)

    @property
    def is_small(self) -> bool:
        return surely_at_most(self.work, 8 * SMALL)

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        """What it reads. A store that changes only some elements counts as reading them."""
        found = [(read.source, read.at[0]) for read in self.store.reads]
        return [*found, (self.store.buffer, self.store.index)] if self.patches else found

    @property
    def patches(self) -> bool:
        return bool(self.ordered) or self.scatters

    @cached_property
    def parallel(self) -> tuple[Var, ...]:
        """The leading variables that may be cut into rows."""
        if self.tiled:
            return self.variables[:-2]
        for at, var in enumerate(self.variables):
            reduced = self.store.combiner is not None and var not in self.store.index.variables
            if var in self.ordered or reduced != bool(self.chunks):
                return self.variables[:at]
        return self.variables

    @cached_property
    def row_loops(self) -> int:
        """How many loops make the most rows that still have a loop of their own."""
        return len(self.parallel) - (len(self.parallel) == len(self.variables) > 1)

    @cached_property
    def rows(self) -> Size:
        """The number of rows that it would choose: as many as leaves them long."""
        count = self.row_loops
        while (
            not self.tiled
            and typical(count_of(self.variables[count:])) < SHORTEST_ROW
            and few(count_of(self.variables[: max(count - 1, 0)])) >= ENOUGH_ROWS
            and not (self.chunks and sums_too_many(count_of(self.parallel[count - 1 :])))
        ):
            count -= 1
        return count_of(self.variables[:count])

    def rewritten(self, variables: Sequence[Var], binding: dict[Var, Index]) -> Nest:
        indices = (binding.get(var, var.index) for var in self.ordered)
        ordered = frozenset(var for index in indices for var in index.variables)
        store = self.store.rewritten(Rewriter(binding))
        return replace(self, variables=tuple(variables), store=store, ordered=ordered)

    def split(self, var: Var, inner_extent: Size, outer_extent: Size) -> Nest:
        outer, inner, at = Var(outer_extent), Var(inner_extent), self.variables.index(var)
        variables = (*self.variables[:at], outer, inner, *self.variables[at + 1 :])
        return self.rewritten(variables, {var: flatten([outer, inner])})

    def for_row(self, row: Var) -> Nest | None:
        """What it does for one row, or None if it cannot be cut into that many."""
        left = row.extent
        for at, var in enumerate((*self.parallel, None)):
            if left == 1:
                binding = unflatten(row.index, self.variables[:at])
                return self.rewritten(self.variables[at:], binding)
            if var is None:
                break
            if (rest := exact_quotient(left, var.extent)) is None:
                inner = exact_quotient(var.extent, left)
                return None if inner is None else self.split(var, inner, left).for_row(row)
            left = rest
        return None


def sums_too_many(terms: Size) -> bool:
    return not surely_at_most(terms, MOST_SUMMED_ROWS)


def _divided(variables: Sequence[Var], stores: Iterable[Store]) -> tuple[Var, Size, Size] | None:
    """A loop whose variable is divided by a factor of its extent, and the two factors."""
    for atom in (atom for x in stores for index in x.indices for atom in index.divisions()):
        for var, scale in atom.dividend.terms.items():
            if isinstance(var, Var) and var in variables:
                inner = exact_quotient(atom.divisor, scale)
                outer = inner and dims.is_at_most(0, inner) and exact_quotient(var.extent, inner)
                if inner and outer and 1 not in (inner, outer):
                    return var, inner, outer
    return None


def without_divisions(nest: Nest) -> Nest:
    found = None if nest.tiled else _divided(nest.variables, [nest.store])
    return without_divisions(nest.split(*found)) if found else nest


def split_loops(sweep: Sweep) -> Sweep:
    """`without_divisions`, for a sweep in which nothing goes in order."""
    while not sweep.ordered and (found := _divided(sweep.variables, sweep.stores)):
        var, parts, at = found[0], (Var(found[2]), Var(found[1])), sweep.variables.index(found[0])
        variables = (*sweep.variables[:at], *parts, *sweep.variables[at + 1 :])
        sweep = replace(sweep.rewritten(Rewriter({var: flatten(parts)})), variables=variables)
    return sweep


def with_borders_apart(nest: Nest) -> list[Nest]:
    """A nest that pads an array, as one that fills the inside and one for each padded axis.

    The inside is then plainly elementwise, so the kernel that makes the array can write it there.
    """
    padded = nest.store.value
    if not isinstance(padded, Guard) or nest.is_small:
        return [nest]
    margins: dict[Var, list[int]] = {}
    for condition in padded.conditions:
        least, terms = condition.bounds[0], [*condition.terms.items()]
        match terms:
            case [(Var() as var, 1 | -1 as step)] if (
                isinstance(least, int) and var not in padded.otherwise.variables
            ):
                margin = margins.setdefault(var, [0, 0])
                margin[step < 0] = max(margin[step < 0], -least)
            case _:
                return [nest]
    if not all(surely_at_most(sum(margin), var.extent) for var, margin in margins.items()):
        return [nest]

    def narrowed(nest: Nest, var: Var, part: Var, index: Index) -> Nest:
        return nest.rewritten([part if x is var else x for x in nest.variables], {var: index})

    borders = []
    for var, (before, after) in margins.items():
        inside, edge = Var(var.extent - before - after), Var(before + after)
        beyond = (edge.index + after) // edge.extent * inside.extent
        filling = replace(nest, store=replace(nest.store, value=padded.otherwise))
        borders.append(narrowed(filling, var, edge, edge.index + beyond))
        nest = narrowed(nest, var, inside, inside.index + before)
    return [nest, *borders]


def with_reads_replaced(store: Store, values: Mapping[Read, Expr]) -> Store:
    def on_read(buffer: Buffer, at: Sequence[Index]) -> Expr:
        return values.get(found := expr.read(buffer, at), found)

    unchanged = values.keys().isdisjoint(store.reads)
    return store if unchanged else store.rewritten(Rewriter({}, on_read))


def in_stripes(nest: Nest, cache_line: int) -> Nest:
    """Share out a scatter of whole rows by columns, which keeps each element's updates in order."""
    if nest.parallel or nest.is_small or nest.ordered.issuperset(nest.variables[-1:]):
        return nest
    width = 2 * cache_line // nest.store.buffer.dtype.itemsize  # Lines are fetched in pairs.
    stripes = exact_quotient(nest.variables[-1].extent, width)
    if stripes is None or stripes == 1:
        return nest
    nest = nest.split(nest.variables[-1], width, stripes)
    *others, stripe, column = nest.variables
    return replace(nest, variables=(stripe, *others, column))


def merged_loops(sweep: Sweep) -> Sweep:
    """Make one loop of each two neighbours that step through all memory as one."""
    for at in reversed(range(len(sweep.variables) - 1)):
        outer, inner = sweep.variables[at : at + 2]
        indices = [index for store in sweep.stores for index in store.indices]
        indices += [atom.dividend for index in indices for atom in index.divisions()]
        steps = ((x.terms.get(outer, 0), x.terms.get(inner, 0)) for x in indices)
        free = sweep.ordered.isdisjoint((outer, inner)) and not sweep.tiled
        if free and all(long == short * inner.extent for long, short in steps):
            both = Var(outer.extent * inner.extent)
            rewrite = Rewriter({outer: Index({}), inner: both.index})
            variables = (*sweep.variables[:at], both, *sweep.variables[at + 2 :])
            sweep = replace(sweep.rewritten(rewrite), variables=variables)
    return sweep


def memory_order(variables: Sequence[Var], reads: Iterable[Read]) -> list[Var]:
    """The order of loops that walks the largest of `reads` from front to back."""

    def weight(read: Read) -> tuple[int, int, bool]:
        touched = count_of(var for var in variables if var in read.variables)
        size = typical(read.source.size) * read.dtype.itemsize
        return typical(touched), size, read.source.kind is Kind.STATE

    largest = max(reads, key=weight, default=None)
    strides = _typical_strides(largest.at[0]) if largest else {}
    # Of a window's positions and its taps, the taps go inside, and so find their rows in cache.
    known = filter(strides.__contains__, variables)
    moving = iter(sorted(known, key=lambda var: (-strides[var], -typical(var.extent))))
    order = [next(moving) if var in strides else var for var in variables]
    # But along the last axis, the positions make the longer vectors.
    match [var for var in order if strides.get(var) in (1, 2)]:
        case [first, last] if strides[first] < typical(last.extent) < typical(first.extent):
            order.remove(first)
            order.insert(order.index(last) + 1, first)
    # A short loop that it ignores, such as a window's taps, would make for short vectors.
    last = max((at for at, var in enumerate(order) if var in strides), default=0)
    lengths = [typical(var.extent) for var in order[last:]]
    if len(lengths) > 1 and lengths[-1] < SHORTEST_LAST_AXIS <= lengths[0]:
        order.append(order.pop(last))
    return order


def _typical_strides(index: Index) -> dict[Var, float]:
    """The least that each variable moves the index by."""
    strides: dict[Var, float] = {}
    for atom, scale in index.terms.items():
        if isinstance(atom, Var):
            found = {atom: 1.0}
        elif isinstance(atom, Loaded):
            found = dict.fromkeys(atom.variables, 1.0)
            if isinstance(atom.value, Read):  # Then the indices are gone through in their order.
                found |= _typical_strides(atom.value.at[0])
        else:
            divisor = max(typical(atom.divisor), 1) if isinstance(atom, Quotient) else 1
            found = {v: max(s / divisor, 1) for v, s in _typical_strides(atom.dividend).items()}
        for var, stride in found.items():
            strides[var] = min(strides.get(var, float("inf")), stride * abs(typical(scale)))
    return strides


def reduced_over(combiner: Combiner, variables: Sequence[Var], value: Expr) -> Expr:
    """`value` combined over loops of its own. Once a float32 sum may be long, it is in float64."""
    dtype = value.dtype
    for at, var in reversed([*enumerate(variables)]):
        if dtype == FLOAT32 and combiner == "add":
            is_short = surely_at_most(count_of(variables[at:]), 128)
            value = value if is_short else expr.cast(value, FLOAT64)
        value = expr.reduction(combiner, var, value)
    return expr.cast(value, dtype)


def reduction_nests(nest: Nest, chunks: str, target: Target) -> list[Nest]:
    """Choose how a reduction runs, from where its reduced loops lie in memory order."""
    store, combiner = nest.store, nest.store.combiner
    assert combiner is not None
    kept = [var for var in nest.variables if var in store.index.variables]
    reduced = [var for var in nest.variables if var not in kept]
    width, depth = count_of(kept), count_of(reduced)
    is_thin = surely_at_most(width, 4) and typical(depth) > 8 * SMALL and len(reduced) > 1
    if kept and is_thin and not target.shares_rows:
        # So few rows would leave threads idle, so the outermost reduced loop is cut up instead.
        others = (var for var in nest.variables if var is not reduced[0])
        nest = replace(nest, variables=(reduced[0], *others))
    along_rows, leads = nest.variables[-1] in reduced, nest.variables[0] in reduced
    if along_rows:
        if nest.is_small or not leads or (kept and target.shares_rows):
            return [replace(nest, variables=(*kept, *reduced), store=replace(store, starts=True))]
    elif (
        not leads
        or nest.is_small
        or surely_at_most(depth, 32)
        or (typical(depth) <= 64 and typical(width) >= 4 * SMALL)
    ):
        value = store.value
        if target.shares_rows and typical(width) <= 2 * SMALL:  # A warp can share only one loop.
            value = Rewriter(unflatten((whole := Var(depth)).index, reduced))(value)
            reduced = [whole]
        value = reduced_over(combiner, reduced, value)
        return [replace(nest, variables=tuple(kept), store=Store(store.buffer, store.index, value))]
    # Each chunk of rows reduces into a row of its own, and a second nest combines those.
    leading = list(itertools.takewhile(reduced.__contains__, nest.variables))
    inner, value = reduced[len(leading) :], store.value
    if not along_rows:  # The chunk's row has no spare bits, so it takes one term for each row.
        inner, value = [], reduced_over(combiner, inner, value) if inner else value
    nest, count = replace(nest, variables=(*leading, *kept, *inner)), dims.symbol(chunks)
    partial = Buffer(f"{store.buffer.name}.partial", store.buffer.dtype, count * width)
    first = Store(partial, CHUNK.index * width + flatten(kept), value, combiner)
    chunk = Var(count)
    total = reduced_over(combiner, [chunk], expr.read(partial, [flatten([chunk, *kept])]))
    return [
        replace(nest, store=first, chunks=chunks),
        Nest(tuple(kept), Store(store.buffer, store.index, total), nest.origins[-1:]),
    ]
