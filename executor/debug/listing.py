"""What each stage of compiling makes of a program, as text."""

from __future__ import annotations

from collections.abc import Sequence

from ...compiler.ir.loops import Control, HostCall, all_steps
from ...compiler.ir.text import format_decisions, format_origins, format_program
from ...framework.program import Program
from ...framework.variable import Variable
from ..compiled import loop_program, optimized_graph
from ..cpu.codegen.assembler import emit_kernel
from ..cpu.codegen.strips import Strip
from ..cpu.host import host_machine, target_of
from ..cpu.runtime import jit
from ..plan import Plan


def listing(program: Program, fetches: Sequence[Variable], stage: str) -> str:
    """`stage` is "kernels", "graph", "loops", "llvm" or "assembly"."""
    plan, machine = Plan(program, fetches), host_machine()
    graph = optimized_graph(plan, target := target_of(machine), decisions := [])
    if stage == "kernels":
        return format_decisions(decisions)
    if stage == "graph":
        return str(graph)
    loops = loop_program(plan, graph, target)
    if stage == "loops":
        return format_program(loops)
    steps = (*(loops.setup.steps if loops.setup else ()), *loops.steps)
    users: dict[str, list[str]] = {}  # of each distinct piece of code
    for step in all_steps(steps):
        if not isinstance(step, (Control, HostCall)):
            source = emit_kernel(step, machine)
            users.setdefault(source.text, []).append(format_origins(step.origins) or "a copy")
            for strip in (key for key in source.arguments if isinstance(key, Strip)):
                user = f"a tile of {strip.rows} x {strip.width} of a product"
                users[strip.text(machine)] = [user]
    return "\n".join(
        "".join(f"; {user}\n" for user in found)
        + (text if stage == "llvm" else jit.assembly(text, machine))
        for text, found in users.items()
    )
