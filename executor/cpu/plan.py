"""The plan that runs as native code on the CPU.

A small program runs in microseconds, so Python must do next to nothing for each run. The first run
with some shapes of feeds checks them in full and prepares a *session*. Later runs with the same
shapes only hand over their arrays, and make one call into native code.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np

from ...compiler.ir.loops import Buffer
from ...compiler.target import Target
from ...framework import Program, Variable
from ...framework.runtime.random import signed
from ...framework.runtime.recycling import RESULTS
from ...framework.runtime.scope import Scope
from ...framework.types import dims
from ...framework.types.dtypes import INT64, Array, DType
from ..compiled import Compiled, CompiledPlan
from ..feeds import checked_feeds
from ..schedule import bytes_of
from .codegen.assembler import STEP, emit_program
from .plan_cache import PlanCache
from .runtime import jit
from .runtime.driver import Team
from .runtime.guard import GuardedWorkspace, is_guarded
from .runtime.loaded import Loaded, runtime_text
from .runtime.setup import SetupResults
from .runtime.workspace import Workspace

LARGEST_COPIED = 16 << 10  # Up to this many bytes, a copy is quicker than asking for an address.
MANY_OPS = 24  # With fewer, starting threads to compile on takes as long as it saves.


@dataclass(frozen=True, slots=True)
class _Port:
    """Where an array goes in or comes out. A small one has a fixed place, and is copied."""

    key: Any
    buffer: Buffer | None
    shape: tuple[int, ...]
    dtype: DType
    place: Array | None


@dataclass
class _Session:
    """A workspace that is set up for one scope and one form of feed."""

    workspace: Workspace
    key: Array
    scope: Scope | None = None
    setup: SetupResults | None = None
    feeds: list[_Port] = field(default_factory=list)
    # None where the run decides the shape
    fetches: list[_Port | None] = field(default_factory=list)
    lent: set[Buffer] = field(default_factory=set)  # the buffers that are the caller's arrays


class NativePlan(CompiledPlan):
    """Compiled once, for every size of the named dims that is in its target's classes."""

    team = Team()

    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        target: Target,
        threads: int,
        fed: frozenset[str] = frozenset(),
        reuses: bool = False,
    ) -> None:
        """If it `reuses` a plan from the disk, its `loops` have only the code of their kernels."""
        self._threads, self._workspace = threads, GuardedWorkspace if is_guarded() else Workspace
        self._reuses = reuses and not is_guarded()
        super().__init__(program, fetches, target, fed)
        # The scope need not hold the state that only the setup reads.
        self._in_use = [x for x in self.states if self.buffers[x] in self.assembly.slots]
        self._team = self.team._replace(size=threads)
        self._draws = self.loops.key in self.assembly.slots
        self._setups: weakref.WeakKeyDictionary[Scope, SetupResults] = weakref.WeakKeyDictionary()
        self._idle: list[_Session] = []  # Each thread that runs the plan at once needs its own.

    def compile(self) -> Compiled:
        target, cache = self.target, PlanCache(self, self.target) if self._reuses else None
        with jit.compiling_ahead(target, self._threads * (len(self.ops) >= MANY_OPS)) as start:
            if compiled := cache and cache.get():
                emitted = compiled.loops
            else:
                start(runtime_text(target))
                compiled = super().compile()
                emitted = emit_program(compiled.loops, target, start)
                if cache:
                    cache.put(replace(compiled, loops=emitted))
            loops = compiled.loops
            self.assembly = Loaded(loops, emitted, target, self.is_step, self.conditions)
            self._setup = (
                loops.setup and emitted.setup and Loaded(loops.setup, emitted.setup, target)
            )
        return compiled

    def for_target(self, target: Target) -> NativePlan:
        return type(self)(self.program, self.fetches, target, self._threads, self.fed, self._reuses)

    def new_workspace(self, key: Array) -> Workspace:
        """Its kernels read the key of their random draws from `key`."""
        workspace = self._workspace(self.assembly, self._team, self._late_checks)
        workspace.attach(self.loops.key, key)
        return workspace

    def arena_bytes(self, sizes: Mapping[str, int]) -> int:
        return Workspace(self.assembly, self._team, {}).lay_out(sizes)

    def rest(self) -> None:
        self._idle.clear()

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        if scope.replicas:
            scope.recall(self.states, self.updates)
        try:
            session = self._idle.pop()
        except IndexError:
            key = np.zeros(1, INT64)
            session = _Session(self.new_workspace(key), key)
        try:
            if session.scope is not scope or not _take_feeds(session, feed):
                self._prepare(session, feed, scope)
            if session.setup and session.setup.version != scope.version:
                session.setup.refresh(scope)
            if self._draws:
                session.key[0] = signed(self.key(scope))
            for port in session.fetches:
                if port and port.place is None and port.buffer:
                    session.workspace.attach(port.buffer, RESULTS.empty(port.shape, port.dtype))
            if not session.workspace.run(self.observer):
                return self._after_failure(feed, scope)
            if not self.is_step:
                self.program.runs += 1
            return [
                port.place.copy()
                if port and port.place is not None
                else self._take_fetch(session, at)
                for at, port in enumerate(session.fetches)
            ]
        finally:
            if self.updates:
                scope.note_change(self.written)
            while session.lent:
                session.workspace.detach(session.lent.pop())
            self._idle.append(session)

    def _prepare(self, session: _Session, feed: Mapping[Any, Any], scope: Scope) -> None:
        """Check the feeds in full, and set the session up for ones like them."""
        feed = dict(zip(feed, checked_feeds(self.program, feed).values(), strict=True))
        if session.scope is scope and _take_feeds(session, feed):  # It only had to be converted.
            return
        workspace, session.scope = session.workspace, None
        arrays, sizes = self.bind(feed)
        state_bytes = scope.bytes_to_initialize(
            {*self._in_use, *filterfalse(scope.lends, self.states)}
        )
        if sizes != workspace.fed_sizes or state_bytes:
            results = (*self.loops.outputs, *(() if scope in self._setups else self.loops.kept))
            workspace.use(sizes, state_bytes + sum(bytes_of(results, sizes).values()))
        for state in self._in_use:
            workspace.attach(self.buffers[state], scope.storage(state))
        workspace.attach(STEP, scope.step_storage)
        if self._setup and session.setup is not (setup := self._setup_for(self._setup, scope)):
            for buffer, array in setup.arrays.items():
                workspace.attach(buffer, array)
            session.setup = setup

        def port(key: Any, buffer: Buffer | None, x: Variable) -> _Port:
            shape, place = dims.evaluate_shape(x.shape, sizes), None
            if buffer and dims.evaluate(buffer.size, sizes) * x.dtype.itemsize <= LARGEST_COPIED:
                workspace.attach(buffer, place := np.empty(shape, x.dtype))
            return _Port(key, buffer, shape, x.dtype, place)

        session.feeds = [
            port(key, self.buffers.get(x), x) for key, x in zip(feed, arrays, strict=True)
        ]
        session.fetches = [
            None if dims.symbols_of(x.shape) & self._late else port(None, buffer, x)
            for x, buffer in zip(self.fetches, self.loops.outputs, strict=True)
        ]
        _take_feeds(session, dict(zip(feed, arrays.values(), strict=True)))
        session.scope = scope

    def _setup_for(self, setup: Loaded, scope: Scope) -> SetupResults:
        if scope not in self._setups:
            states = {self.buffers[x]: x for x in self.states}
            new_workspace = partial(self._workspace, setup, self._team, {})
            self._setups.setdefault(scope, SetupResults(setup, new_workspace, states, scope))
        return self._setups[scope]

    def _take_fetch(self, session: _Session, at: int) -> Array:
        buffer, x = self.loops.outputs[at], self.fetches[at]
        shape = dims.evaluate_shape(x.shape, session.workspace.sizes)
        if not all(shape):
            return np.empty(shape, x.dtype)
        return session.workspace.detach(buffer).reshape(shape)


def _take_feeds(session: _Session, feed: Mapping[Any, Any]) -> bool:
    """Hand the feeds to the workspace, if they are arrays just like the last ones."""
    if len(feed) != len(session.feeds):
        return False
    for port in session.feeds:
        array = feed.get(port.key)
        if type(array) is not np.ndarray or array.shape != port.shape or array.dtype != port.dtype:
            return False
        if port.place is not None:
            port.place[...] = array
        elif port.buffer:
            usable = array.flags.c_contiguous and array.flags.aligned
            session.workspace.attach(port.buffer, array if usable else np.array(array, order="C"))
            session.lent.add(port.buffer)
    return True
