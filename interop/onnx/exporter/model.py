"""The ONNX graph of what a program's fetches need."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ....compiler.passes.loop_merging import merge_loops
from ....compiler.passes.merging import merge_equal_ops
from ....compiler.passes.trimming import trim
from ....framework import Block, OperatorWithKernel, Program, Variable
from ....framework.context import building_with
from ....framework.errors import ProgramError
from ....framework.liveness import needed_ops
from ....framework.rewrite import prune
from ....framework.types.dims import Dim
from ....framework.types.dtypes import Array
from ....ops.control.blocks import ControlFlowOp
from ....ops.tensor.creation import identity
from . import conditions
from .graph import Graph, Value
from .quantized import unsigned, with_quantized_products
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
    with building_with(block=block):
        needed = prune(block, list(values), fetches)
        if any(isinstance(op, ControlFlowOp) for op in needed.ops):  # A gradient repeats its loop.
            needed = trim(merge_equal_ops(merge_loops(needed)))
        needed, moved = with_quantized_products(needed, {x.name for x in states if not x.feedable})
        fed: dict[Variable, Value] = {x: values[x] for x in inputs if x in read}
        _bind_dims(graph, fed)
        for x, value in fed.items():
            conditions.require_declared_shape(graph, value, x)
        _bind_dims(graph, {x: values[x] for x in inputs})  # Another may have to give a size.
        operands = values | _guarded_input(graph, needed, fed, fetches)
        translator = Translator(graph, run_key(graph, program.seed))
        results = translator.call(needed, list(operands.values()), named=True)
    if translator.refused:
        raise _refusal(list(translator.refused.values()))
    computed = {x: value for x, value in zip(fetches, results, strict=True) if x not in values}
    conditions.add_outputs(graph, list(computed.values()), list(computed))
    outputs = values | dict(zip(computed, graph.outputs, strict=True))
    graph.outputs = [outputs[x] for x in fetches]
    live = graph.drop_dead_nodes()
    graph.inputs = [values[x] for x in inputs if x in read or values[x] in live]
    # An input that is an initializer too has that as its default.
    graph.inputs += [values[x] for x in states if x.feedable and values[x] in live]
    stored = {values[x]: program.scope.read(x) for x in states if values[x] in live}
    stored |= {x: unsigned(array) for x, array in stored.items() if x.name in moved}
    defaults = {values[x]: x.default for x in program.inputs() if x.default is not None}
    return graph, stored | {x: defaults[x] for x in graph.inputs if x in defaults}


def _updates_as_outputs(block: Block) -> dict[Variable, Variable]:
    """ONNX has no state, so each `assign` becomes an output, which the caller feeds back."""
    writes = sorted(block.writes.items(), key=lambda item: item[0].serial)
    block.remove(list(block.writes.values()))
    with building_with(block=block):
        updated = {x: identity(op.inputs[1]) for x, op in writes}
    for x, value in updated.items():
        block.relabel(value, f"{x.name}.next")
    return updated


def _bind_dims(graph: Graph, inputs: Mapping[Variable, Value]) -> None:
    for x, value in inputs.items():
        for axis, size in enumerate(x.shape):
            if isinstance(size, Dim) and size.name:
                graph.dims.setdefault(size.name, (value, axis))


def _guarded_input(
    graph: Graph, block: Block, fed: Mapping[Variable, Value], fetches: Sequence[Variable]
) -> dict[Variable, Value]:
    """An input that takes on the conditions on fed sizes, unless an output is cheaper to copy."""
    requirements = (r for op in block.ops for r in op.requirements)
    conditions.require(graph, (r for r in requirements if r.symbols <= graph.dims.keys()))
    ends = [*fed, *fetches]
    if (x := ends[conditions.smallest(ends)]) not in fed:
        return {}
    return {x: conditions.guarded(graph, fed[x], list(graph.conditions))}


def _refusal(ops: Sequence[OperatorWithKernel]) -> ProgramError:
    listed = "".join(
        f"\n  {op.type}" + (f", built at {op.location}" if op.location else "") for op in ops
    )
    return ProgramError(
        "ONNX cannot hold these ops, which have only a kernel; make your own an og.CompositeOp, or "
        f"give it a test_form of other ops:{listed}"
    )
