"""Compiles a program for one processor, into the tables that an exported runtime reads.

Python compiles a variant for each class of sizes as it meets one. An export has them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...compiler.ir.loops import Buffer, HostCall, LoopProgram, all_steps
from ...compiler.ir.sizes import CLASSES, UNKNOWN, Classes, assuming, exactly, surely_at_most
from ...compiler.ir.text import format_origins
from ...compiler.target import Target
from ...executor.arena import LIMIT
from ...executor.compiled import CompiledPlan, compiling
from ...executor.cpu.codegen.assembler import STEP, Assembly, emit_program
from ...executor.cpu.codegen.tables.image import Symbol
from ...executor.cpu.codegen.tables.sections import Sections
from ...executor.cpu.runtime.setup import recipes_of
from ...executor.execution import Condition
from ...executor.plan import Plan
from ...executor.schedule import Entry, bytes_of
from ...executor.variants import SMALL, sizes_of_values
from ...framework import State, Variable
from ...framework.errors import ProgramError
from ...framework.types.dims import Size, product, symbols_of
from ...ops.tensor.checks import Check
from .interface import Interface, default_of
from .runtime import tables

CLASSED_DIMS = 2  # Each multiplies the variants by six.


class Numbers:
    """What the plans of all processors share: the numbers of a handle's blocks, and its limits."""

    def __init__(self) -> None:
        self.late: dict[str, int] = {}
        self.prepared: dict[bytes, int] = {}  # by their recipes
        self.most_slots = self.most_buffers = 0


class Planner:
    def __init__(
        self,
        plan: Plan,
        interface: Interface,
        states: Sequence[State],
        numbers: Numbers,
        link: Callable[[str], Symbol],
    ) -> None:
        self._plan, self._interface, self._states = plan, interface, states
        self._numbers, self._link = numbers, link

    def plans(self, target: Target) -> list[tables.Plan]:
        """A run takes the first that is for its sizes."""
        dims = self._interface.dims
        sizes = [x for x in sizes_of_values(self._plan) if symbols_of([x]) <= {*dims}]
        has_small_runs = all(x <= SMALL for x in sizes if isinstance(x, int))
        variants = [(), *self._classes()] if dims and has_small_runs else self._classes()
        compiled = [self._compiled(replace(target, sizes=x)) for x in variants]
        found = [self._described(x, sizes if dims and not x.target.sizes else ()) for x in compiled]
        if any(x.retries for x in compiled):
            retry = self._described(self._compiled(target.without_retries()))
            found = [
                replace(x, retry=retry if own.retries else None)
                for x, own in zip(found, compiled, strict=True)
            ]
        # Sizes that are left break a condition, and any plan says which.
        return [
            *found,
            replace(found[-1], least=[0] * len(dims), most=[LIMIT] * len(dims), small=None),
        ]

    def _classes(self) -> Iterator[Classes]:
        """Those in which the ops' conditions on sizes may hold."""
        dims, is_any = self._interface.dims[:CLASSED_DIMS], False
        conditions = {x for op in self._plan.ops for x in op.requirements}
        sides = [(x.left, x.right) for x in conditions]
        sides += [(x.right, x.left) for x in conditions if x.relation == "=="]
        for chosen in itertools.product([exactly(1), *CLASSES], repeat=len(dims)):
            with assuming(classes := tuple(sorted(zip(dims, chosen, strict=True)))):
                is_possible = not any(surely_at_most(high + 1, low) for low, high in sides)
            if is_possible:
                is_any = True
                yield classes
        if not is_any:
            yield ()

    def _compiled(self, target: Target) -> CompiledPlan:
        plan = CompiledPlan(self._plan.program, self._plan.fetches, target)
        calls = (x.op for x in all_steps(plan.loops.steps) if isinstance(x, HostCall))
        if refused := [f"\n  {op.type}, built at {op.location}" for op in calls if not op.binds]:
            raise ProgramError(
                "these ops have only a kernel in Python, so C cannot run them; make your own an "
                f"og.CompositeOp, or compute them outside the program:{''.join(sorted({*refused}))}"
            )
        return plan

    def _assembled(self, plan: CompiledPlan) -> tuple[Assembly, Assembly | None]:
        loops, target = plan.loops, plan.target
        with compiling(target.sizes):
            emitted = emit_program(loops, target, lambda text: None)
            setup = None
            if loops.setup and emitted.setup:
                setup = Assembly(loops.setup, emitted.setup, target, False, self._link)
            return Assembly(loops, emitted, target, plan.is_step, self._link), setup

    def _described(self, plan: CompiledPlan, small: Sequence[Size] = ()) -> tables.Plan:
        (assembly, setup), interface = self._assembled(plan), self._interface
        ports = list(self._ports(plan, assembly))
        small_slots = list(map(assembly.slot, small))
        fetched = zip(plan.fetches, plan.loops.outputs, strict=True)
        sections = Sections(
            assembly, plan.conditions, [x for y, x in fetched if interface.is_late(y)]
        )
        classes = [dict(plan.target.sizes).get(name, UNKNOWN) for name in interface.dims]
        return tables.Plan(
            least=[x.least for x in classes],
            most=[int(min(x.most, LIMIT)) for x in classes],
            small=small_slots or None,
            dims=list(map(sections.dim, interface.dims)),
            ports=ports,
            key=assembly.slot(plan.loops.key),
            step=assembly.slot(STEP),
            bindings=[self._binding(assembly, sections, at) for at in range(len(assembly.steps))],
            failures=list(map(_failure, assembly.steps)),
            conditions=list(map(_broken, plan.conditions)),
            undo=[word for pair in assembly.undo.items() for word in pair],
            prepared=list(self._prepared(plan.loops, assembly, setup)) if setup else [],
            setup=setup and self._code(plan, setup, Sections(setup)),
            code=self._code(plan, assembly, sections),  # last, since the others add slots
            retry=None,
        )

    def _code(self, plan: CompiledPlan, assembly: Assembly, sections: Sections) -> tables.Code:
        buffers = {x.name: buffer for x, buffer in plan.buffers.items()}
        states = [assembly.slot(buffers.get(x.name)) for x in self._states]
        slots: list[object] = [assembly.constants.get(at, 0) for at in range(assembly.slot_count)]
        for key, slot in assembly.slots.items():
            if isinstance(key, Buffer) and key.array is not None:
                slots[slot] = key.array.tobytes()
        numbers = self._numbers
        numbers.most_slots = max(numbers.most_slots, len(slots))
        numbers.most_buffers = max(numbers.most_buffers, *map(len, sections.buffers.values()))
        return tables.Code(assembly.code, len(assembly.steps), slots, sections.by_bound[()], states)  # pyright: ignore[reportArgumentType]

    def _ports(self, plan: CompiledPlan, assembly: Assembly) -> Iterator[tables.Port]:
        at = len(self._interface.dims)
        held: list[tuple[Variable, Buffer]] = [(x, plan.buffers[x]) for x in self._interface.inputs]
        defaults = [*map(default_of, self._interface.inputs), *[None] * len(plan.fetches)]
        held += zip(plan.fetches, plan.loops.outputs, strict=True)
        for (x, buffer), default in zip(held, defaults, strict=True):
            shape = list(map(assembly.slot, x.shape)) if self._interface.is_late(x) else None
            count = assembly.slot(product(x.shape))
            yield tables.Port(repr(x).encode(), at, assembly.slot(buffer), count, shape, default)
            at += 2 if shape else 1

    def _binding(self, assembly: Assembly, sections: Sections, at: int) -> tables.Binding | None:
        if not isinstance(step := assembly.steps[at], HostCall):
            return None
        name, late = step.op.binds, self._numbers.late
        block = tables.FIRST_LATE_BLOCK + late.setdefault(name, len(late))
        section, ((size, _),) = sections.by_bound[sections.bound_at[at]], step.inputs
        origin = format_origins((step.op,)).encode()
        return tables.Binding(assembly.slot(size), sections.dim(name), section, block, origin)

    def _prepared(
        self, loops: LoopProgram, assembly: Assembly, setup: Assembly
    ) -> Iterator[tables.Prepared]:
        recipes, known = recipes_of(setup), self._numbers.prepared
        for x, size in bytes_of(loops.kept, setup.with_derived({})).items():
            number = known.setdefault(recipes[x].digest, len(known))
            yield tables.Prepared(number, size, assembly.slot(x), setup.slot(x))


def _failure(step: Entry) -> bytes | None:
    """Kernels only raise a flag, so this names all that the kernel checks."""
    ops = tuple(op for op in getattr(step, "origins", ()) if op.can_fail)
    if not ops:
        return b"a value is one that the model cannot take" if hasattr(step, "origins") else None
    told: dict[object, str] = {}  # for each of the user's ops, whose own check says the most
    for op in sorted(ops, key=lambda op: not isinstance(op, Check)):
        words = op.message_for("given") if isinstance(op, Check) else "an index is out of range"
        told.setdefault(op.part_of or op, words)
    return f"{', or '.join(dict.fromkeys(told.values()))}, in {format_origins(ops)}".encode()


def _broken(condition: Condition) -> bytes:
    op, x = condition
    return f"{x.what}: {op.type} at {op.location} needs {x.left} {x.relation} {x.right}".encode()
