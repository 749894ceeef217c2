"""Unrolls a graph that is spread over microbatches, on a one-forward-one-backward schedule.

With P stages, stage s takes the forward pass of microbatch m at the turn s + 2m, and its backward
pass at 2P - 1 - s + 2m. So a stage holds the activations of at most P - s microbatches at a time.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial

from ... import ops
from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import Role, building_with
from ...framework.rewrite import close, empty_like, rewrite_ops
from ..passes.equal_dims import resized
from .axis.placement import Along
from .mesh_ops import MICROBATCH, Gather, OnMesh, Stored, added


def unrolled(source: Block, whole: Container[Variable], along: Along, stages: int) -> Block:
    """The `whole` values are the same for all microbatches."""
    graph, shared = empty_like(source)
    sizes = [along.sizes(index) for index in range(along.size)]
    each = [ChainMap[Variable, Variable]({}, shared) for _ in sizes]
    turns: dict[OperatorWithKernel, int] = {}

    def note_turn(op: OperatorWithKernel, index: int) -> None:
        """An op that has no stage in a pipeline runs when its result is first needed."""
        if (stage := op.pipeline_stage if stages > 1 else 0) is not None:
            first = stage if op.role is Role.FORWARD else 2 * stages - 1 - stage
            turns[graph.ops[-1]] = first + 2 * index

    def joined(op: OnMesh) -> Variable:
        first, *others = (values[op.inputs[0]] for values in each)
        if isinstance(op, Gather):
            whole = ops.concat([first, *others])
            whole.type = op.outputs[0].type
            return whole
        for index, term in enumerate(others, 1):
            first = added(Stored(), first + term)
            note_turn(term.op or op, index)
        return first

    for op in source.ops:
        if isinstance(op, OnMesh) and op.along == MICROBATCH:
            maker = op.inputs[0].op or op
            with building_with(
                block=graph, role=maker.role, location=maker.location, stage=op.pipeline_stage
            ):
                shared[op.outputs[0]] = joined(op)
        elif all(x in shared for x in op.inputs) and op.symbols.isdisjoint(sizes[0]):
            rewrite_ops(graph, [op], shared)
        else:
            for index, values in enumerate(each):
                rewrite_ops(graph, [op], values, partial(resized, sizes=sizes[index]))  # pyright: ignore[reportArgumentType]
                note_turn(op, index)
            shared |= {x: each[0][x] for x in op.outputs if x in whole}
    ordered, values = empty_like(graph)
    wanted = [*sorted(turns, key=turns.__getitem__), *graph.ops]
    rewrite_ops(ordered, _on_demand(wanted, graph.ops), values)
    return close(ordered, [values[shared[x]] for x in source.outputs])


def _on_demand(
    wanted: Iterable[OperatorWithKernel], ops: Sequence[OperatorWithKernel]
) -> Iterator[OperatorWithKernel]:
    """Each of `wanted` once, after those of `ops` that it needs."""
    binders = {op.binds: op for op in reversed(ops)}
    places = {op: at for at, op in enumerate(ops)}
    seen: set[OperatorWithKernel | None] = {None}
    for last in wanted:
        found, unvisited = [], list[OperatorWithKernel | None]([last])
        while unvisited:
            if (op := unvisited.pop()) and op not in seen:
                seen.add(op)
                found.append(op)
                unvisited += [*(x.op for x in op.inputs), *map(binders.get, op.symbols)]
        yield from sorted(found, key=places.__getitem__)
