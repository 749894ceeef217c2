"""Assembles the loop IR into native kernels and the driver's instructions, for all sizes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ....compiler.ir.forms import form_of
from ....compiler.ir.loops import (
    Buffer,
    ClaimedKernel,
    Contraction,
    Control,
    HostCall,
    Kernel,
    Kind,
    LoopProgram,
    RowKernel,
    Step,
)
from ....compiler.target import Target
from ....framework.runtime.allocation import ALIGNMENT
from ....framework.types.dims import Dim, Size, ceil_divide
from ....framework.types.dtypes import INT64
from ...schedule import Edge, Jump, JumpUnless, Schedule, value_of
from ..runtime import jit
from ..runtime.driver import FIRST_FREE_SLOT, SCRATCH_STRIDE, Opcode, runtime_for
from .emitter import Emitter
from .llvm import module_text
from .products.contraction import ContractionEmitter, Tiling
from .products.single_row import emit_single_row
from .products.strips import Strip
from .sorting import emit_sort
from .sweeps import emit_row_kernel

STEP = object()  # the key of the slot that holds the address of the scope's step
_STOP = Opcode.STOP, 0, 0, 0


@dataclass(frozen=True)
class Source:
    """A kernel's code, what it takes as arguments, and what counts its chunks."""

    text: str
    arguments: tuple[Hashable, ...]
    chunks: Hashable
    used: tuple[Buffer, ...]
    written: tuple[Buffer, ...]

    def buffers(self) -> Iterable[Buffer]:
        return self.used

    def on(self, others: Mapping[Any, Buffer]) -> Source:
        """The same code, with some buffers in place of its own."""
        arguments, used, written = (
            tuple(others.get(x, x) for x in keys)
            for keys in (self.arguments, self.used, self.written)
        )
        return Source(self.text, arguments, self.chunks, used, written)  # pyright: ignore[reportArgumentType]


# A slot, and what it holds once a run's sizes are known. A tiling fills several slots.
Formula: TypeAlias = "tuple[int, Size | Tiling]"


def emit_kernel(kernel: Kernel, target: Target) -> Source:
    e = Emitter(target)
    if isinstance(kernel, RowKernel):
        emit_row_kernel(e, kernel)
        chunks = kernel.chunks
    elif isinstance(kernel, Contraction) and kernel.row.extent == 1:
        chunks = emit_single_row(e, kernel)
    elif isinstance(kernel, Contraction):
        chunks = (ContractionEmitter(e, kernel).emit(), "chunks")
    elif isinstance(kernel, ClaimedKernel):
        chunks = kernel.template.emit(e, kernel)
    else:
        chunks = emit_sort(e, kernel)
    text = sys.intern(module_text(e.f))
    return Source(
        text, tuple(e.arguments), chunks, tuple(dict.fromkeys(kernel.buffers())), tuple(e.written)
    )


def emit_program(
    program: LoopProgram, target: Target, compile: Callable[[str], None]
) -> LoopProgram:
    """The program with a `Source` in place of each kernel. `compile` is handed each text."""
    strips: set[Strip] = set()
    known: dict[Hashable, tuple[Source, list[Buffer]]] = {}

    def emit(step: Step) -> Any:
        if isinstance(step, Control):
            return replace(
                step, first=tuple(map(emit, step.first)), second=tuple(map(emit, step.second))
            )
        if isinstance(step, HostCall):
            return step
        form, buffers = form_of(step)
        if form in known:
            source, theirs = known[form]
            return source.on(dict(zip(theirs, buffers, strict=True)))
        compile((source := emit_kernel(step, target)).text)
        known[form] = source, buffers
        for strip in {x for x in source.arguments if isinstance(x, Strip)} - strips:
            strips.add(strip)
            compile(strip.text(target))
        return source

    steps, undo = (tuple(map(emit, part)) for part in (program.steps, program.undo))
    setup = program.setup and emit_program(program.setup, target, compile)
    return replace(program, steps=steps, undo=undo, setup=setup)


class Assembly(Schedule):
    """An instruction for each step. They name buffers and sizes by slots, which a run fills."""

    def __init__(
        self, program: LoopProgram, emitted: LoopProgram, target: Target, counts_step: bool
    ) -> None:
        """`emitted` is the same program, with `Source`s for its kernels."""
        super().__init__(program)
        steps: Sequence[Any] = self.steps if emitted is program else Schedule(emitted).steps
        self.sources: dict[int, Source] = {
            at: x for at, x in enumerate(steps) if isinstance(x, Source)
        }
        self.runtime, self._target = runtime_for(target), target
        self.slots: dict[Hashable, int] = {}
        self.buffers: dict[int, list[Buffer]] = {}  # of each kernel, by its position
        self.formulas: list[Formula] = []  # for the slots that follow from sizes
        self._libraries: list[jit.Library] = []
        self._arguments: list[int] = []
        code = [self._instruction(at, counts_step) for at in range(len(self.steps))]
        # The undo steps follow, the latest first. Each has the position from which on it is due.
        undo: Sequence[Any] = sorted(emitted.undo, key=self.due_from, reverse=True)
        self.undo = {at: self.due_from(x) for at, x in enumerate(undo, len(code) + 1)}
        code += [_STOP, *map(self._launch, self.undo, undo), _STOP]
        self.late_formulas = self.by_late_dim(
            ((slot, x), x.symbols) for slot, x in self.formulas if not isinstance(x, int)
        )
        self._argument_table = np.array(self._arguments, INT64)
        self._code = np.array(code, INT64)
        self._code[self._code[:, 0] == Opcode.LAUNCH, 3] += self._argument_table.ctypes.data
        self.address: int = self._code.ctypes.data

    def slot(self, key: Hashable) -> int:
        if key not in self.slots:
            self.slots[key] = FIRST_FREE_SLOT + len(self.slots)
            if isinstance(key, (int, Dim)):
                self.formulas.append((self.slots[key], key))
            elif isinstance(key, Strip):
                self.formulas.append((self.slots[key], self._load(key.text(self._target))))
        return self.slots[key]

    def _instruction(self, at: int, counts_step: bool) -> tuple[Opcode, int, int, int]:
        match step := self.steps[at]:
            case Edge.END if counts_step:  # Natively, so no interrupt can part it from updates.
                return Opcode.COUNT, self.slot(STEP), 0, 0
            case Edge():
                return Opcode.JUMP, at + 1, 0, 0
            case Jump():
                return Opcode.JUMP, step.to, 0, 0
            case JumpUnless():
                return Opcode.JUMP_UNLESS, step.to, self.slot(step.condition), 0
            case HostCall():
                for buffer in step.buffers():
                    self.slot(buffer)
                return _STOP
            case _:
                return self._launch(at, self.sources[at])

    def _load(self, text: str) -> int:
        self._libraries.append(jit.load(text, self._target))
        return self._libraries[-1].address("kernel")

    def _launch(self, at: int, source: Source) -> tuple[Opcode, int, int, int]:
        first = len(self._arguments)
        self._arguments += map(self.slot, source.arguments)
        self.buffers[at] = [key for key in source.arguments if isinstance(key, Buffer)]
        used: Size = 0
        for buffer in (b for b in self.buffers[at] if b.kind is Kind.SCRATCH):
            self.formulas.append((self.slots[buffer], used))
            used += ceil_divide(buffer.size * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
        if used != 0:
            self.formulas.append((SCRATCH_STRIDE, used))
        if isinstance(source.chunks, tuple):
            self.formulas.append((self.slot(source.chunks), source.chunks[0]))
        return Opcode.LAUNCH, self._load(source.text), self.slot(source.chunks), 8 * first

    def numbers(
        self, formulas: Iterable[Formula], sizes: Mapping[str, int], threads: int
    ) -> dict[int, int]:
        """The value of each slot, leaving out those that wait for a dim which `sizes` lacks."""
        found = {SCRATCH_STRIDE: 0}
        for slot, x in formulas:
            if isinstance(x, Tiling):
                named = x.numbers(sizes, threads) if x.symbols <= sizes.keys() else {}
                found.update((self.slots[x, name], number) for name, number in named.items())
            elif (number := value_of(x, sizes)) is not None:
                # All kernels share the scratch, so it must fit the one that needs the most.
                found[slot] = max(number, found.get(slot, number))
        return found
