"""The ONNX graph of what a program's fetches need."""

from __future__ import annotations

from collections.abc import Sequence

from ...compiler.graph import prune
from ...framework.block import Block, needed_ops
from ...framework.context import building_with
from ...framework.dims import Dim
from ...framework.dtypes import Array
from ...framework.errors import ProgramError
from ...framework.operator import OperatorWithKernel
from ...framework.program import Program
from ...framework.variable import Variable
from ...ops.creation import identity
from ...ops.loop_merging import merge_loops
from .graph import Graph, Value
from .translate import Translator, run_key


def to_graph(program: Program, fetches: Sequence[Variable]) -> tuple[Graph, dict[Value, Array]]:
    """The graph of a test clone, and its weights. The clone is used up."""
    block, graph = program.global_block(), Graph()
    updated = _updates_as_outputs(block)
    fetches = [*fetches, *updated.values()]
    read = {x for op in needed_ops(block.ops, fetches) for x in op.inputs}.union(fetches)
    read.update(updated)
    inputs = [*program.inputs(), *updated]
    states = [x for x in program.states() if x in read and x not in updated]
    values: dict[Variable, Value] = {x: Value(x.name, x.type) for x in (*inputs, *states)}
    for x in sorted(inputs, key=lambda x: x not in read):  # Another input may have to give a size.
        for axis, size in enumerate(x.shape):
            if isinstance(size, Dim) and size.name:
                graph.dims.setdefault(size.name, (values[x], axis))
    translator = Translator(graph, run_key(graph, program.seed))
    with building_with(block=block):
        needed = merge_loops(prune(block, list(values), fetches))
        results = translator.call(needed, list(values.values()), named=True)
    if translator.refused:
        raise _refusal(list(translator.refused.values()))
    for x, value in zip(fetches, results, strict=True):
        if x in values:
            graph.outputs.append(value)
        else:
            graph.add_output(value, x.name, x.type)
    live = graph.drop_dead_nodes()
    graph.inputs = [values[x] for x in inputs if x in read or values[x] in live]
    return graph, {values[x]: program.scope.storage(x) for x in states if values[x] in live}


def _updates_as_outputs(block: Block) -> dict[Variable, Variable]:
    """ONNX has no state, so each `assign` becomes an output, which the caller feeds back."""
    writes = sorted(block.writes.items(), key=lambda item: item[0].serial)
    block.remove(list(block.writes.values()))
    with building_with(block=block):
        updated = {x: identity(op.inputs[1]) for x, op in writes}
    for x, value in updated.items():
        block.relabel(value, f"{x.name}.next")
    return updated


def _refusal(ops: Sequence[OperatorWithKernel]) -> ProgramError:
    listed = "".join(
        f"\n  {op.type}" + (f", built at {op.location}" if op.location else "") for op in ops
    )
    return ProgramError(
        "ONNX cannot hold these ops, which have only a kernel; make each an og.CompositeOp, or "
        f"give it a test_form of other ops:{listed}"
    )
