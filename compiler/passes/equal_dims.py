"""Uses one name for dims that must be equal, so that the loops over them can be fused."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.liveness import all_ops
from ...framework.rewrite import copy_op, rewrite
from ...framework.types import dims
from ...framework.types.dims import Dim, Size
from ...framework.types.shapes import TensorType
from ..ir.sizes import exact_sizes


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
    """The graph with `sizes` in place of those named dims, in its types and its attributes."""

    def replaced(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(replaced, value))
        if isinstance(value, Block):
            return with_sizes(value, sizes)
        return dims.substitute(value, sizes) if isinstance(value, Dim) else value

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        return copy_op(op, inputs, True, **{k: replaced(x) for k, x in op.attributes.items()})

    graph = rewrite(source, rule)
    for x in graph.vars.values():
        x.type = TensorType(tuple(dims.substitute(size, sizes) for size in x.shape), x.dtype)
    return graph
