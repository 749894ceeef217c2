"""Passes that make a graph cheaper and change no value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.errors import Error
from ...framework.liveness import all_ops
from ...framework.rewrite import rebuild_op, rewrite
from ...framework.runtime.interpreter import Run
from ...framework.runtime.kernels import user_kernels
from ...framework.types.dims import is_at_most, product
from ...ops.linalg.contraction import Contract
from ...ops.tensor.creation import Constant, Full
from ...ops.tensor.views import Transpose
from .selection import Selected

LARGEST_FOLDED = 1 << 16  # in elements. Past it, a constant costs more to keep than to compute.


def fold_constants(source: Block) -> Block:
    """Replace an op by its results, if it computes on a constant array and nothing that varies."""
    if not any(_can_fold(op, op.inputs) for op in all_ops(source.ops)):
        return source
    return rewrite(source, _folded, fold_constants)


def _can_fold(op: OperatorWithKernel, inputs: Sequence[Variable]) -> bool:
    return (
        any(isinstance(x.op, Constant) for x in inputs)
        and all(isinstance(x.op, (Constant, Full)) and not x.op.symbols for x in inputs)
        and not (op.random or op.symbols or op.blocks())
        and bool(op.outputs)
        and hasattr(op, "lower")
        # Folding runs on the host, where a user's kernel may apply that does not on the target.
        and not (isinstance(op, Selected) or any(map(user_kernels, [op, *_producers(inputs)])))
        and all(is_at_most(product(x.shape), LARGEST_FOLDED) for x in op.outputs)
    )


def _producers(inputs: Sequence[Variable]) -> list[OperatorWithKernel]:
    return [x.op for x in inputs if x.op]


def _folded(op: OperatorWithKernel, inputs: Sequence[Variable]) -> list[Variable] | None:
    if not _can_fold(op, inputs):
        return None
    run = Run()
    try:
        results = run.apply(op, [run.apply(producer, [])[0] for producer in _producers(inputs)])
    except Error:
        return None  # It fails when the program runs, and only if it is reached.
    return [Constant(value=result)() for result in results]


def transpose_products(source: Block) -> Block:
    """A product that is only used transposed is computed that way round."""
    transposed = (op.inputs[0].op for op in all_ops(source.ops) if isinstance(op, Transpose))
    if not any(isinstance(op, Contract) for op in transposed):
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
