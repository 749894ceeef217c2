"""The plan that runs as native code on the CPU."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ...compiler.ir.loops import Buffer, HostCall, Wait
from ...compiler.target import Target
from ...framework.program import Program
from ...framework.runtime.interpreter import Run, check_requirements
from ...framework.runtime.random import signed
from ...framework.runtime.scope import Scope
from ...framework.types import dims
from ...framework.types.dtypes import INT64, Array, DType
from ...framework.variable import Variable
from ..compiled import CompiledPlan, compiling
from ..distributed.ranks import ranks
from .codegen.assembler import STEP, Assembly
from .host import Machine, target_of
from .runtime.driver import FAILED, FAILURE, pool_for, runtime_for
from .runtime.guard import Guard, is_guarded
from .runtime.setup import Folded
from .runtime.workspace import Layout, Workspace, allocate, lay_out

LARGEST_COPIED = 16 << 10  # Up to this many bytes, a copy is quicker than asking for an address.
MOST_LAYOUTS = 64

# It is told each instruction's number, and when that began and ended.
Observer: TypeAlias = Callable[[int, float, float], None]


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
    scope: Scope | None = None
    folded: Folded | None = None
    feeds: list[_Port] = field(default_factory=list)
    # None where the run decides the shape
    fetches: list[_Port | None] = field(default_factory=list)
    lent: list[Buffer] = field(default_factory=list)  # the buffers that are the caller's arrays
    key: Array = field(default_factory=lambda: np.zeros(1, INT64))


class NativePlan(CompiledPlan):
    """Compiled once, for every size of the named dims."""

    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        machine: Machine,
        threads: int,
        fed: frozenset[str] = frozenset(),
        target: Target | None = None,
    ) -> None:
        super().__init__(program, fetches, target or target_of(machine), fed)
        with compiling():
            self.assembly = Assembly(self.loops, machine, self.is_step)
            self._setup = self.loops.setup and Assembly(self.loops.setup, machine, False)
            self._runtime = runtime_for(machine)
        self._machine, self._threads, self._guarded = machine, threads, is_guarded()
        self._draws = self.loops.key in self.assembly.slots
        self._layouts: dict[tuple[tuple[str, int], ...], Layout] = {}
        self._folded: weakref.WeakKeyDictionary[Scope, Folded] = weakref.WeakKeyDictionary()
        self._idle: list[_Session] = []  # Each thread that runs the plan at once needs its own.
        self.observer: Observer | None = None

    @functools.cached_property
    def _without_retries(self) -> NativePlan:
        """For a run on values that a tuned kernel cannot compute, as Winograd's cannot infinity."""
        plainer = self.target.without_retries()
        return NativePlan(
            self.program, self.fetches, self._machine, self._threads, self.fed, plainer
        )

    def last_workspace(self) -> Workspace:
        return self._idle[-1].workspace

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        if scope.replicas:
            scope.recall(self.states, self.updates)
        try:
            session = self._idle.pop()
        except IndexError:
            session = _Session(Workspace(self.assembly, self._threads))
            session.workspace.attach(self.loops.key, session.key)
        try:
            if session.scope is not scope or not _take_feeds(session, feed):
                self._prepare(session, feed, scope)
            if session.folded and session.folded.version != scope.version:
                session.folded.refresh(scope, self._drive)
            if self._draws:
                session.key[0] = signed(self.key(scope))
            for port in session.fetches:
                if port and port.place is None and port.buffer:
                    session.workspace.attach(port.buffer, allocate(port.shape, port.dtype))
            if self._late:
                session.workspace.forget_bound_dims()
            if not self._drive(session.workspace, self.observer):
                if any(claim.retries for claim in self.claims):
                    return self._without_retries.run(feed, scope)
                self._fail(feed, scope)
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
        workspace, session.scope = session.workspace, None
        arrays, sizes = self.check(feed)
        other_bytes = scope.bytes_to_initialize(self.states)
        if (layout := self._layout(sizes)) is not workspace.layout or other_bytes:
            workspace.use(layout, other_bytes + self._result_bytes(sizes, scope))
        for state in self.states:
            workspace.attach(self._buffers[state], scope.storage(state))
        workspace.attach(STEP, scope.step_storage)
        if self._setup and session.folded is not (folded := self._folded_for(self._setup, scope)):
            for buffer, array in folded.arrays.items():
                workspace.attach(buffer, array)
            session.folded = folded

        def port(key: Any, buffer: Buffer | None, x: Variable) -> _Port:
            shape, place = dims.evaluate_shape(x.shape, sizes), None
            if buffer and dims.evaluate(buffer.size, sizes) * x.dtype.itemsize <= LARGEST_COPIED:
                workspace.attach(buffer, place := np.empty(shape, x.dtype))
            return _Port(key, buffer, shape, x.dtype, place)

        session.feeds = [
            port(key, self._buffers.get(x), x) for key, x in zip(feed, arrays, strict=True)
        ]
        session.fetches = [
            None if dims.symbols_of(x.shape) & self._late else port(None, buffer, x)
            for x, buffer in zip(self.fetches, self.loops.outputs, strict=True)
        ]
        _take_feeds(session, dict(zip(feed, arrays.values(), strict=True)))
        session.scope = scope

    def _result_bytes(self, sizes: Mapping[str, int], scope: Scope) -> int:
        """What the fetches will take, and the setup's results if the scope has none yet."""
        kept = self.loops.kept if scope not in self._folded else ()
        counts = ((dims.substitute(b.size, sizes), b) for b in (*self.loops.outputs, *kept))
        return sum(n * buffer.dtype.itemsize for n, buffer in counts if isinstance(n, int))

    def _folded_for(self, setup: Assembly, scope: Scope) -> Folded:
        if scope not in self._folded:
            read = set(setup.program.inputs)
            sources = {x: self._buffers[x] for x in self.states if self._buffers[x] in read}
            self._folded.setdefault(scope, Folded(setup, sources, scope, self._threads))
        return self._folded[scope]

    def _layout(self, sizes: Mapping[str, int]) -> Layout:
        key = tuple(sizes.items())
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= MOST_LAYOUTS:
                self._layouts = {}
            layout = self._layouts[key] = lay_out(self.assembly, sizes, self._threads)
        return layout

    def _drive(self, workspace: Workspace, observer: Observer | None = None) -> bool:
        """Run the instructions, and tell whether all went well."""
        assembly, drive = workspace.assembly, self._runtime.drive
        if guard := self._guarded and Guard(workspace, drive):
            drive = guard.drive
        # If another Python thread has the workers, this one works alone, with the same result.
        pool = pool_for(self._runtime, self._threads)
        shared = pool.lock.acquire(False)
        try:
            at = 0
            while at != assembly.end:
                step, number = assembly.steps.get(at), at
                began = time.perf_counter() if observer else 0
                if isinstance(step, HostCall):
                    if guard:
                        guard.before_host_call(step)
                    self._call_host(step, workspace)
                    at += 1
                else:
                    workers = shared and pool.address
                    at = drive(assembly.address, at, workspace.address, workers, bool(observer))
                if at == FAILURE:
                    workspace.slots[FAILED] = 0
                    return False
                if observer:
                    observer(number, began, time.perf_counter())
            if guard:
                guard.require_written(assembly.program.outputs, "a fetch")
            return True
        finally:
            if shared:
                pool.lock.release()

    def _call_host(self, call: HostCall, workspace: Workspace) -> None:
        if isinstance(call.op, Wait):
            return self.agree() if call.op.last else ranks().wait()
        if call.op.communicates:
            x, out = (workspace.view(*held) for held in (*call.inputs, *call.outputs))
            return (ranks().start if call.overlaps else ranks().exchange)(call.op, x, out)
        inputs = [workspace.view(*held).view() for held in call.inputs]
        for array in inputs:
            array.flags.writeable = False
        key = int(workspace.view(call.key, ())) if call.key else 0
        run = Run(key % 2**64, dict(workspace.sizes))
        results = run.apply(call.op, inputs)
        for held, result in zip(call.outputs, results, strict=True):
            workspace.view(*held)[...] = result
        if name := call.op.binds:
            workspace.bind(name, run.sizes[name], self._late - call.op.symbols)
            check_requirements(self._late_checks[name], workspace.sizes)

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
            if port.buffer not in session.lent:
                session.lent.append(port.buffer)
    return True
