"""Checks the graph after each pass of the compiler, so that a pass at fault is named."""

import functools

from opgraph.compiler import pipeline
from opgraph.executor.variants import Variants
from opgraph.framework import Block
from opgraph.framework.block import OpIds
from opgraph.framework.context import building_with
from opgraph.framework.errors import Error, ProgramError
from opgraph.framework.types.shapes import TensorType


def verify(graph):
    """Check that each op comes after its inputs, and gives the types that it declares."""
    defined = set(graph.inputs)
    for op in graph.ops:
        if not defined.issuperset(op.inputs):
            raise ProgramError(f"{op} runs before its inputs")
        if not op.writes_state and hasattr(op, "infer"):  # A partition gives its own their types.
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


def verified(graph_pass):
    @functools.wraps(graph_pass)
    def run(*args):
        graph = graph_pass(*args)
        try:
            if graph is not args[0]:
                verify(graph)
        except Error as error:
            raise AssertionError(f"{graph_pass.__name__} gave a faulty graph: {error}") from error
        return graph

    return run


@functools.cache
def verify_every_pass():
    """From now on, in every plan of this process."""
    pipeline.raise_pieces = verified(pipeline.raise_pieces)
    pipeline.select_kernels = verified(pipeline.select_kernels)
    pipeline.GRAPH_PASSES = tuple(map(verified, pipeline.GRAPH_PASSES))


def plans_of(program):
    """Those that runs have made, with each variant by itself."""
    plans = program.plans.values()
    return [
        x
        for plan in plans
        for x in (plan.compiled.values() if isinstance(plan, Variants) else [plan])
    ]
