"""The runtime and a plan's code and tables, loaded into this process."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....compiler.ir.loops import LoopProgram
from ....compiler.target import Target
from ....framework.errors import DeviceError
from ....framework.runtime.allocation import aligned_empty
from ....framework.types.dtypes import INT64, Array
from ...execution import Condition
from ..codegen.assembler import Assembly
from ..codegen.llvm import module_text
from ..codegen.tables.image import Image
from ..codegen.tables.sections import Sections
from ..codegen.tables.translation import symbol_of, translated
from . import jit
from .driver import Team, drive, driver_functions, pool_words, start_pool
from .sizing import relocate, work_out

_CALLED = (drive, work_out, relocate, start_pool)


@functools.cache
def runtime_text(target: Target) -> str:
    return module_text(*driver_functions(target), *translated(*_CALLED[1:]))


def _keep_forever(thing: object) -> None:
    """Workers use their code and their pool until the process has gone, after Python has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


class Runtime:
    """Each of its functions takes and gives words."""

    def __init__(self, target: Target) -> None:
        library = jit.load(runtime_text(target), target, tuple(map(symbol_of, _CALLED)))
        _keep_forever(library)

        def bound(function: Any) -> Any:
            kind = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + function.__code__.co_argcount))
            return kind(library.address(symbol_of(function)))

        self.drive, self.work_out, self.relocate, self.start_pool = map(bound, _CALLED)


@functools.cache
def pool_for(runtime: Runtime, team: Team) -> int:
    """The address of a pool of native threads, which never hold the GIL."""
    words = aligned_empty((pool_words(team.size),), INT64)
    words[:] = 0
    _keep_forever(words)
    if error := runtime.start_pool(words.ctypes.data, *team):
        raise DeviceError(f"cannot start {team.size} threads: {os.strerror(error)}; ask for fewer")
    return words.ctypes.data


runtime_for = functools.cache(Runtime)
os.register_at_fork(after_in_child=pool_for.cache_clear)  # A child has none of the threads.


class Loaded(Assembly):
    """An assembly that can run here, with the tables of its sizes."""

    def __init__(
        self,
        program: LoopProgram,
        emitted: LoopProgram,
        target: Target,
        counts_step: bool = False,
        conditions: Sequence[Condition] = (),
    ) -> None:
        self._libraries: dict[str, jit.Library] = {}
        super().__init__(program, emitted, target, counts_step, self._load)
        self.runtime, self.sections = runtime_for(target), Sections(self, conditions)
        by_bound = self.sections.by_bound
        self._tables, root = Image([self.code, *by_bound.values()]).in_memory()
        first = (root - self._tables.ctypes.data) // 8
        self.address, *others = self._tables[first:][: 1 + len(by_bound)].tolist()
        self.section_addresses = dict(zip(by_bound, others, strict=True))
        self.most_buffers = max(map(len, self.sections.buffers.values()))

    def _load(self, text: str) -> int:
        return self._libraries.setdefault(text, jit.load(text, self.target)).address("kernel")

    def first_slots(self) -> Array:
        slots = np.zeros(self.slot_count, INT64)
        slots[list(self.constants)] = list(self.constants.values())
        return slots
