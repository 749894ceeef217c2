"""Passes that make a graph cheaper and change no value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...framework.block import Block
from ...framework.errors import Error
from ...framework.liveness import all_ops
from ...framework.operator import OperatorWithKernel
from ...framework.rewrite import rebuild_op, rewrite
from ...framework.runtime.interpreter import Run
from ...framework.types.dims import is_at_most, product
from ...framework.variable import Variable
from ...ops.linalg.contraction import Contract
from ...ops.tensor.creation import Constant, Full
from ...ops.tensor.views import Transpose
from .selection import Selected

LARGEST_FOLDED = 1 << 16  # in elements. Past it, a constant costs more to keep than to compute.


def fold_constants(source: Block) -> Block:
    """Replace an op by its results, if it computes on a constant array and nothing that varies."""
    if not any(isinstance(op, Constant) for op in all_ops(source.ops)):
        return source
    return rewrite(source, _folded, fold_constants)


def _folded(op: OperatorWithKernel, inputs: Sequence[Variable]) -> list[Variable] | None:
    producers = [x.op for x in inputs if isinstance(x.op, (Constant, Full)) and not x.op.symbols]
    if (
        len(producers) != len(inputs)
        or not any(isinstance(producer, Constant) for producer in producers)
        or op.random
        or op.symbols
        or not op.outputs
        or any(op.blocks())
        or isinstance(op, Selected)
        or not hasattr(op, "lower")
        or not all(is_at_most(product(x.shape), LARGEST_FOLDED) for x in op.outputs)
    ):
        return None
    run = Run()
    try:
        results = run.apply(op, [run.apply(producer, [])[0] for producer in producers])
    except Error:
        return None  # It fails when the program runs, and only if it is reached.
    return [Constant(value=result)() for result in results]


def transpose_products(source: Block) -> Block:
    """A product that is only used transposed is computed that way round."""
    if not any(isinstance(op, Transpose) for op in all_ops(source.ops)):
        return source
    uses = Counter([*source.outputs, *(x for op in source.ops for x in op.inputs)])

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        inner = inputs[0].op if isinstance(op, Transpose) else None
        if isinstance(op, Transpose) and isinstance(inner, Contract) and uses[op.inputs[0]] == 1:
            first, second, result = inner.labels
            equation = f"{first},{second}->{''.join(result[axis] for axis in op.perm)}"
            (output,) = rebuild_op(inner, inner.inputs, equation=equation)
            output.type = op.outputs[0].type
            return [output]
        return None

    return rewrite(source, rule, transpose_products)
