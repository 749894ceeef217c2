"""Runs a closed block on the memory of PyTorch's tensors, with PyTorch's threads.

A step with second derivatives makes ten such calls, each with a dozen tensors or more. So a call
whose tensors are like those of the last one only hands their addresses to the kernels.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....compiler.ir.loops import HostCall
from ....executor.compiled import compiling
from ....executor.cpu.host import host_target
from ....executor.cpu.plan import NativePlan
from ....executor.cpu.runtime.driver import Team
from ....executor.cpu.runtime.workspace import Workspace
from ....executor.schedule import bytes_of
from ....framework import Block, Program
from ....framework.declare import data
from ....framework.errors import FeedError
from ....framework.program import program_guard
from ....framework.rewrite import replay
from ....framework.runtime.random import run_key, signed
from ....framework.runtime.recycling import RESULTS
from ....framework.runtime.scope import Scope
from ....framework.types.dims import evaluate_shape
from ....framework.types.dtypes import BOOL, INT64, Array, DType
from ..tensors import dtype_of, to_array, to_tensor


class Call(NamedTuple):
    """What a call shares with the later ones of its gradients: its dims, and its random draws."""

    sizes: dict[str, int]
    seed: int


class Kernels:
    """It is compiled when it is first called."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._plans: dict[int, _Plan] = {}

    def __call__(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        if (plan := self._plans.get(threads := torch.get_num_threads())) is None:
            plan = self._plans[threads] = _Plan(self._block, list(call.sizes), threads)
        return plan.on_tensors(call, tensors)


def _team_of_pytorch() -> Team:
    """Its builds for Linux have these functions. Elsewhere our own threads do the work."""
    library, names = ctypes.CDLL(torch._C.__file__), ("GOMP_parallel", "omp_get_thread_num")
    if not all(hasattr(library, name) for name in names):
        return Team()
    return Team(1, *(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names))


@dataclass
class _Session:
    """A workspace that is set up for tensors of one `form`."""

    workspace: Workspace
    key: Array
    form: object = None
    results: list[tuple[tuple[int, ...], DType]] = field(default_factory=list)


class _Plan(NativePlan):
    team = _team_of_pytorch()
    _failed = threading.local()

    def __init__(self, block: Block, dims: Sequence[str], threads: int) -> None:
        with compiling(), program_guard(Program(0, block.program.default_dtype)) as program:
            for name in dims:  # A gradient may be given no tensor whose shape has the dim.
                data(name, [name, 0], BOOL)
            inputs = [data(x.name, x.shape, x.dtype) for x in block.inputs]
            fetches = replay(block, inputs)
        super().__init__(program, fetches, host_target().without_retries(), threads)
        positions = {x: at for at, x in enumerate(inputs)}
        self._read = [positions[x] for x in self.inputs]
        self._ports = [*self.loops.inputs, *self.loops.outputs]
        self._used = [at for at, x in enumerate(self._ports) if x in self.assembly.slots]
        self._slots = np.array([self.assembly.slots[self._ports[at]] for at in self._used], INT64)
        self._calls_host = any(isinstance(step, HostCall) for step in self.assembly.steps)
        self._sessions: list[_Session] = []

    def on_tensors(self, call: Call, given: Sequence[Tensor]) -> list[Tensor]:
        tensors = [_dense(given[at]) for at in self._read]
        try:
            session = self._sessions.pop()
        except IndexError:
            key = np.zeros(1, INT64)
            session = _Session(self.new_workspace(key), key)
        if session.form != (form := (call.sizes, [(x.shape, x.dtype) for x in tensors])):
            self._set_up(session, call, tensors)
            session.form = form
        results = [to_tensor(RESULTS.empty(*result)) for result in session.results]
        if self._draws:
            session.key[0] = signed(run_key(call.seed, 0))
        if not self._launch(session.workspace, tensors + results):
            self._failed.seed = call.seed
            self.explain_failure(self._feed(call, tensors), self.program.scope)
        self._sessions.append(session)
        return results

    def _launch(self, workspace: Workspace, ends: Sequence[Tensor]) -> bool:
        if not self._calls_host:
            workspace.slots[self._slots] = [ends[at].data_ptr() for at in self._used]
            return workspace.run(self.observer)
        for buffer, x in zip(self._ports, ends, strict=True):  # Kernels in Python need arrays.
            workspace.attach(buffer, to_array(x))
        succeeded = workspace.run(self.observer)
        for buffer in self._ports:
            workspace.detach(buffer)
        return succeeded

    def _set_up(self, session: _Session, call: Call, tensors: Sequence[Tensor]) -> None:
        for x, tensor in zip(self.inputs, tensors, strict=True):
            if dtype_of(tensor.dtype) != x.dtype:
                raise FeedError(f"{x} has become {tensor.dtype} since the forward pass")
        _, sizes = self.bind(self._feed(call, tensors))
        result_bytes = sum(bytes_of(self.loops.outputs, sizes).values())
        session.workspace.use(sizes, result_bytes)
        session.results = [(evaluate_shape(x.shape, sizes), x.dtype) for x in self.fetches]

    def _feed(self, call: Call, tensors: Sequence[Tensor]) -> dict[Any, Array]:
        sized = {name: np.empty((size, 0), BOOL) for name, size in call.sizes.items()}
        return {**sized, **dict(zip(self.inputs, map(to_array, tensors), strict=True))}

    def key(self, scope: Scope) -> int:
        """With which the reference kernels repeat a call that has failed."""
        return run_key(self._failed.seed, 0)


def _dense(x: Tensor) -> Tensor:
    """`x` if its memory holds just its values, in order and aligned. Otherwise such a copy."""
    is_plain = x.is_contiguous() and x.is_cpu and not x.is_neg()
    if is_plain and (address := x.data_ptr()) and not address % x.itemsize:
        return x
    return to_tensor(np.array(to_array(x), order="C"))
