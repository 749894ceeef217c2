"""Estimates, without a GPU, how well each kernel of a step would use one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...compiler.ir.loops import Kernel
from ...compiler.ir.sizes import UNKNOWN, class_of
from ...compiler.ir.text import format_origins, kind_of
from ...compiler.ir.work import work_of
from ...framework import Program, Variable
from ...framework.types.dims import symbols_of
from ..compiled import CompiledPlan, compiling
from ..cuda.codegen.assembler import Assembly, evaluator, is_wide
from ..cuda.runtime.nvrtc import resources
from ..cuda.target import cuda_target


@dataclass(frozen=True)
class Estimate:
    """One launch. That of a library has no blocks."""

    kind: str
    ops: str
    operations: int
    bytes: int  # of the buffers that it reads and writes, or of its accesses if those are fewer
    elements: int  # that it uses of the largest of those
    blocks: int = 0
    threads: int = 0  # of a block
    serial: int = 0  # the elements that one thread reads and writes
    scattered: int = 0  # those of them that share no sector of memory with the next thread's
    registers: int = 0  # of a thread
    spilled_bytes: int = 0


def estimates(
    program: Program, fetches: Sequence[Variable], sizes: Mapping[str, int], compiles: bool = True
) -> list[Estimate]:
    """For these sizes of the named dims. If it `compiles`, NVRTC says what each thread needs."""
    classes = tuple(sorted((name, class_of(size)) for name, size in sizes.items()))
    plan = CompiledPlan(program, fetches, replace(cuda_target(), sizes=classes))
    with compiling(classes):
        assembly = Assembly(plan.loops, plan.target)
    buffers = (x for step in plan.loops.steps for x in step.buffers())
    late = symbols_of(x.size for x in buffers) - plan.loops.derived.keys()
    known = assembly.with_derived(dict.fromkeys(late, UNKNOWN.typical) | dict(sizes))
    value, found = evaluator(known), list[tuple[Estimate, str]]()
    for step in (step for step in assembly.steps if isinstance(step, Kernel)):
        whole = Estimate(
            kind_of(step, known), format_origins(step.origins), *map(value, work_of(step))
        )
        for x in (sources := assembly.sources_of(step, value)):
            serial, scattered = map(value, x.effort)
            own = replace(whole, blocks=value(x.blocks), threads=x.threads)
            found.append(
                (replace(own, serial=serial, scattered=scattered), x.text(is_wide(x, value)))
            )
        found += [] if sources else [(whole, "")]
    texts = [*dict.fromkeys(text for _, text in found if text)]
    needs = resources(texts, plan.target.processor) if compiles else {}
    return [replace(x, **needs[text]._asdict()) if text in needs else x for x, text in found]
