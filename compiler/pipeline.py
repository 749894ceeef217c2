"""The passes from a pruned graph to the loop IR, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..framework import Block, Variable
from ..framework.liveness import all_ops
from ..framework.types.dims import product
from .ir.builder import StageBuilder
from .ir.loops import Buffer, Kind, LoopProgram, Step
from .memory.asked import as_asked
from .passes.equal_dims import unify_dims
from .passes.loop_merging import merge_loops
from .passes.merging import merge_equal_ops
from .passes.raising.replacing import raise_pieces
from .passes.selection import Decision, select_kernels
from .passes.simplify import fold_constants, transpose_products
from .passes.trimming import trim_control_flow
from .schedule.buffering import to_nodes
from .schedule.fusion import Unit, effects, fuse
from .schedule.nests import Nest
from .schedule.setup import split_setup
from .target import Target

# They run in this order, after kernel selection has left only primitives and selected ops.
GRAPH_PASSES = (
    merge_loops,
    unify_dims,
    merge_equal_ops,
    trim_control_flow,
    fold_constants,
    transpose_products,
)


def optimize(
    graph: Block,
    target: Target,
    fixed: Sequence[Variable] = (),
    decisions: list[Decision] | None = None,
) -> Block:
    """The graph to lower. Its `fixed` inputs are the same from run to run."""
    graph = select_kernels(raise_pieces(graph, target), target, fixed, decisions)
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph)
    return graph


def to_loops(
    graph: Block, kinds: Sequence[Kind], target: Target, made_of: dict[Step, Unit] | None = None
) -> LoopProgram:
    """Lower and fuse a graph of primitives. `kinds` tells its fed inputs from its state."""
    builder = StageBuilder(target)
    inputs = tuple(
        Buffer(x.name, x.dtype, product(x.shape), kind)
        for x, kind in zip(graph.inputs, kinds, strict=True)
    )
    outputs = tuple(Buffer(x.name, x.dtype, product(x.shape), Kind.OUTPUT) for x in graph.outputs)
    sources = [
        builder.source(x.shape, buffer) for x, buffer in zip(graph.inputs, inputs, strict=True)
    ]
    for value, buffer in zip(builder.call(graph, sources), outputs, strict=True):
        builder.fetch(value, buffer)
    nodes = to_nodes(builder.regions[0], target)
    once, nodes, kept = split_setup(nodes) if target.keeps_setup else ([], nodes, ())
    setup = None
    if kept:
        steps, derived = fuse(once, target, kept, made_of)
        read = {buffer for step in steps for buffer in step.buffers()}
        setup = LoopProgram(
            steps, tuple(b for b in inputs if b in read), (), builder.key, derived, kept
        )
    undoing = [node for node in nodes if isinstance(node, Nest) and node.undoes]
    logged = [buffer for node in undoing for buffer in effects(node)[0]]
    undo, _ = fuse(undoing, target, logged)
    nodes = [node for node in nodes if node not in undoing]
    units = {} if made_of is None else made_of
    steps, derived = fuse(nodes, target, [*kept, *logged], units)
    loops = LoopProgram(steps, inputs, outputs, builder.key, derived, kept, setup, undo)
    if not any(op.recomputed_in for op in all_ops(graph.ops)):
        return loops
    return replace(loops, steps=as_asked(steps, units, loops.pinned()))
