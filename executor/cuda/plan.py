"""The plan that runs as CUDA graphs on a GPU."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ...compiler.ir.loops import Buffer, Control, HostCall, Step, Wait
from ...framework.program import Program
from ...framework.runtime.interpreter import Run, check_requirements
from ...framework.runtime.random import signed
from ...framework.runtime.scope import Scope
from ...framework.types import dims
from ...framework.types.dims import Shape
from ...framework.types.dtypes import Array, DType
from ...framework.variable import Variable
from ..arena import resized_by, with_derived
from ..compiled import CompiledPlan, compiling
from .codegen.assembler import TARGET, Assembly
from .codegen.emitter import FAILED
from .reference import DeviceRun, has_gpu_kernel, start_collective
from .runtime.driver import DeviceArray, Driver
from .runtime.graphs import Replay
from .runtime.storage import allocate, borrowed_feeds, on_host, replica_of, to_host
from .runtime.workspace import Layout, Workspace, lay_out

MOST_KEPT = 128  # forms of feed, and sets of graphs
UNFINISHED = -1  # in the host's copy of the failure flag, until the last graph overwrites it

T = TypeVar("T")


class _Failure(Exception):
    """A kernel has raised the flag."""


@dataclass(frozen=True)
class _Form:
    """What follows from the names, shapes, dtypes and whereabouts of feeds that were checked."""

    layout: Layout
    inputs: dict[Any, Buffer | None]  # by the feed's key, with None for those that are not needed
    shapes: list[tuple[int, ...] | None]  # of the fetches, or None where the run decides it


@dataclass
class _Progress:
    """One run."""

    layout: Layout
    sizes: dict[str, int]
    states: tuple[int, ...]  # their addresses
    own: dict[Buffer, DeviceArray]  # buffers that are lent, fetched in place, or sized by the run
    replay: Replay = field(init=False)


def _keep(cache: dict[Hashable, T], key: Hashable, value: T) -> T:
    """Make it the newest entry, and drop the oldest if there are too many."""
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > MOST_KEPT:
        del cache[next(iter(cache))]
    return value


class CUDAPlan(CompiledPlan):
    """Compiled once. New sizes or addresses cost new graphs."""

    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        driver: Driver,
        tf32: bool,
        return_numpy: bool,
        fed: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(program, fetches, TARGET, fed)
        with compiling():
            self.assembly = Assembly(self.loops)
        self._driver, self._tf32, self._return_numpy = driver, tf32, return_numpy
        self._can_fail = FAILED in self.assembly.written
        self._states = [self._buffers[state] for state in self.states]
        self._forms: dict[Hashable, _Form] = {}
        self._replays: dict[Hashable, Replay] = {}
        with driver.active():
            self._workspace = Workspace(self.assembly, driver)

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        driver, workspace = self._driver, self._workspace
        with driver.active():
            form, own = self._take_feeds(feed)
            layout = form.layout
            for buffer, shape in zip(self.loops.outputs, form.shapes, strict=True):
                if shape is not None and not self._return_numpy:
                    own[buffer] = allocate(driver, shape, buffer.dtype)
            replicas = [replica_of(driver, scope, state) for state in self.states]
            for buffer, replica in zip(self._states, replicas, strict=True):
                replica.ahead |= buffer in self.assembly.written
            workspace.outgoing(layout, self.loops.key, ())[...] = signed(self.key(scope))
            workspace.outgoing(layout, FAILED, ())[...] = 0
            progress = _Progress(
                layout, dict(layout.sizes), tuple(r.address for r in replicas), own
            )
            if not self._drive(progress, scope):
                self._fail(on_host(driver, feed), scope)
            return [self._fetch(progress, at, shape) for at, shape in enumerate(form.shapes)]

    # Feeds and fetches

    def _take_feeds(self, feed: Mapping[Any, Any]) -> tuple[_Form, dict[Buffer, DeviceArray]]:
        """Stage the feeds that are on the host, and give those that are not."""
        lent = borrowed_feeds(self._driver, feed)
        form = self._forms.get(_form_key(feed, lent))
        if form is None:
            feed, lent, form = self._check_feeds(feed, lent)
        self._workspace.use(form.layout)
        for key, buffer in form.inputs.items():
            if buffer and key not in lent:
                self._workspace.outgoing(form.layout, buffer, feed[key].shape)[...] = feed[key]
        return form, {b: lent[key] for key, b in form.inputs.items() if b and key in lent}

    def _check_feeds(
        self, feed: Mapping[Any, Any], lent: Mapping[Any, DeviceArray]
    ) -> tuple[dict[Any, Any], dict[Any, DeviceArray], _Form]:
        """The feeds as declared. One on the device that needs a cast goes through the host."""
        usable = {key: x for key, x in lent.items() if x.dtype == self._declared_dtype(key)}
        stand_ins = {
            key: np.broadcast_to(np.zeros((), x.dtype), x.shape)
            if key in usable
            else to_host(self._driver, x)
            for key, x in lent.items()
        }
        arrays, sizes = self.check({**feed, **stand_ins})
        checked = dict(zip(feed, arrays.values(), strict=True))
        if (form := self._forms.get(key := _form_key(checked, usable))) is None:
            inputs = dict(zip(feed, map(self._buffers.get, arrays), strict=True))
            form = _keep(self._forms, key, self._form(inputs, usable, sizes))
        return checked, usable, form

    def _declared_dtype(self, key: Any) -> DType | None:
        x = self.program.global_block().vars.get(key.name if isinstance(key, Variable) else key)
        return None if x is None else x.dtype

    def _form(
        self,
        inputs: dict[Any, Buffer | None],
        lent: Mapping[Any, DeviceArray],
        sizes: Mapping[str, int],
    ) -> _Form:
        shapes = [
            None if dims.symbols_of(x.shape) & self._late else dims.evaluate_shape(x.shape, sizes)
            for x in self.fetches
        ]
        staged = {buffer for key, buffer in inputs.items() if buffer and key not in lent}
        if self._return_numpy:
            pairs = zip(self.loops.outputs, shapes, strict=True)
            staged.update(buffer for buffer, shape in pairs if shape is not None)
        return _Form(lay_out(self.assembly, sizes, staged), inputs, shapes)

    def _fetch(self, progress: _Progress, at: int, shape: tuple[int, ...] | None) -> Array:
        buffer = self.loops.outputs[at]
        if shape is not None and self._return_numpy:
            return self._workspace.incoming(progress.layout, buffer, shape).copy()
        shape = dims.evaluate_shape(self.fetches[at].shape, progress.sizes)
        if all(shape):
            array = progress.own[buffer].reshape(shape)
        else:
            array = allocate(self._driver, shape, buffer.dtype)
        return to_host(self._driver, array) if self._return_numpy else array

    # Running

    def _drive(self, progress: _Progress, scope: Scope) -> bool:
        """Tell whether all went well. The last graph makes all updates, so none can be cut off."""
        flag = self._workspace.incoming(progress.layout, FAILED, ())
        flag[...] = UNFINISHED
        try:
            self._find_replay(progress)
            self._run_steps(self.assembly.steps, progress)
        except _Failure:
            pass
        finally:
            try:
                self._driver.synchronize()
            finally:  # An interrupt comes only once the wait is over.
                if flag == 0:
                    self.count_run(scope)
        return bool(flag == 0)

    def _find_replay(self, progress: _Progress) -> None:
        layout, workspace = progress.layout, self._workspace
        own = {buffer: self._driver.address(array) for buffer, array in progress.own.items()}
        key = (layout, workspace.bases, progress.states, *own.items(), *progress.sizes.items())
        if (replay := self._replays.get(key)) is None:
            addresses = workspace.addresses(layout) | own
            addresses.update(zip(self._states, progress.states, strict=True))
            ends = workspace.send(layout), workspace.receive(layout)
            replay = Replay(
                self.assembly, self._driver, progress.sizes, addresses, ends, self._tf32
            )
        progress.replay = _keep(self._replays, key, replay)

    def _run_steps(self, steps: tuple[Step, ...], progress: _Progress) -> None:
        at = 0
        while (at := progress.replay.launch(steps, at)) < len(steps):
            if isinstance(step := steps[at], Control):
                self._control(step, progress)
            else:
                assert isinstance(step, HostCall)
                self._call_kernel(step, progress)
            at += 1

    def _control(self, step: Control, progress: _Progress) -> None:
        def holds() -> bool:
            self._stop_if_failed(progress)
            return bool(self._read(step.condition, (), progress))

        if step.trips is not None:
            for _ in range(progress.replay.value(step.trips)):
                self._run_steps(step.second, progress)
        elif step.repeats:
            self._run_steps(step.first, progress)
            while holds():
                self._run_steps((*step.second, *step.first), progress)
        else:
            self._run_steps(step.first if holds() else step.second, progress)

    def _stop_if_failed(self, progress: _Progress) -> None:
        if self._can_fail and self._read(FAILED, (), progress):
            raise _Failure

    def _read(self, buffer: Buffer, shape: Shape, progress: _Progress) -> Array:
        array = np.empty(dims.evaluate_shape(shape, progress.sizes), buffer.dtype)
        if array.size:
            self._driver.download(array, progress.replay.addresses[buffer])
        return array

    def _call_kernel(self, call: HostCall, progress: _Progress) -> None:
        """Run an op's own kernel: on the host, unless it has one for the GPU."""
        self._stop_if_failed(progress)
        if call.op.communicates:
            return self._communicate(call, progress)
        driver, addresses = self._driver, progress.replay.addresses
        key = int(self._read(call.key, (), progress)) % 2**64 if call.key else 0
        if has_gpu_kernel(call.op):
            inputs, outputs = (self._views(side, progress) for side in (call.inputs, call.outputs))
            run = DeviceRun.on(driver, key, dict(progress.sizes))
            for target, result in zip(outputs, run.apply(call.op, inputs), strict=True):
                target[...] = result
        else:
            run = Run(key, dict(progress.sizes))
            results = run.apply(call.op, [self._read(*held, progress) for held in call.inputs])
            for (buffer, _), result in zip(call.outputs, results, strict=True):
                driver.upload(addresses[buffer], np.asarray(result, order="C"))
        if name := call.op.binds:
            self._bind(name, run.sizes[name], self._late - call.op.symbols, progress)
            check_requirements(self._late_checks[name], progress.sizes)

    def _communicate(self, call: HostCall, progress: _Progress) -> None:
        if not isinstance(call.op, Wait):
            x, out = self._views((*call.inputs, *call.outputs), progress)
            return start_collective(self._driver, call.op, x, out)
        self._driver.finish_collectives()
        if call.op.last:
            self.agree()

    def _views(
        self, held: Sequence[tuple[Buffer, Shape]], progress: _Progress
    ) -> list[DeviceArray]:
        addresses, sizes = progress.replay.addresses, progress.sizes
        return [
            self._driver.view(addresses[b], dims.evaluate_shape(shape, sizes), b.dtype)
            for b, shape in held
        ]

    def _bind(self, name: str, size: int, stale: Set[str], progress: _Progress) -> None:
        """Give a dim its size. Buffers that depend on it get memory of their own."""
        if progress.sizes.get(name) == size:
            return
        derived = self.loops.derived
        stale = stale | derived.keys()
        bound = {n: value for n, value in progress.sizes.items() if n not in stale}
        progress.sizes = with_derived(derived, bound | {name: size})
        buffers = (*self.assembly.lifetimes, *self.loops.outputs)
        for buffer, count in resized_by(name, buffers, derived, progress.sizes).items():
            progress.own[buffer] = allocate(self._driver, (count,), buffer.dtype)
        self._find_replay(progress)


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
