"""The host's memory: how much the process can still get, and taking it in aligned arrays."""

from __future__ import annotations

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..errors import DeviceError
from ..types.dtypes import Array, DType

ALIGNMENT = 64  # a cache line, and the widest vector
SMALLEST_CHECKED = 64 << 20  # Asking the system would slow down a run that needs less.

_GROUP_FILES = (  # of versions 2 and 1: the limit, the use, and the part of it that is only cache
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def aligned_empty(shape: tuple[int, ...], dtype: DType, what: object = "this run") -> Array:
    size = math.prod(shape) * dtype.itemsize
    require_memory(size, what)
    try:
        raw = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise out_of_memory(size, what) from None
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def require_memory(size: int, what: object) -> None:
    """Refuse at once what the system would grant, and later end the process for."""
    if size >= SMALLEST_CHECKED and size > available_memory():
        gc.collect()  # A program that was dropped holds its memory until then.
        if size > available_memory():
            raise out_of_memory(size, what)


def return_freed_memory() -> None:
    """glibc would keep what large temporaries have left between the arrays that last."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def out_of_memory(size: int, what: object) -> DeviceError:
    available = available_memory()
    has = f"has {format_bytes(available)} available" if size > available else "was refused that"
    return DeviceError(
        f"{what} needs {format_bytes(size)} of memory, but this process {has}; "
        "use a smaller batch or model"
    )


def format_bytes(size: int) -> str:
    if size >= 2**80:
        return f"over 2**{size.bit_length() - 1} bytes"
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def available_memory(proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The bytes that the machine, swap included, and the process's control groups have left."""
    machine = _numbers(proc / "meminfo")
    if "MemAvailable:" in machine:
        left = 1024 * (machine["MemAvailable:"] + machine.get("SwapFree:", 0))
    else:
        left = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for group in set(control_groups(proc / "self/cgroup")):
        for controller, limit_file, use_file, caches in _GROUP_FILES:
            folder = root / controller / group
            limit = "".join(words_in(folder / limit_file))
            if limit.isdigit() and int(limit) < 2**60:
                use = int("".join(words_in(folder / use_file)) or 0)
                parts = _numbers(folder / "memory.stat")
                left = min(left, int(limit) - use + sum(parts.get(key, 0) for key in caches))
    return max(left, 0)


def control_groups(membership: Path) -> Iterator[Path]:
    """The folders of the groups that the process is in, and of those above them."""
    for line in words_in(membership):
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        yield from (group, *group.parents)


def words_in(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(path: Path) -> dict[str, int]:
    words = words_in(path)
    return {key: int(word) for key, word in pairwise(words) if word.isdigit()}
