"""Rewrites a graph so that each rank keeps and updates only its share of the optimizer's state."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ... import ops
from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import building_with
from ...framework.liveness import needed_ops
from ...framework.rewrite import Values, close, copy_op, empty_like, rebuild_op, rewrite_ops
from ...framework.runtime.job import current_job
from ...framework.types.dims import evaluate, product
from ...framework.types.shapes import TensorType
from ...ops.tensor.views import pad_axis, slice_axis
from .spreading import gathered


def element_count(x: Variable) -> int:
    return evaluate(product(x.shape), {})


def share_name(name: str) -> str:
    return f"{name}@SHARE"


def share_type(x: Variable) -> TensorType:
    """Shares are equal runs of the flattened value. The last ones may end in padding."""
    return TensorType((-(-element_count(x) // current_job().size),), x.dtype)


def _is_pointwise(op: OperatorWithKernel, x: Variable) -> bool:
    return op.is_elementwise and not op.can_fail and op.outputs[0].shape == x.shape


def shareable(graph: Block, names: Collection[str]) -> list[Variable]:
    """Those of the named states that are updated element by element."""
    needed = needed_ops(graph.ops, [])
    found = {op.inputs[0] for op in needed if op.writes_state and op.inputs[0].name in names}
    for op in (op for op in needed if not op.writes_state):
        found.difference_update(x for x in op.inputs if not _is_pointwise(op, x))
    return [x for x in graph.inputs if x in found and element_count(x) > 1]


def with_shares(source: Block, states: Collection[Variable]) -> Block:
    """The graph on shares of `states`. What follows from them element by element is shared too."""
    (graph, values), job = empty_like(source), current_job()
    for x in states:
        values[x].type = share_type(x)
    shared, wholes = set(states), Values()

    def whole(x: Variable) -> Variable:
        if x in shared and x not in wholes:
            flat = gathered(values[x], values[x].shape[0] * job.size)
            wholes[x] = ops.reshape(slice_axis(flat, 0, 0, element_count(x)), x.shape)
        return wholes.get(x, values[x])

    def share(x: Variable, like: Variable) -> Variable:
        if x in shared and x.shape == like.shape:
            return values[x]
        (size,), flat = share_type(like).shape, ops.flatten(ops.expand(whole(x), like.shape))
        if size * job.size != flat.shape[0]:
            flat = pad_axis(flat, 0, 0, size * job.size)
        return slice_axis(flat, 0, size * job.rank, size)

    def rule(op: OperatorWithKernel, _: list[Variable]) -> Sequence[Variable]:
        if op.writes_state and (state := op.inputs[0]) in states:
            return copy_op(op, [share(x, state) for x in op.inputs])
        if any(x in shared and _is_pointwise(op, x) for x in op.inputs):
            shared.add(out := op.outputs[0])
            return rebuild_op(op, [share(x, out) if x.ndim else whole(x) for x in op.inputs])
        return copy_op(op, [whole(x) for x in op.inputs], named=True)

    rewrite_ops(graph, source.ops, values, rule)
    with building_with(block=graph):
        return close(graph, map(whole, source.outputs))
