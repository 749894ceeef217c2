"""Says why two neighbouring kernels were not fused: one reads what the other has written.

Fusion itself only notes which nests a kernel has refused, and why. All else is worked out here,
from the finished units, and only when somebody asks for a listing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..ir.loops import (
    Buffer,
    ClaimedKernel,
    Contraction,
    Control,
    HostCall,
    LoopProgram,
    Sort,
    Step,
    all_steps,
)
from ..target import Target
from .buffering import Node
from .fusion import AFTER_CHECKS, MOST_CANDIDATES, Unit, effects, updates_state


@dataclass(frozen=True)
class Boundary:
    """`reader` reads a buffer that `writer` wrote. In the reason, "it" is the reader."""

    writer: Step
    reader: Step
    reason: str
    between: Step | None  # a step that must run between the two. The reason then ends with it.


def boundaries(program: LoopProgram, units: Mapping[Step, Unit], target: Target) -> list[Boundary]:
    """`units` has what fusion made each step of."""
    steps = {unit: step for step, unit in units.items()}
    setup = program.setup.steps if program.setup else ()
    writers: dict[Buffer, list[Step]] = defaultdict(list)
    found = []
    for reader in (x for x in all_steps((*setup, *program.steps)) if not isinstance(x, Control)):
        unit, used = units[reader], set(reader.buffers())
        sources: dict[Step, Node] = {}  # each with the first node that reads from it
        for node in unit.nodes:
            for buffer in filter(used.__contains__, effects(node)[0]):
                sources = dict.fromkeys(writers[buffer], node) | sources
        for writer, node in sources.items():
            why = _by_kind(units[writer], unit, target)
            if writer in setup and reader not in setup:
                why = "that kernel is part of the setup, which runs only when the state changes"
            reason = (why, None) if why else _by_order(units[writer], unit, node, steps)
            found.append(Boundary(writer, reader, *reason))
        for buffer in used.intersection(_written(unit)):
            writers[buffer].append(reader)
    return found


def _by_kind(writer: Unit, reader: Unit, target: Target) -> str | None:
    """The reason, if no such two steps are ever fused."""
    first, second = writer.nodes[0], reader.nodes[0]
    if writer.region is not reader.region:
        return "the edge of a loop or of a branch lies between them"
    if isinstance(first, HostCall) or isinstance(second, HostCall):
        return "one of them runs in Python, on the host"
    if isinstance(first, Sort) or isinstance(second, Sort):
        return "a sort is always a kernel by itself"
    for node in (first, second):
        if isinstance(node, ClaimedKernel):
            return f"{node.template.name} is always a kernel by itself"
    if isinstance(first, Contraction) and target.product_library:
        return f"{target.product_library} computes that product, and can do nothing more"
    if isinstance(second, Contraction):
        if not {second.a.source, second.b}.isdisjoint(_written(writer)):
            return "a product reads each element of its operands many times, so they are stored"
        return "it joined a product, which reads whatever else it needs from memory"
    return None


def _written(unit: Unit) -> Iterator[Buffer]:
    return (buffer for node in unit.nodes for buffer in effects(node)[1])


def _by_order(
    writer: Unit, reader: Unit, node: Node, steps: Mapping[Unit, Step]
) -> tuple[str, Step | None]:
    """Why `node` of the reader did not join the writer, and the step that it waited for, if any."""
    region = writer.region
    while node not in writer.refused:
        if updates_state(node) and region.last_check > writer.turn:
            return AFTER_CHECKS, None
        late = [x for x in region.needs[node] if region.unit_of[x].turn > writer.turn]
        if not late and len(writer.refused) >= MOST_CANDIDATES:
            return f"that kernel stopped growing once it had refused {MOST_CANDIDATES} loops", None
        if not late:
            return "it first needs a loop that shares no large array with that kernel", None
        unit = region.unit_of[node := late[-1]]
        if unit is not reader and unit in steps:
            return "it also has to wait for", steps[unit]
    return writer.refused[node], None
