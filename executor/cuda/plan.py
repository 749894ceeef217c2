"""The plan that runs on a GPU: it takes the feeds there, runs, and brings the fetches back."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from ...compiler.ir.loops import Buffer
from ...compiler.target import Target
from ...framework import Program, Variable
from ...framework.runtime.random import signed
from ...framework.runtime.scope import Scope
from ...framework.types import dims
from ...framework.types.dtypes import Array, DType
from ..cache import Recent
from ..compiled import CompiledPlan, compiling
from .codegen.assembler import Assembly
from .codegen.emitter import FAILED
from .runtime.driver import DeviceArray, Driver
from .runtime.graphs import DeviceExecution, Graphs
from .runtime.storage import allocate, borrowed_feeds, on_host, replica_of, stand_in, to_host
from .runtime.workspace import UNFINISHED, Layout, Workspace, lay_out

MOST_KEPT = 128  # forms of feed, and sets of graphs

_Inputs: TypeAlias = dict[Any, Buffer | None]  # by the feed's key, or None if it is not needed


@dataclass(frozen=True)
class _Form:
    """What follows from the names, shapes, dtypes and whereabouts of feeds that were checked."""

    layout: Layout
    inputs: _Inputs
    shapes: list[tuple[int, ...] | None]  # of the fetches, or None where the run decides it


class _States(NamedTuple):
    scope: weakref.ref[Scope]
    version: int
    addresses: dict[Buffer, int]


class CUDAPlan(CompiledPlan):
    """Compiled once. New sizes or addresses cost new graphs."""

    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        driver: Driver,
        tf32: bool,
        return_numpy: bool,
        fed: frozenset[str],
        target: Target,
    ) -> None:
        super().__init__(program, fetches, target, fed)
        with compiling(target.sizes):
            self.assembly = Assembly(self.loops, self.target, tf32)
        self._driver, self._tf32, self._return_numpy = driver, tf32, return_numpy
        self._forms, self._graphs = Recent[_Form](MOST_KEPT), Recent[Graphs](MOST_KEPT)
        self._draws = any(self.loops.key in step.buffers() for step in self.loops.steps)
        self._states: _States | None = None
        with driver.active():
            self._workspace = Workspace(self.assembly, driver)

    def for_target(self, target: Target) -> CUDAPlan:
        settings = self._driver, self._tf32, self._return_numpy
        return CUDAPlan(self.program, self.fetches, *settings, self.fed, target)

    def arena_bytes(self, sizes: Mapping[str, int]) -> int:
        layout = lay_out(self.assembly, sizes, ())
        return layout.total - layout.received

    def explain_failure(self, feed: Mapping[Any, Any], scope: Scope) -> NoReturn:
        with self._driver.active():
            super().explain_failure(on_host(self._driver, feed), scope)

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        driver, workspace = self._driver, self._workspace
        with driver.active():
            form, own = self._take_feeds(feed)
            for buffer, shape in zip(self.loops.outputs, form.shapes, strict=True):
                if shape is not None and not self._return_numpy:
                    own[buffer] = allocate(driver, shape, buffer.dtype)
            states = self._addresses_of_states(scope)
            if self._draws:
                workspace.outgoing(self.loops.key, ())[...] = signed(self.key(scope))
            workspace.outgoing(FAILED, ())[...] = 0
            execution = DeviceExecution(workspace, self._late_checks, own, states, self._graphs)
            if not self._execute(execution, scope):
                return self._after_failure(feed, scope)
            return [self._fetch(execution, at, shape) for at, shape in enumerate(form.shapes)]

    def _addresses_of_states(self, scope: Scope) -> dict[Buffer, int]:
        """While the scope's version stands, the host has neither changed nor read back any."""
        known = self._states
        if not (known and known.scope() is scope and known.version == scope.version):
            addresses = {}
            for state in self.states:
                buffer, replica = self.buffers[state], replica_of(self._driver, scope, state)
                replica.ahead |= buffer in self.assembly.written
                addresses[buffer] = replica.address
            known = self._states = _States(weakref.ref(scope), scope.version, addresses)
        return known.addresses

    def _take_feeds(self, feed: Mapping[Any, Any]) -> tuple[_Form, dict[Buffer, DeviceArray]]:
        """Stage the feeds that are on the host, and give those that are not."""
        lent = borrowed_feeds(self._driver, feed)
        if (form := self._forms.find(_form_key(feed, lent))) is None:
            feed, lent, form = self._check_feeds(feed, lent)
        self._workspace.use(form.layout)
        for key, buffer in form.inputs.items():
            if buffer and key not in lent:
                self._workspace.outgoing(buffer, feed[key].shape)[...] = feed[key]
        return form, {b: lent[key] for key, b in form.inputs.items() if b and key in lent}

    def _check_feeds(
        self, feed: Mapping[Any, Any], lent: Mapping[Any, DeviceArray]
    ) -> tuple[dict[Any, Any], dict[Any, DeviceArray], _Form]:
        """The feeds as declared. One on the device that needs a cast goes through the host."""
        usable = {key: x for key, x in lent.items() if x.dtype == self._declared_dtype(key)}
        moved = {key: to_host(self._driver, x) for key, x in lent.items() if key not in usable}
        stand_ins = {key: stand_in(x) for key, x in usable.items()}
        arrays, sizes = self.check({**feed, **moved, **stand_ins})
        checked = dict(zip(feed, arrays.values(), strict=True))
        inputs = dict(zip(feed, map(self.buffers.get, arrays), strict=True))
        staged = {buffer for key, buffer in inputs.items() if buffer and key not in usable}
        form = self._forms.get(
            _form_key(checked, usable), lambda: self._form(inputs, staged, sizes)
        )
        return checked, usable, form

    def _declared_dtype(self, key: Any) -> DType | None:
        x = self.program.global_block().vars.get(key.name if isinstance(key, Variable) else key)
        return None if x is None else x.dtype

    def _form(self, inputs: _Inputs, staged: set[Buffer], sizes: Mapping[str, int]) -> _Form:
        shapes = [
            None if dims.symbols_of(x.shape) & self._late else dims.evaluate_shape(x.shape, sizes)
            for x in self.fetches
        ]
        if self._return_numpy:
            pairs = zip(self.loops.outputs, shapes, strict=True)
            staged.update(buffer for buffer, shape in pairs if shape is not None)
        return _Form(lay_out(self.assembly, sizes, staged), inputs, shapes)

    def _fetch(self, execution: DeviceExecution, at: int, shape: tuple[int, ...] | None) -> Array:
        buffer = self.loops.outputs[at]
        if shape is not None and self._return_numpy:
            return self._workspace.incoming(buffer, shape).copy()
        shape = dims.evaluate_shape(self.fetches[at].shape, execution.sizes)
        if all(shape):
            array = execution.own[buffer].reshape(shape)
        else:
            array = allocate(self._driver, shape, buffer.dtype)
        return to_host(self._driver, array) if self._return_numpy else array

    def _execute(self, execution: DeviceExecution, scope: Scope) -> bool:
        """Tell whether all went well. The last graph makes all updates, so none can be cut off."""
        flag = self._workspace.incoming(FAILED, ())
        flag[...] = self._workspace.marks[...] = UNFINISHED
        try:
            execution.run(self.observer)
        finally:
            try:
                self._driver.synchronize()
            finally:  # An interrupt comes only once the wait is over.
                if flag == 0:
                    self.count_run(scope)
                elif self.assembly.undo:
                    execution.undo(ended=flag != UNFINISHED)
        return bool(flag == 0)


def _form_key(feed: Mapping[Any, Any], lent: Mapping[Any, DeviceArray]) -> Hashable:
    """None unless all feeds are plain arrays. Variables go by identity, since `==` builds an op."""
    found = []
    for key, value in feed.items():
        array = lent.get(key, value)
        if key not in lent and type(value) is not np.ndarray:
            return None
        name = id(key) if isinstance(key, Variable) else key
        found.append((name, array.shape, array.dtype, key in lent))
    return tuple(found)
