"""What each stage of compiling makes of a program, as text. No stage needs its device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...compiler.ir.loops import Contraction, Control, HostCall, Kernel, LoopProgram, all_steps
from ...compiler.ir.text import format_origins, format_program, kind_of
from ...compiler.passes.selection import DECOMPOSED, GENERATED, Decision
from ...compiler.schedule.boundaries import Boundary, boundaries
from ...compiler.target import Target
from ...framework import Program, Variable
from ...framework.errors import ArgumentError
from ...framework.io.text import printable
from ..compiled import loop_program, optimized_graph
from ..cpu.codegen.assembler import emit_kernel
from ..cpu.codegen.products.strips import Strip
from ..cpu.host import host_target
from ..cpu.runtime import jit
from ..cuda.codegen.assembler import Assembly
from ..cuda.codegen.prelude import module_text
from ..cuda.runtime.nvrtc import compile_ptx
from ..cuda.target import cuda_target
from ..plan import Plan

# The stages of emitted code, each with the kind of place that has it.
CODE_STAGES = {"llvm": "cpu", "assembly": "cpu", "cuda": "cuda", "ptx": "cuda"}


def listing(program: Program, fetches: Sequence[Variable], stage: str, place: str = "cpu") -> str:
    """`stage` is "kernels", "graph", "loops", or one of `CODE_STAGES`."""
    if (needed := CODE_STAGES.get(stage, place)) != place:
        raise ArgumentError(f"the device {place} has no stage {stage}; use --device {needed}")
    plan, target = Plan(program, fetches), host_target() if place == "cpu" else cuda_target()
    graph = optimized_graph(plan, target, decisions := [])
    if stage == "graph":
        return str(graph)
    loops = loop_program(plan, graph, target, units := {})
    if stage == "kernels":
        kernels = _format_kernels(loops, boundaries(loops, units, target))
        parts = _format_decisions(decisions), kernels, _format_target(target)
        return "\n\n".join(filter(None, parts))
    if stage == "loops":
        return format_program(loops)
    return (_cpu_code if place == "cpu" else _cuda_code)(loops, target, stage)


def _steps(loops: LoopProgram) -> Iterator[Kernel | HostCall]:
    steps = (*(loops.setup.steps if loops.setup else ()), *loops.steps)
    return (step for step in all_steps(steps) if not isinstance(step, Control))


def _ops(step: Kernel | HostCall) -> str:
    return format_origins(step.origins) or "a copy"


def _format_decisions(decisions: Sequence[Decision]) -> str:
    """Each op with what computes it. Of its parts, only those that had a choice are listed."""
    lines: list[str] = []
    for decision in reversed(decisions):
        op, indent = decision.op, "  " * decision.depth
        own = [f"{indent}{op.type}({', '.join(x.name for x in op.inputs)}): {decision.chosen}"]
        own[0] += f"  # {op.location}" if op.location and not decision.depth else ""
        own += [f"{indent}  not {name}: {reason}" for name, reason in decision.refusals]
        has_choice = decision.refusals or decision.chosen not in (DECOMPOSED, GENERATED)
        if has_choice or not decision.depth or (lines and lines[-1].startswith(indent + " ")):
            lines += reversed(own)
    return "\n".join(map(printable, reversed(lines)))


def _format_kernels(loops: LoopProgram, found: Sequence[Boundary]) -> str:
    """Each kernel, and why it was not fused with each of those whose results it reads."""
    numbers: dict[object, int] = {step: at for at, step in enumerate(_steps(loops), 1)}
    lines: dict[object, list[str]] = {
        step: [f"kernel {numbers[step]}: {printable(kind_of(step, {}))}  # {_ops(step)}"]
        for step in _steps(loops)
    }
    for x in sorted(found, key=lambda x: numbers[x.writer]):
        between = f" kernel {numbers[x.between]}" if x.between in numbers else " a loop or a branch"
        reason = x.reason + (between if x.between else "")
        lines[x.reader].append(f"  not fused with kernel {numbers[x.writer]}: {reason}")
    return "\n".join(line for own in lines.values() for line in own)


def _format_target(target: Target) -> str:
    caches = (size >> 10 for size in (target.first_cache, target.second_cache) if size)
    offers = {
        "vector registers": target.registers
        and f"{target.registers} of {target.vector_bytes} bytes",
        "caches": " and ".join(f"{size} KiB" for size in caches),
        "shared memory": target.shared_memory and f"{target.shared_memory >> 10} KiB",
        "dot-product instructions": ", ".join(
            dict.fromkeys(x.instruction for x in target.microkernels)
        ),
        "library for products": target.product_library,
        "claims": ", ".join(f"{claim.name} for {claim.op.type}" for claim in target.claims),
    }
    lines = (f"\n  {what}: {text}" for what, text in offers.items() if text)
    return f"target: {target.place}, {target.processor}{''.join(lines)}"


def _cpu_code(loops: LoopProgram, target: Target, stage: str) -> str:
    users: dict[str, list[str]] = defaultdict(list)  # of each distinct piece of code
    for step in (step for step in _steps(loops) if not isinstance(step, HostCall)):
        source = emit_kernel(step, target)
        users[source.text].append(_ops(step))
        for strip in (key for key in source.arguments if isinstance(key, Strip)):
            users[strip.text(target)] = [f"a tile of {strip.rows} x {strip.width} of a product"]
    return "\n".join(
        "".join(f"; {user}\n" for user in found)
        + (text if stage == "llvm" else jit.assembly(text, target))
        for text, found in users.items()
    )


def _cuda_code(loops: LoopProgram, target: Target, stage: str) -> str:
    """One module, with the indices of 32 bits that all but the largest arrays get."""
    assembly, users = Assembly(loops, target), defaultdict[str, list[str]](list)
    libraries = defaultdict[str | None, list[str]](list)
    for step in (step for step in assembly.steps if isinstance(step, Kernel)):
        for source in (sources := assembly.sources_of(step)):
            users[source.text(wide=False)].append(_ops(step))
        if not sources:
            library = target.product_library if isinstance(step, Contraction) else "cuDNN"
            libraries[library].append(_ops(step))
    text, names = module_text(list(users))
    named = [*zip(names, users.values(), strict=True), *libraries.items()]
    head = "".join(f"// {name}: {ops}\n" for name, found in named for ops in found)
    return head + (text if stage == "cuda" else compile_ptx(text, target.processor))
