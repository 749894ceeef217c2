"""Merges equal ops, folds constants, and applies algebra that changes no value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from ..framework.block import Block
from ..framework.context import building_with
from ..framework.dims import is_at_most, product
from ..framework.errors import Error
from ..framework.interpreter import Run
from ..framework.operator import OperatorWithKernel
from ..framework.variable import Variable
from ..ops.contraction import Contract
from ..ops.creation import Constant, Full, Identity
from ..ops.views import Expand, Reshape, Transpose
from .graph import copy_op, rebuild

LARGEST_FOLDED = 1 << 16  # in elements. Past it, a constant costs more to keep than to compute.


def simplify(source: Block) -> Block:
    return _transpose_products(_merge_and_fold(source))


def _merge_and_fold(source: Block) -> Block:
    seen: dict[Hashable, Sequence[Variable]] = {}

    def rule(graph: Block, op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        if _changes_nothing(op):
            return inputs
        if not op.outputs:
            return copy_op(graph, op, inputs)
        attributes = tuple(map(_comparable, op.attributes.values()))
        key = (op.type, attributes, tuple(map(id, inputs)), op.absent, op.is_unique and op.id)
        if key not in seen:
            seen[key] = _folded(op, inputs) or copy_op(graph, op, inputs, simplify)
        return seen[key]

    return rebuild(source, rule)


def _changes_nothing(op: OperatorWithKernel) -> bool:
    if isinstance(op, Transpose):
        return list(op.perm) == sorted(op.perm)
    return isinstance(op, (Identity, Reshape, Expand)) and op.inputs[0].type == op.outputs[0].type


def _comparable(value: object) -> Hashable:
    """Tells apart what `==` does not (0.0 and -0.0, 1 and True), and lets NaN equal itself."""
    if isinstance(value, np.ndarray):
        content = value.tobytes() if value.size <= LARGEST_FOLDED else id(value)
        return value.dtype, value.shape, content
    if isinstance(value, tuple):
        return tuple(map(_comparable, value))
    return repr(value) if isinstance(value, (bool, float)) else (type(value), value)


def _folded(op: OperatorWithKernel, inputs: Sequence[Variable]) -> list[Variable] | None:
    """The op's results as constants, if it computes on a constant array and nothing that varies."""
    producers = [x.op for x in inputs if isinstance(x.op, (Constant, Full)) and not x.op.symbols]
    if (
        len(producers) != len(inputs)
        or not any(isinstance(producer, Constant) for producer in producers)
        or op.random
        or op.symbols
        or any(True for _ in op.blocks())
        or not hasattr(op, "lower")
        or not all(is_at_most(product(x.shape), LARGEST_FOLDED) for x in op.outputs)
    ):
        return None
    run = Run()
    try:
        results = run.apply(op, [run.apply(producer, [])[0] for producer in producers])
    except Error:
        return None  # It fails when the program runs, and only if it is reached.
    with building_with(location=op.location, role=op.role):
        return [Constant(value=result)() for result in results]


def _transpose_products(source: Block) -> Block:
    """A product that is only used transposed is computed that way round."""
    uses = Counter([*source.outputs, *(x for op in source.ops for x in op.inputs)])

    def rule(graph: Block, op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable]:
        inner = inputs[0].op if isinstance(op, Transpose) else None
        if isinstance(op, Transpose) and isinstance(inner, Contract) and uses[op.inputs[0]] == 1:
            first, second, result = inner.labels
            equation = f"{first},{second}->{''.join(result[axis] for axis in op.perm)}"
            (output,) = copy_op(graph, inner, inner.inputs, equation=equation)
            output.type = op.outputs[0].type
            return [output]
        return copy_op(graph, op, inputs)

    return rebuild(source, rule)
