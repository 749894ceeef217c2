"""Assembles the loop IR into native kernels and the driver's instructions, for all sizes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.loops import (
    Buffer,
    Contraction,
    Control,
    HostCall,
    Kernel,
    LoopProgram,
    RowKernel,
    Step,
)
from ....framework.types.dtypes import INT64
from ...arena import lifetimes
from ..host import Machine
from ..runtime import jit
from ..runtime.driver import FIRST_FREE_SLOT, Opcode
from .contraction import emit_contraction
from .emitter import Emitter
from .llvm import module_text
from .sorting import emit_sort
from .strips import Strip
from .sweeps import emit_row_kernel

STEP = object()  # the key of the slot that holds the address of the scope's step


@dataclass(frozen=True)
class Source:
    """A kernel's code, what it takes as arguments, and what counts its chunks."""

    text: str
    arguments: tuple[Hashable, ...]
    chunks: Hashable


def emit_kernel(kernel: Kernel, machine: Machine) -> Source:
    e = Emitter(machine)
    if isinstance(kernel, RowKernel):
        emit_row_kernel(e, kernel)
        chunks = kernel.chunks
    elif isinstance(kernel, Contraction):
        chunks = (emit_contraction(e, kernel), "chunks")
    else:
        chunks = emit_sort(e, kernel)
    return Source(module_text(e.f), tuple(e.arguments), chunks)


class Assembly:
    """Instructions that name their buffers and sizes by slot. A workspace fills the slots."""

    def __init__(self, program: LoopProgram, machine: Machine, counts_step: bool) -> None:
        self.program = program
        self.lifetimes = lifetimes(program.steps)
        for buffer in program.kept:
            self.lifetimes.pop(buffer, None)
        self.slots: dict[Hashable, int] = {}
        self.routines: dict[Strip, int] = {}  # with their addresses
        self.buffers: dict[int, list[Buffer]] = {}  # of each kernel, by instruction
        self.steps: dict[int, Kernel | HostCall] = {}  # by instruction
        self._machine = machine
        self._libraries: list[jit.Library] = []
        self._instructions: list[list[int]] = []
        self._arguments: list[int] = []
        self._assemble(program.steps)
        if counts_step:  # Natively, so that no interrupt can come between it and the update.
            self._add(Opcode.COUNT, self.slot(STEP))
        self.end = self._add(Opcode.STOP)
        self._argument_table = np.array(self._arguments, INT64)
        self._code = np.array(self._instructions, INT64)
        self._code[self._code[:, 0] == Opcode.LAUNCH, 3] += self._argument_table.ctypes.data
        self.address: int = self._code.ctypes.data

    def slot(self, key: Hashable) -> int:
        return self.slots.setdefault(key, FIRST_FREE_SLOT + len(self.slots))

    def _add(self, opcode: Opcode, first: int = 0, second: int = 0, third: int = 0) -> int:
        self._instructions.append([opcode, first, second, third])
        return len(self._instructions) - 1

    def _assemble(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Control):
                self._control(step)
            elif isinstance(step, HostCall):
                for buffer in step.buffers():
                    self.slot(buffer)
                self.steps[self._add(Opcode.STOP)] = step
            else:
                self._launch(step)

    def _control(self, step: Control) -> None:
        start = len(self._instructions)
        self._assemble(step.first if step.repeats else ())
        test = self._add(Opcode.JUMP_UNLESS, 0, self.slot(step.condition))
        self._assemble(step.second if step.repeats else step.first)
        jump = self._add(Opcode.JUMP, start)
        self._instructions[test][1] = len(self._instructions)
        if not step.repeats:
            self._assemble(step.second)
            self._instructions[jump][1] = len(self._instructions)

    def _load(self, text: str) -> int:
        self._libraries.append(jit.load(text, self._machine))
        return self._libraries[-1].address("kernel")

    def _launch(self, kernel: Kernel) -> None:
        source = emit_kernel(kernel, self._machine)
        for key in source.arguments:
            if isinstance(key, Strip) and key not in self.routines:
                self.routines[key] = self._load(key.text(self._machine))
        code, chunks = self._load(source.text), self.slot(source.chunks)
        at = self._add(Opcode.LAUNCH, code, chunks, 8 * len(self._arguments))
        self._arguments += map(self.slot, source.arguments)
        self.steps[at] = kernel
        self.buffers[at] = [key for key in source.arguments if isinstance(key, Buffer)]
