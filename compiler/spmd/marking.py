"""Puts `Mark` ops into a graph, for the passes that spread it to obey."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import Role, building_with
from ...framework.rewrite import Values, close, copy_op, empty_like, rewrite_ops
from ...framework.types.dims import estimate, product
from ...ops.tensor import indexed
from .mesh import DATA
from .mesh_ops import Mark, Stored, added

KEPT_GATHERED = 4  # the weights that were read last, whose next read needs no new gathering


def with_marks(
    source: Block,
    axes: Collection[str],
    states: Collection[str] = (),
    gradients: Mapping[str, Sequence[Mark]] = {},
) -> Block:
    """Users' marks along `axes` as ops, but for those of `states`; and more on `gradients`."""

    def marked(new: Variable, old: Variable) -> Variable:
        own = [(along, axis) for along, axis in old.shards if along in axes and 0 not in old.shape]
        for mark in (*(Mark(along=x, axis=axis) for x, axis in own), *gradients.get(old.name, ())):
            new = added(mark.with_attributes(), new)
        return new

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> list[Variable]:
        found = copy_op(op.with_blocks(lambda x: with_marks(x, axes)), inputs)
        return list(map(marked, found, op.outputs))

    graph, values = empty_like(source)
    with building_with(block=graph, stage=None):
        values |= {x: marked(values[x], x) for x in source.inputs if x.name not in states}
    rewrite_ops(graph, source.ops, values, rule)
    return close(graph, [values[x] for x in source.outputs])


def with_gathers(source: Block, names: Collection[str]) -> Block:
    """The named weights are gathered just before each use, so that none need stay whole.

    What only views or casts a weight, as the transpose of a linear layer does, is built again too.
    A weight that is rounded to fewer bytes travels so.
    """
    graph, values = empty_like(source)
    weight_of = {x: x for x in source.inputs if x.name in names}
    recent: dict[Variable, Values] = {}  # for each weight, its gathered forms. The oldest is first.

    def gathered(x: Variable) -> Variable:
        weight = weight_of[x]
        forms = recent[weight] = recent.pop(weight, {})
        if len(recent) > KEPT_GATHERED:
            del recent[next(iter(recent))]
        if x not in forms:
            if x.op is None or x.dtype.itemsize < x.op.inputs[0].dtype.itemsize:
                forms[x] = added(Mark(along=DATA), values[x])
            else:
                (forms[x],) = copy_op(x.op, [gathered(x.op.inputs[0])], True)
        return forms[x]

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if op.role is Role.UPDATE or weight_of.keys().isdisjoint(op.inputs):
            return None
        if _only_reshapes(op):
            weight_of[op.outputs[0]] = weight_of[op.inputs[0]]
            return None
        pairs = zip(op.inputs, inputs, strict=True)
        found = copy_op(op, [gathered(old) if old in weight_of else new for old, new in pairs])
        return [added(Stored(), found[0])] if isinstance(op, indexed.Gather) else found

    rewrite_ops(graph, source.ops, values, rule)
    return close(graph, [values[x] for x in source.outputs])


def _only_reshapes(op: OperatorWithKernel) -> bool:
    """Whether it gives a cheap form of its only input, which is no larger than that."""
    if len(op.inputs) != 1 or len(op.outputs) != 1 or op.is_unique or op.symbols:
        return False
    before, after = (estimate(product(x.shape)) for x in (*op.inputs, *op.outputs))
    return (op.is_view or op.is_elementwise) and after <= before
