"""Where new ops go, and what is noted on them: block, role, name scope and the user's line."""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from .errors import ArgumentError, Location
from .hints.calls import checked
from .types.dtypes import DType, DTypeLike, as_dtype

if TYPE_CHECKING:
    from .block import Block
    from .program import Program


_ROOT = os.path.dirname(os.path.dirname(__file__))
_FLOORS = ("framework", "ops", "compiler", "executor", "nn", "interop", "tools")
# Our decorators and cached properties put the standard library's frames between ours.
_OUR_FILES = (
    *(os.path.join(_ROOT, floor, "") for floor in _FLOORS),
    functools.__file__,
    contextlib.__file__,
)


class Role(enum.Enum):
    """The part of training that an op belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


# In `recomputed_in`, it marks the gradient of an op that was built in a call. No op has this id.
OF_GRADIENT = 0


class _Building(threading.local):
    unguarded: ClassVar[Block]  # where ops go outside any `program_guard`; program.py makes it
    block: Block | None = None
    depth: int = 0  # how many blocks are being traced
    role: Role = Role.FORWARD
    name_scope: str = ""
    recomputed_in: tuple[int, ...] = ()  # the open calls of `recompute`, the outermost first
    stage: int | None = None  # of a pipeline
    location: Location | None = None  # where set, it stands in for the user's line
    float_dtype: DType | None = None  # where set, it stands in for the program's default dtype


building = _Building()


class building_with:
    """Change fields of `building` for the length of a `with` statement."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._before = {name: getattr(building, name) for name in self._settings}
        vars(building).update(self._settings)

    def __exit__(self, *_: object) -> None:
        vars(building).update(self._before)


_stoppers: set[int] = set()  # the threads that have stopped the collector
os.register_at_fork(after_in_child=lambda: _wake_collector(*_stoppers))  # A child lacks them.


def _wake_collector(*stoppers: int) -> None:
    if stoppers:
        _stoppers.difference_update(stoppers)
        gc.enable()


@contextmanager
def without_collector() -> Iterator[None]:
    """Let Python's cycle collector rest, since it would search a growing graph over and over."""
    stoppers = [threading.get_ident()] if gc.isenabled() else []
    try:
        if stoppers:
            _stoppers.update(stoppers)
            gc.disable()
        yield
    finally:
        _wake_collector(*stoppers)


def current_block() -> Block:
    return building.block or building.unguarded


@checked
def default_main_program() -> Program:
    """The program that new ops go into: that of the innermost `program_guard`, or a global one."""
    return current_block().program


def dtype_or_default(dtype: DTypeLike | None = None) -> DType:
    """The dtype that was asked for, or else that of a float that has no other to follow."""
    if dtype is None:
        dtype = building.float_dtype
    return current_block().program.default_dtype if dtype is None else as_dtype(dtype)


@contextmanager
def without_op_ids() -> Iterator[None]:
    """Build ops that draw nothing, and leave the ids of later ops, and so their draws, alone.

    A saved gradient holds the ids of the random ops inside a composite, so those may never shift.
    """
    ids = current_block().ids
    count = ids.count
    yield
    ids.count = count


@checked
def name_scope(name: str) -> AbstractContextManager[None]:
    """Put `name.` before the names that are generated in a `with` statement."""
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name scope needs a name, not {name!r}")
    return building_with(name_scope=f"{building.name_scope}{name}.")


def user_location() -> Location | None:
    """The innermost line on the stack that is not opgraph's own."""
    if building.location:
        return building.location
    frame = sys._getframe(1)
    while frame and _is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and _location(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(1024)
def _is_ours(path: str) -> bool:
    return path.startswith(_OUR_FILES)


@functools.lru_cache(1024)
def _location(path: str, line: int) -> Location:
    return Location(os.path.basename(path), line)


def warn_at_user_line(message: str, category: type[Warning] = UserWarning) -> None:
    where = user_location() or Location("", 0)
    warnings.warn_explicit(message, category, where.file, where.line)
