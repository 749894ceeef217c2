"""The limits on programs and files, and on the memory that the process can still get."""

from __future__ import annotations

import functools
import gc
import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from .dims import MOST_TERMS, Call, Dim, Size, format_shape
from .errors import DeviceError, ProgramError, ShapeError
from .shapes import TensorType

MOST_OPS = 5_000_000
DEEPEST_BLOCK = 32  # Passes recurse on nesting, and must stay within Python's 1000 frames.
MOST_AXES = 32  # NumPy has 64, and an op may need two for each of its operand's.
MOST_TENSOR_BYTES = 2**63 - 1
LONGEST_SIZE, DEEPEST_SIZE = 100_000, 64  # of an expression of named dims
MOST_GRAPH_BYTES = 2**31 - 1  # protobuf's limit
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


def check_ops(count: int) -> None:
    if count > MOST_OPS:
        raise ProgramError(
            f"the program would have {count:,} ops, counting those inside others, and the limit "
            f"is {MOST_OPS:,}; write what repeats as og.scan or og.while_loop"
        )


def check_depth(depth: int) -> None:
    if depth > DEEPEST_BLOCK:
        raise ProgramError(
            f"branches, loops and composites would be nested {depth} deep, and the limit is "
            f"{DEEPEST_BLOCK}; put branches one after another, or choose with og.where"
        )


def check_type(name: str, type: TensorType) -> None:
    if len(type.shape) > MOST_AXES:
        raise ShapeError(f"{name} would have {len(type.shape)} axes, and the limit is {MOST_AXES}")
    for size in type.shape:
        if isinstance(size, Dim) and not size.name:
            check_size(size)
    fixed = [size for size in type.shape if isinstance(size, int) and size]
    if math.prod(fixed) * type.dtype.itemsize > MOST_TENSOR_BYTES:
        raise ShapeError(
            f"no tensor has the shape {format_shape(type.shape)}: {name} would pass the limit "
            "of 2**63 bytes"
        )


@functools.lru_cache(maxsize=1024)
def check_size(size: Size) -> None:
    """A few ops, or a few lines of a file, can make an expression that is too long to work with."""
    terms = len(size.terms) if isinstance(size, Dim) else 1
    if terms > MOST_TERMS or len(str(size)) > LONGEST_SIZE or _depth(size) > DEEPEST_SIZE:
        raise ShapeError(
            f"the size {str(size)[:60]}... is too long: it has {terms:,} terms and "
            f"{len(str(size)):,} characters, nested {_depth(size)} deep, and the limits are "
            f"{MOST_TERMS:,}, {LONGEST_SIZE:,} and {DEEPEST_SIZE}; give the input a fixed size"
        )


def _depth(size: Size) -> int:
    factors = (f for monomial, _ in size.terms for f in monomial) if isinstance(size, Dim) else ()
    calls = (factor for factor in factors if isinstance(factor, Call))
    return max((1 + max(_depth(call.left), _depth(call.right)) for call in calls), default=0)


def require_memory(size: int, what: object) -> None:
    """Refuse at once what the system would grant, and later end the process for."""
    if size >= SMALLEST_CHECKED and size > available_memory():
        gc.collect()  # A program that was dropped holds its memory until then.
        if size > available_memory():
            raise out_of_memory(size, what)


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
