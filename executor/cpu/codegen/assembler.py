"""Assembles the loop IR into native kernels and the driver's instructions, for all sizes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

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
from ...schedule import Edge, Jump, JumpUnless, Schedule
from ..runtime.driver import FIRST_FREE_SLOT, NEEDED_SCRATCH, Opcode
from .emitter import Emitter
from .llvm import module_text
from .products.contraction import ContractionEmitter, Tiling
from .products.single_row import emit_single_row
from .products.strips import Strip
from .sorting import emit_sort
from .sweeps import emit_row_kernel
from .tables.image import Symbol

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
Word: TypeAlias = "int | Symbol"
Instruction: TypeAlias = "tuple[Opcode, Word, int, int | list[int]]"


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
        self,
        program: LoopProgram,
        emitted: LoopProgram,
        target: Target,
        counts_step: bool,
        link: Callable[[str], Word],
    ) -> None:
        """`emitted` has `Source`s for the program's kernels, and `link` gives a text's address."""
        super().__init__(program)
        steps: Sequence[Any] = self.steps if emitted is program else Schedule(emitted).steps
        self.sources: dict[int, Source] = {
            at: x for at, x in enumerate(steps) if isinstance(x, Source)
        }
        self.target, self._link = target, link
        self.slots: dict[Hashable, int] = {}
        self.buffers: dict[int, list[Buffer]] = {}  # of each kernel, by its position
        self.formulas: dict[Formula, None] = {}  # for the slots that follow from sizes
        self.constants: dict[int, Word] = {}  # for those that never change
        code = [self._instruction(at, counts_step) for at in range(len(self.steps))]
        # The undo steps follow, the latest first. Each has the position from which on it is due.
        undo: Sequence[Any] = sorted(emitted.undo, key=self.due_from, reverse=True)
        self.undo = {at: self.due_from(x) for at, x in enumerate(undo, len(code) + 1)}
        code += [_STOP, *map(self._launch, self.undo, undo), _STOP]
        self.code = [word for instruction in code for word in instruction]

    @property
    def slot_count(self) -> int:
        return FIRST_FREE_SLOT + len(self.slots)

    def reserve(self, key: Hashable) -> int:
        """A slot that something else will fill."""
        return self.slots.setdefault(key, self.slot_count)

    def slot(self, key: Hashable) -> int:
        if key not in self.slots:
            slot = self.reserve(key)
            if isinstance(key, (int, Dim)):
                self.formulas[slot, key] = None
            elif isinstance(key, Strip):
                self.constants[slot] = self._link(key.text(self.target))
        return self.slots[key]

    def _instruction(self, at: int, counts_step: bool) -> Instruction:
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

    def _launch(self, at: int, source: Source) -> Instruction:
        arguments = list(map(self.slot, source.arguments))
        self.buffers[at] = [key for key in source.arguments if isinstance(key, Buffer)]
        used: Size = 0
        for buffer in (b for b in self.buffers[at] if b.kind is Kind.SCRATCH):
            self.formulas[self.slots[buffer], used] = None
            used += ceil_divide(buffer.size * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
        self.formulas[NEEDED_SCRATCH, used] = None
        if isinstance(source.chunks, tuple):
            self.formulas[self.slot(source.chunks), source.chunks[0]] = None
        return Opcode.LAUNCH, self._link(source.text), self.slot(source.chunks), arguments
