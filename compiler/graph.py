"""Passes from graph to graph. A graph is a closed block, which may also assign its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ..framework import dims
from ..framework.block import Block, OpIds, needed_ops
from ..framework.composite import CompositeOp
from ..framework.context import building_with
from ..framework.dims import Dim, Size
from ..framework.errors import ProgramError
from ..framework.operator import OperatorWithKernel
from ..framework.shapes import TensorType
from ..framework.variable import Variable

# Builds, in the current block, what an op becomes, given what its inputs became.
Rule: TypeAlias = Callable[[Block, OperatorWithKernel, list[Variable]], Sequence[Variable]]


def rebuild(
    source: Block,
    rule: Rule,
    inputs: Sequence[Variable] | None = None,
    outputs: Sequence[Variable] | None = None,
) -> Block:
    """A new graph of what `rule` makes of each op that is needed."""
    graph = Block(source.program, OpIds())
    inputs = source.inputs if inputs is None else inputs
    outputs = source.outputs if outputs is None else outputs
    values = {x: graph.add_input(x.name, x.type) for x in inputs}
    with building_with(block=graph):
        for op in needed_ops(source.ops, outputs):
            results = rule(graph, op, [values[x] for x in op.inputs])
            values.update(zip(op.outputs, results, strict=True))
    graph.outputs = [values[x] for x in outputs]
    graph.ops = needed_ops(graph.ops, graph.outputs)
    return graph


def copy_op(
    graph: Block,
    op: OperatorWithKernel,
    inputs: Sequence[Variable],
    inner: Callable[[Block], Block] | None = None,
    **changes: object,
) -> tuple[Variable, ...]:
    """Copy an op, with the pass `inner` applied to the blocks among its attributes."""
    return (op.with_blocks(inner) if inner else op).copy_to(graph, inputs, False, **changes).outputs


def prune(block: Block, inputs: Sequence[Variable], fetches: Sequence[Variable]) -> Block:
    """The part of a program's block that its updates and `fetches` need."""
    return rebuild(block, copy_op, inputs, fetches)


def decompose(source: Block) -> Block:
    """Replace each composite by the primitives that it is made of."""

    def expand(
        graph: Block,
        op: OperatorWithKernel,
        inputs: list[Variable],
        outer: OperatorWithKernel | None = None,
    ) -> Sequence[Variable]:
        outer = outer or op
        if not isinstance(op, CompositeOp):
            origin = {"role": outer.role, "location": outer.location, "part_of": outer}
            return copy_op(graph, op, inputs, decompose, **origin)
        values = dict(zip(op.body.inputs, inputs, strict=True))
        for part in needed_ops(op.body.ops, op.body.outputs):
            results = expand(graph, part, [values[x] for x in part.inputs], outer)
            values.update(zip(part.outputs, results, strict=True))
        for inner, named in zip(op.body.outputs, op.outputs, strict=True):
            if all(values[inner] is not x for x in inputs):  # Listings then show the user's names.
                graph.relabel(values[inner], named.name)
        return [values[x] for x in op.body.outputs]

    return rebuild(source, expand)


def unify_dims(source: Block) -> Block:
    """Where ops need a fed dim to equal another size, use that size everywhere."""
    fed = dims.symbols_of(size for x in source.inputs for size in x.shape)
    known = equal_dims(source.ops, fed)
    return with_sizes(source, known) if known else source


def equal_dims(ops: Sequence[OperatorWithKernel], fed: frozenset[str]) -> dict[str, Size]:
    """The size that `ops` need each of some `fed` dims to have, in terms of the others."""
    known: dict[str, Size] = {}
    for requirement in (r for op in ops for r in op.requirements if r.relation == "=="):
        sides = [dims.substitute(side, known) for side in (requirement.left, requirement.right)]
        for size, other in (sides[::-1], sides):
            name, needs = size.name if isinstance(size, Dim) else None, dims.symbols_of([other])
            if name in fed and name not in needs and needs <= fed:
                known = {k: dims.substitute(v, {name: other}) for k, v in known.items()}
                known[name] = other
                break
    return known


def with_sizes(source: Block, sizes: Mapping[str, Size]) -> Block:
    def replaced(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(replaced, value))
        if isinstance(value, Block):
            return with_sizes(value, sizes)
        return dims.substitute(value, sizes) if isinstance(value, Dim) else value

    def rule(graph: Block, op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        attributes = {name: replaced(value) for name, value in op.attributes.items()}
        return copy_op(graph, op, inputs, None, **attributes)

    graph = rebuild(source, rule)
    for x in graph.vars.values():
        x.type = TensorType(tuple(dims.substitute(size, sizes) for size in x.shape), x.dtype)
    return graph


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
