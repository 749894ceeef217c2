"""The passes from a pruned graph to the loop IR, in order."""

from __future__ import annotations

from collections.abc import Sequence

from ..framework.block import Block
from ..framework.dims import product
from ..ops.loop_merging import merge_loops
from .buckets import bucket_collectives
from .buffering import to_nodes
from .builder import StageBuilder
from .folding import split_setup
from .fusion import fuse
from .graph import decompose, unify_dims
from .loops import Buffer, Kind, LoopProgram, Target
from .simplify import simplify

GRAPH_PASSES = (decompose, merge_loops, unify_dims, simplify, bucket_collectives)


def optimize(graph: Block) -> Block:
    for graph_pass in GRAPH_PASSES:
        graph = graph_pass(graph)
    return graph


def to_loops(graph: Block, kinds: Sequence[Kind], target: Target) -> LoopProgram:
    """Lower and fuse a graph of primitives. `kinds` tells its fed inputs from its state."""
    builder = StageBuilder(target.multiplies_halves)
    inputs = tuple(
        Buffer(x.name, x.dtype, product(x.shape), kind)
        for x, kind in zip(graph.inputs, kinds, strict=True)
    )
    outputs = tuple(Buffer(x.name, x.dtype, product(x.shape), Kind.OUTPUT) for x in graph.outputs)
    sources = [
        builder.source(x.shape, buffer) for x, buffer in zip(graph.inputs, inputs, strict=True)
    ]
    for value, buffer in zip(builder.call(graph, sources), outputs, strict=True):
        builder.copy(value, builder.source(value.shape, buffer))
    nodes = to_nodes(builder.regions[0], target)
    once, nodes, kept = ([], nodes, ()) if target.is_gpu else split_setup(nodes)
    setup = None
    if kept:
        steps, derived = fuse(once, target, kept)
        read = {buffer for step in steps for buffer in step.buffers()}
        setup = LoopProgram(
            steps, tuple(b for b in inputs if b in read), (), builder.key, derived, kept
        )
    steps, derived = fuse(nodes, target, kept)
    return LoopProgram(steps, inputs, outputs, builder.key, derived, kept, setup)
