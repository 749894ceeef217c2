"""Runs a closed block on the memory of PyTorch's tensors, with PyTorch's threads."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence

import numpy as np
import torch

from ....executor.compiled import compiling
from ....executor.cpu.host import host_target
from ....executor.cpu.plan import NativePlan
from ....executor.cpu.runtime.driver import Team
from ....framework import Block, Program
from ....framework.declare import data
from ....framework.program import program_guard
from ....framework.rewrite import replay
from ....framework.runtime.random import run_key
from ....framework.runtime.scope import Scope
from ....framework.types.dtypes import BOOL
from ....ops.control.blocks import read_in
from ..tensors import to_array, to_tensor


class Call:
    """What a call shares with the later ones of its gradients: its dims, and its random draws."""

    def __init__(self, sizes: dict[str, int], seed: int) -> None:
        self.seed = seed
        # A dim gets its size from a feed's shape, and a gradient may be fed no array that has it.
        self.sizes = {name: np.empty((size, 0), BOOL) for name, size in sizes.items()}


def _team_of_pytorch() -> Team:
    """Its builds for Linux have these functions. Elsewhere our own threads do the work."""
    library, names = ctypes.CDLL(torch._C.__file__), ("GOMP_parallel", "omp_get_thread_num")
    if not all(hasattr(library, name) for name in names):
        return Team()
    return Team(1, *(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names))


class _Plan(NativePlan):
    team = _team_of_pytorch()
    running = threading.local()

    def key(self, scope: Scope) -> int:
        return run_key(self.running.seed, 0)


class Kernels:
    """It is compiled when it is first called."""

    def __init__(self, block: Block) -> None:
        self._block, read = block, read_in(block)
        self._read = [(at, x.name) for at, x in enumerate(block.inputs) if x in read]
        self._plans: dict[int, _Plan] = {}

    def __call__(self, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if (plan := self._plans.get(threads := torch.get_num_threads())) is None:
            plan = self._plans[threads] = self._compile(list(call.sizes), threads)
        feed = call.sizes | {name: to_array(tensors[at]) for at, name in self._read}
        plan.running.seed = call.seed
        return list(map(to_tensor, plan.run(feed, plan.program.scope)))

    def _compile(self, dims: Sequence[str], threads: int) -> _Plan:
        block = self._block
        with compiling(), program_guard(Program(0, block.program.default_dtype)) as program:
            for name in dims:
                data(name, [name, 0], BOOL)
            fetches = replay(block, [data(x.name, x.shape, x.dtype) for x in block.inputs])
        return _Plan(program, fetches, host_target(), threads)
