"""Uses one name for dims that must be equal, so that the loops over them can be fused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import current_block
from ...framework.liveness import all_ops
from ...framework.rewrite import close, copy_op, empty_like, rewrite_ops
from ...framework.types import dims
from ...framework.types.dims import Dim, Size
from ...framework.types.shapes import Requirement, TensorType
from ..ir.sizes import exact_sizes

_DERIVED = ("requirements", "guards", "body")  # what an op has worked out from its inputs


def unify_dims(source: Block) -> Block:
    """Where ops need a fed dim to equal another size, or the plan is for one size, use that."""
    fed = dims.symbols_of(size for x in source.inputs for size in x.shape)
    # A branch that is not taken may need other sizes, and would make no sense with these.
    inner = (x for op in source.ops for block in op.blocks() for x in all_ops(block.ops))
    tested = {name for op in inner for r in op.requirements for name in r.symbols}
    exact = {name: size for name, size in exact_sizes().items() if name not in tested}
    known = equal_dims(source.ops, fed, exact)
    return with_sizes(source, known) if known else source


def equal_dims(
    ops: Sequence[OperatorWithKernel], fed: frozenset[str], given: Mapping[str, Size] | None = None
) -> dict[str, Size]:
    """The size that `ops` need each of some `fed` dims to have, in terms of the others."""
    known = dict(given or {})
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
    """The graph with `sizes` in place of those named dims."""
    graph, values = empty_like(source)
    for x in graph.inputs:
        x.type = _substituted(x.type, sizes)
    rewrite_ops(graph, source.ops, values, partial(resized, sizes=sizes))
    return close(graph, [values[x] for x in source.outputs])


def resized(
    op: OperatorWithKernel, inputs: Sequence[Variable], sizes: Mapping[str, Size]
) -> Sequence[Variable]:
    """A copy of the op with `sizes` in its types, its attributes, its blocks and its conditions."""
    held = [*op.attribute_names, *(x for x in _DERIVED if x in vars(op))]
    outputs = copy_op(op, inputs, True, **{x: _substituted(getattr(op, x), sizes) for x in held})
    new = current_block().ops[-1]
    new.symbols = dims.symbols_of(sizes.get(name, dims.symbol(name)) for name in op.symbols)
    new.requirements = tuple(x for x in new.requirements if x.left != x.right)
    for x in outputs:
        x.type = _substituted(x.type, sizes)
    return outputs


def _substituted(value: Any, sizes: Mapping[str, Size]) -> Any:
    match value:
        case Dim():
            return dims.substitute(value, sizes)
        case Block():
            return with_sizes(value, sizes)
        case TensorType():
            return TensorType(_substituted(value.shape, sizes), value.dtype)
        case Requirement():
            left, right = _substituted((value.left, value.right), sizes)
            return replace(value, left=left, right=right)
        case tuple():
            return tuple(_substituted(item, sizes) for item in value)
    return value
