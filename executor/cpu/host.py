"""What the host offers: vector units, and cores."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from ...compiler.target import Target, claims_on
from ...framework.errors import DeviceError
from ...framework.runtime.allocation import control_groups, words_in
from ...framework.runtime.job import current_job
from ...framework.types.dims import Size, ceil_divide
from ...framework.types.dtypes import DType
from . import claims as claims

CACHE_LINE = 64

# For each value of OPGRAPH_ISA: a feature that shows that the host has it, and LLVM's name for it.
X86_LEVELS = {
    "avx512": ("avx512vl", "x86-64-v4"),
    "avx2": ("avx2", "x86-64-v3"),
    "sse4": ("sse4.2", "x86-64-v2"),
}


@dataclass(frozen=True)
class Machine:
    """What code is generated for."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def converts_float16(self) -> bool:
        """Whether it has F16C, as every x86 level with wide vectors does."""
        return self.vector_bytes >= 32 and "-f16c" not in self.features

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)

    def panel_width(self, dtype: DType, columns: Size) -> int:
        """The columns of a register tile: as many as fit, unless fewer waste much less padding."""
        lanes, most = self.lanes(dtype), self.registers // 8
        if not isinstance(columns, int):
            return most * lanes

        def time(vectors: int) -> float:  # A narrow tile loads more for each multiplication.
            return int(ceil_divide(columns, vectors * lanes)) * max(vectors + 0.25, 1.6)

        return min(range(most, 0, -1), key=time) * lanes


def target_of(machine: Machine) -> Target:
    return Target(machine.panel_width, claims=claims_on("cpu"))


def host_machine() -> Machine:
    return _machine(os.environ.get("OPGRAPH_ISA", ""))


@functools.cache
def _machine(level: str) -> Machine:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    offered = [name for name, (feature, _) in X86_LEVELS.items() if features.get(feature)]
    if level and level not in offered:
        raise DeviceError(
            f"OPGRAPH_ISA is {level!r}, but this CPU offers {', '.join(offered) or 'no choice'}"
        )
    best = level or next(iter(offered), "")
    vector_bytes = {"avx512": 64, "avx2": 32}.get(best, 16)
    registers = 32 if best == "avx512" or not triple.startswith("x86") else 16
    if level:
        return Machine(triple, X86_LEVELS[level][1], "", vector_bytes, registers)
    return Machine(triple, llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def own_cores() -> int:
    """The usable cores, or a rank's share of its launcher's. That may have bound it to fewer."""
    if (ranks := current_job().local_size) == 1:
        return usable_cores()
    return max(min(usable_cores(), usable_cores(pid=os.getppid()) // ranks), 1)


def usable_cores(
    proc: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup"), pid: int = 0
) -> int:
    """The cores that the process may run on, and that its control groups give it time for."""
    cores = (
        len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for folder in control_groups(proc):
        old = root / "cpu" / folder
        limit = words_in(root / folder / "cpu.max") or (
            words_in(old / "cpu.cfs_quota_us") + words_in(old / "cpu.cfs_period_us")
        )
        if len(limit) == 2 and all(word.isdigit() for word in limit):
            cores = min(cores, math.ceil(int(limit[0]) / int(limit[1])))
    return max(cores, 1)
