"""State across ranks: all start from rank 0's, and each may keep a share of the optimizer's."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ...compiler.spmd.shares import element_count, share_name, share_type
from ...framework import State
from ...framework.runtime.scope import Scope
from ...framework.types.dims import evaluate, evaluate_shape
from ...framework.types.dtypes import INT32
from ...ops.reduce.collectives import AllGather, AllReduce
from .ranks import ranks


def _held_by_first(scope: Scope, states: Sequence[State], held: bool = True) -> Iterator[State]:
    """Those that rank 0 has whole, or else the others."""
    own = np.array([(x.name not in scope.released) == held for x in states])
    return itertools.compress(states, ranks().from_first(own))


def hand_out(scope: Scope, states: Sequence[State], shared: Collection[str]) -> None:
    """Give every rank rank 0's value of each state that it has whole, or a share of that."""
    job = ranks()
    for state in _held_by_first(scope, states):
        shape = evaluate_shape(state.shape, {})
        value = job.from_first(np.empty(shape, state.dtype) if job.rank else scope.storage(state))
        scope.declare(state)
        if state.name in shared:
            size = evaluate(share_type(state).shape[0], {})
            own = value.reshape(-1)[size * job.rank :][:size]
            scope[share_name(state.name)] = np.pad(own, (0, size - own.size))
            scope.release(state)
        elif job.rank:
            scope[state.name] = value
    scope.unshared.difference_update(x.name for x in states)


def set_on_any_rank(scope: Scope, states: Sequence[State]) -> list[State]:
    own = np.array([x.name in scope.unshared for x in states], INT32)
    ranks().exchange(AllReduce(), own, counts := np.empty_like(own))
    return list(itertools.compress(states, counts))


def collect(scope: Scope, states: Sequence[State]) -> None:
    """Make those that are in shares whole again on rank 0."""
    job = ranks()
    for state in _held_by_first(scope, states, held=False):
        share = scope[share_name(state.name)]
        flat = np.empty(share.size * job.size, share.dtype)
        job.exchange(AllGather(length=flat.size), share, flat)
        if not job.rank:
            shape = evaluate_shape(state.shape, {})
            scope[state.name] = flat[: element_count(state)].reshape(shape)
            scope.unshared.discard(state.name)
