"""Turns a scatter, whose updates go in order, into loops whose iterations are all independent.

The updates are sorted by where they go, so that those of one element form a *run*. The first update
of each run combines the whole run, and writes. No two threads meet, so the bits never vary.

A long run would keep one thread busy. So the sorted updates are cut into *pieces*, and a nest
beforehand combines the run with which each piece begins. With many updates, those totals are cut
into pieces in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...framework.types import dims
from ...framework.types.dims import Size, ceil_divide
from ...framework.types.dtypes import BOOL, INT64
from ..ir import expr
from ..ir.expr import Expr, Rewriter, apply
from ..ir.index import Index, Loaded, Var, as_index, count_of, flatten, unflatten
from ..ir.loops import Buffer, Sort, Store
from ..ir.sizes import typical
from .nests import Nest

PIECE = 128
FEW_STEPS = 16  # So few updates of an element are quicker one by one.
ENOUGH_THREADS = 1 << 16


def side_by_side(nest: Nest) -> list[Nest | Sort]:
    """The nodes that do what `nest` does. It stays as it is unless it is a long, thin scatter."""
    if nest.undoes:  # Updates of one element all put back the same value.
        return [replace(nest, ordered=frozenset())]
    steps = typical(count_of(nest.ordered))
    if steps <= FEW_STEPS:
        return [nest]
    if not nest.scatters or typical(nest.count) >= ENOUGH_THREADS * steps:
        return [replace(nest, alone=True)]
    return _Runs(nest).nodes()


class _Runs:
    def __init__(self, nest: Nest) -> None:
        self._nest, index = nest, nest.store.index
        deciding = nest.ordered.union(
            *(atom.variables for atom in index.terms if not isinstance(atom, Var))
        )
        self._updates = [var for var in nest.variables if var in deciding]
        self._columns = [var for var in nest.variables if var not in deciding]
        self._key = index.part(lambda atom: not atom.variables.isdisjoint(deciding))
        self._count, name = count_of(self._updates), nest.store.buffer.name
        self._keys = Buffer(f"{name}.keys", INT64, self._count)
        self._order = Buffer(f"{name}.order", INT64, self._count)

    def nodes(self) -> list[Nest | Sort]:
        nest, store, origins = self._nest, self._nest.store, self._nest.origins
        keys = Store(self._keys, flatten(self._updates), expr.position(self._key))
        nodes = [
            Nest(tuple(self._updates), keys, origins),
            Sort(self._keys, self._order, 1, self._count, origins),
        ]
        at = Var(self._count)
        key = self._key_at(at.index)
        if store.combiner:
            value, neighbour = self._total(at.index, nodes), at.index - 1
        else:  # The last update wins.
            value, neighbour = self._value_at(at.index), at.index + 1
        index = store.index - self._key + Index({Loaded(key, store.buffer.size): 1})
        writes = apply("bitwise_not", self._has_key(neighbour, key))
        store = replace(store, index=index, value=value, when=writes)
        variables = (at, *self._columns)
        return [
            *nodes,
            replace(nest, variables=variables, store=store, ordered=frozenset(), alone=True),
        ]

    def _update_at(self, at: Index) -> Index:
        return Index({Loaded(expr.read(self._order, [at]), self._count): 1})

    def _key_at(self, at: Index) -> Expr:
        return expr.read(self._keys, [self._update_at(at)])

    def _value_at(self, at: Index) -> Expr:
        return Rewriter(unflatten(self._update_at(at), self._updates))(self._nest.store.value)

    def _has_key(self, at: Index, key: Expr, *conditions: Index) -> Expr:
        inside = [at, self._count - 1 - at, *conditions]
        return expr.guard(inside, apply("equal", self._key_at(at), key), expr.number(False, BOOL))

    def _run(
        self,
        terms: Callable[[Index], Expr],
        unit: int,
        first: Index,
        stop: Index,
        most: Size,
        key: Expr,
    ) -> Expr:
        """Combines the terms from `first` on that have the key. Each stands for `unit` updates."""
        assert self._nest.store.combiner
        step = Var(most)
        at = first + step.index
        proceeds = self._has_key(at * unit, key, stop - 1 - at)
        return expr.reduction(self._nest.store.combiner, step, terms(at), proceeds)

    def _total(self, start: Index, nodes: list[Nest | Sort]) -> Expr:
        """That of the run that begins at `start`. It adds the nests of the pieces to `nodes`."""
        nest, key = self._nest, self._key_at(start)
        terms, unit, totals = self._value_at, 1, []
        while True:
            first, count = start // unit + int(unit > 1), ceil_divide(self._count, unit)
            if typical(count) <= PIECE:
                totals.append(self._run(terms, unit, first, as_index(count), count, key))
                break
            stop = (start // (unit * PIECE) + 1) * PIECE
            totals.append(self._run(terms, unit, first, stop, PIECE, key))
            loops = (Var(ceil_divide(count, PIECE)), *self._columns)
            begin = loops[0].index * PIECE
            lead = self._run(terms, unit, begin, begin + PIECE, PIECE, self._key_at(begin * unit))
            leads = Buffer(f"{nest.store.buffer.name}.pieces", lead.dtype, count_of(loops))
            nodes.append(Nest(loops, Store(leads, flatten(loops), lead), nest.origins, alone=True))
            terms, unit = self._reader(leads), unit * PIECE
        total, *others = totals
        for other in others:
            total = apply(str(nest.store.combiner), total, other)
        return total

    def _reader(self, leads: Buffer) -> Callable[[Index], Expr]:
        width = dims.product(var.extent for var in self._columns)
        return lambda at: expr.read(leads, [at * width + flatten(self._columns)])
