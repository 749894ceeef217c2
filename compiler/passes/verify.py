"""Checks a graph after a pass, so that a pass at fault is named. The tests do so for every plan."""

from __future__ import annotations

from ...framework.block import Block, OpIds
from ...framework.context import building_with
from ...framework.errors import ProgramError
from ...framework.types.shapes import TensorType


def verify(graph: Block) -> None:
    """Check that each op comes after its inputs, and gives the types that it declares."""
    defined = set(graph.inputs)
    for op in graph.ops:
        if not defined.issuperset(op.inputs):
            raise ProgramError(f"{op} runs before its inputs")
        if not op.writes_state:
            with building_with(block=Block(graph.program, OpIds())):
                found = op.with_attributes().infer(*op.arguments(op.inputs))
            types = [found] if isinstance(found, TensorType) else list(found)
            if [(t.dtype, len(t.shape)) for t in types] != [(x.dtype, x.ndim) for x in op.outputs]:
                raise ProgramError(f"{op} gives {', '.join(map(str, types))}")
        for block in op.blocks():
            verify(block)
        defined.update(op.outputs)
    if not defined.issuperset(graph.outputs):
        raise ProgramError("no op makes one of the graph's outputs")
