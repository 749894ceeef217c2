"""State across ranks: all start from rank 0's, and each may keep only a share of it.

Whatever is handed out or gathered goes through rank 0 one tensor at a time, so that no rank ever
holds a whole model.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...compiler.spmd.layout import Layout
from ...compiler.spmd.mesh import Mesh
from ...framework import Program, State
from ...framework.runtime.allocation import return_freed_memory
from ...framework.runtime.scope import Scope, share_name
from ...framework.types.dims import evaluate_shape
from ...framework.types.dtypes import Array
from ...framework.types.shapes import TensorType
from .ranks import ranks


@dataclass(frozen=True)
class Shares:
    """How the ranks hold one state between them."""

    mesh: Mesh
    layout: Layout
    # Reading and saving it take all ranks. Else a fit and a save leave it whole on rank 0.
    are_read_together: bool

    def own(self, state: State, rank: int) -> State:
        """The state under which a rank's scope has its share. No program lists it."""
        shape = self.layout.share_shape(state.shape, self.mesh, rank)
        own = copy.copy(state)
        own._name, own.type = share_name(state.name), TensorType(shape, state.dtype)
        own.initializer, own.is_set_aside, own.feedable = None, True, False
        return own

    def whole(self, scope: Scope, state: State) -> Array:
        """The value, on every rank. If a script has set it on rank 0, that one counts."""
        with (job := ranks()).together():
            what = f"a read of {state.name}, which the ranks hold in shares"
            if job.meet(what, state.name in scope.released)[0][0]:
                return job.from_first(self.gathered(scope, state))
            return job.from_first(_empty(state) if job.rank else scope.peek(state))

    def gathered(self, scope: Scope, state: State) -> Array:
        """The value on rank 0, and an array of its type on the others."""
        job = ranks()

        def share_of(rank: int) -> Array:
            own = self.own(state, rank)
            return scope.storage(own) if rank == job.rank else job.receive(rank, own.type)

        if not job.rank:
            return self.layout.joined(share_of, state.type, self.mesh)
        if job.rank in self.layout.holders(self.mesh):
            job.send(0, share_of(job.rank).copy())
        return _empty(state)

    def scatter(self, scope: Scope, state: State, value: Array) -> None:
        """Give each rank its share of rank 0's `value`."""
        job, own = ranks(), self.own(state, ranks().rank)
        for peer in job.everyone[1:]:
            if job.rank == 0 and self.layout.is_on(self.mesh, peer):
                job.send(peer, self.layout.share(value, self.mesh, peer))
        if self.layout.is_on(self.mesh, job.rank):
            scope.declare(own)
            scope[own] = (
                job.receive(0, own.type) if job.rank else self.layout.share(value, self.mesh, 0)
            )


def _empty(state: State) -> Array:
    return np.empty(evaluate_shape(state.shape, {}), state.dtype)


def make_room(program: Program) -> None:
    """Rank 0 takes whole tensors, for which the memory of its runs' temporaries will do."""
    if ranks().rank == 0:
        for plan in (x for relative in program.family for x in relative.plans.values()):
            plan.rest()
    return_freed_memory()


def hand_out(scope: Scope, states: Sequence[State], wanted: Mapping[str, Shares] = {}) -> None:
    """Let each state lie as `wanted`, or else whole. If rank 0 has it whole, that value counts."""
    job = ranks()
    are_whole = job.from_first(np.array([x.name not in scope.released for x in states], bool))
    for state, is_whole in zip(states, are_whole, strict=True):
        scope.declare(state)
        if is_whole or scope.shares[state.name] != wanted.get(state.name):
            _move(scope, state, is_whole, wanted.get(state.name))
        if state.name in wanted:
            scope.release(state)
    scope.unshared.difference_update(x.name for x in states)
    if any(x.name in wanted for x in states):
        return_freed_memory()


def _move(scope: Scope, state: State, is_whole: bool, new: Shares | None) -> None:
    job, old = ranks(), scope.shares.get(state.name)
    assert isinstance(old, Shares | None)
    if is_whole or old is None:
        value = _empty(state) if job.rank else scope.peek(state)
    else:
        value = old.gathered(scope, state)
    if old and old != new:
        scope.drop(old.own(state, job.rank))
    if new:
        new.scatter(scope, state, value)
        scope.shares[state.name] = new
        job.meet(f"the handing out of {state.name}")  # Rank 0 must not run ahead.
    else:
        value = job.from_first(np.asarray(value, order="C"))
        scope.update({state: value} if job.rank or not is_whole else {})
        scope.shares.pop(state.name, None)


def collect(scope: Scope, states: Sequence[State]) -> None:
    """Make those that are in shares whole again on rank 0, until they are next handed out."""
    job = ranks()
    are_shared = job.from_first(np.array([x.name in scope.released for x in states], bool))
    for state, is_shared in zip(states, are_shared, strict=True):
        if is_shared and isinstance(shares := scope.shares[state.name], Shares):
            value = shares.gathered(scope, state)
            if not job.rank:
                scope[state.name] = value
                scope.unshared.discard(state.name)


def own_form(scope: Scope, state: State) -> State | None:
    """The state itself, or else this rank's share of it, if it has one."""
    if not isinstance(shares := scope.shares.get(state.name), Shares):
        return state
    rank = ranks().rank
    return shares.own(state, rank) if shares.layout.is_on(shares.mesh, rank) else None
