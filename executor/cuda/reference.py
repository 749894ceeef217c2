"""Runs the reference kernels on CuPy, op by op. An op that needs NumPy runs on the host."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ...framework import OperatorWithKernel, Program, Variable
from ...framework.operator import is_ours
from ...framework.runtime.interpreter import Run, check_requirements
from ...framework.runtime.kernels import user_kernel
from ...framework.runtime.place import CUDAPlace
from ...framework.runtime.scope import Scope
from ...framework.types.dims import evaluate_shape
from ...framework.types.dtypes import Array
from ...ops.reduce.collectives import Collective
from ..distributed.ranks import ranks
from ..plan import Plan
from .runtime.driver import DeviceArray, Driver
from .runtime.nccl import Nccl
from .runtime.storage import allocate, on_host, replica_of, to_device, to_host


def has_gpu_kernel(op: OperatorWithKernel) -> bool:
    """Whether it has a kernel that is meant for the GPU: the user's, or a call of a library."""
    kernel = user_kernel(op, CUDAPlace.kind)
    return op.calls_library if kernel is None else kernel.place is not None


def _needs_host(op: OperatorWithKernel) -> bool:
    """A user's kernel for every place may well call NumPy, whatever `xp` is."""
    if user_kernel(op, CUDAPlace.kind):
        return not has_gpu_kernel(op)
    if type(op).run is not OperatorWithKernel.run:  # It runs other ops, or is the executor's own.
        return False
    return op.needs_numpy or not is_ours(getattr(op, "kernel", None))


def start_collective(driver: Driver, op: OperatorWithKernel, *arrays: DeviceArray) -> None:
    """The ranks meet through MPI. NCCL carries its collectives, and the rest go by the hosts."""
    assert isinstance(op, Collective)
    job, count = ranks(), len(op.inputs)
    if not hasattr(Nccl, op.type):
        results = [np.empty(x.shape, x.dtype) for x in arrays[count:]]
        job.exchange(op, *(to_host(driver, x) for x in arrays[:count]), *results)
        for out, result in zip(arrays[count:], results, strict=True):
            driver.upload(driver.address(out), result)
    elif len(group := op.group or job.everyone) > 1:
        link = driver.nccl(group, job.rank, partial(job.from_first, group=group))
        job.exchange(op, *arrays, engine=link)
    else:
        job.exchange(op, *arrays)


@dataclass(frozen=True)
class DeviceRun(Run):
    driver: Driver = field(kw_only=True)

    @staticmethod
    def on(driver: Driver, key: int, sizes: dict[str, int]) -> DeviceRun:
        return DeviceRun(key, sizes, place=CUDAPlace(driver.device), xp=driver.xp, driver=driver)

    def apply(self, op: OperatorWithKernel, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        if op.communicates:
            check_requirements([op], self.sizes)
            types = ((evaluate_shape(x.shape, self.sizes), x.dtype) for x in op.outputs)
            results = [allocate(self.driver, *type) for type in types]
            start_collective(self.driver, op, *map(self.driver.borrow, arrays), *results)
            self.driver.finish_collectives()
            return results
        if not _needs_host(op):
            return super().apply(op, arrays)
        results = Run(self.key, self.sizes).apply(op, [to_host(self.driver, x) for x in arrays])
        return [to_device(self.driver, result) for result in results]


class CuPyPlan(Plan):
    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        driver: Driver,
        return_numpy: bool,
        fed: frozenset[str],
    ) -> None:
        super().__init__(program, fetches, fed)
        self._driver, self._return_numpy = driver, return_numpy

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        driver = self._driver
        with driver.active():
            arrays, sizes = self.check(on_host(driver, feed))
            replicas = {state: replica_of(driver, scope, state) for state in self.states}
            values = {x: to_device(driver, array) for x, array in arrays.items()}
            values.update((state, replica.array) for state, replica in replicas.items())
            run = DeviceRun.on(driver, self.key(scope), sizes)
            results = [
                to_host(driver, x) if self._return_numpy else x.copy()
                for x in run.evaluate(self.ops, values, self.fetches)
            ]
            if self.communicates:
                self.agree()
            for state, replica in replicas.items():
                if state in run.writes:
                    replica.ahead = True
                    replica.array[...] = run.writes[state]
            self.count_run(scope)
            driver.synchronize()
            return results
