"""What the host offers: its vector unit and caches, as a `Target`, and its cores."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from ...compiler.schedule.nests import MOST_SUMMED_ROWS
from ...compiler.target import Target, claims_on
from ...framework.errors import DeviceError
from ...framework.runtime.allocation import control_groups, words_in
from ...framework.runtime.job import current_job
from . import claims as claims
from .codegen.products.instructions import microkernels_for

# For each value of OPGRAPH_ISA: a feature that shows that the host has it, and LLVM's name for it.
X86_LEVELS = {
    "avx512": ("avx512vl", "x86-64-v4"),
    "avx2": ("avx2", "x86-64-v3"),
    "sse4": ("sse4.2", "x86-64-v2"),
}
CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def host_target() -> Target:
    """This CPU, or as much of its instruction set as OPGRAPH_ISA allows."""
    return replace(_target(os.environ.get("OPGRAPH_ISA", "")), claims=claims_on("cpu"))


@functools.cache
def _target(level: str) -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    offered = [name for name, (feature, _) in X86_LEVELS.items() if features.get(feature)]
    if level and level not in offered:
        raise DeviceError(
            f"OPGRAPH_ISA is {level!r}, but this CPU offers {', '.join(offered) or 'no choice'}"
        )
    best = level or next(iter(offered), "")
    vector_bytes = {"avx512": 64, "avx2": 32}.get(best, 16)
    usable = {"ssse3"} if level else {name for name, is_there in features.items() if is_there}
    if "amx-tile" in usable and not _may_use_tiles():
        usable = {name for name in usable if not name.startswith("amx")}
    line, first, second = cache_sizes()
    return Target(
        place="cpu",
        triple=triple,
        processor=X86_LEVELS[level][1] if level else llvm.get_host_cpu_name(),
        features="" if level else features.flatten(),
        vector_bytes=vector_bytes,
        registers=32 if best == "avx512" or not triple.startswith("x86") else 16,
        microkernels=microkernels_for(usable, vector_bytes),
        cache_line=line,
        first_cache=first,
        second_cache=second,
        fewest_rows=8,
        chunk_work=100_000,
        most_chunks=64,
        summed_rows=MOST_SUMMED_ROWS,
        keeps_setup=True,
        undoes=True,
    )


def _may_use_tiles() -> bool:
    """Linux saves AMX's registers only for a process that asks it to."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        arch_prctl, request_permission, tile_data
    )


def cache_sizes(folder: Path = CACHES) -> tuple[int, int, int]:
    """The bytes of a cache line and of the first two data caches: usual ones, if none are told."""
    line, sizes = 64, {"1": 48 << 10, "2": 1 << 20}
    for cache in folder.glob("index*"):
        names = ("type", "level", "size", "coherency_line_size")
        match [word for name in names for word in words_in(cache / name)]:
            case ["Data" | "Unified", level, size, length] if int(length):
                line, sizes[level] = int(length), int(size.removesuffix("K")) << 10
    return line, sizes["1"], sizes["2"]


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
