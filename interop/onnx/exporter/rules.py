"""What an export rule is made of.

A rule takes an op and its inputs, and builds the same results from `node`s, which are ONNX's own
ops, and from other ops, which are exported in their turn. A composite's rule may give None, and
then its decomposition is exported. Results are cast to the op's dtypes afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from ....framework import OperatorWithKernel, Variable
from ....framework.context import current_block
from ....framework.types.dims import Shape
from ....framework.types.dtypes import FLOAT32, INT32, DType, computing_dtype, is_float
from ....framework.types.shapes import TensorType
from ....ops import cast
from ....ops.tensor.creation import Full

Build: TypeAlias = Callable[..., "Variable | Sequence[Variable] | None"]
Input: TypeAlias = "Variable | Shape | None"  # Sizes stand for a vector of int64.
B = TypeVar("B", bound=Build)


RULES: dict[str, Build] = {}
RANDOM_KEY = "random key"  # a kind of node: the key of this run's draws, in this trip of any loops


def rule(*op_types: str, widens: bool = True, only_float32: bool = False) -> Callable[[B], B]:
    """Decorator: register a rule. If it `widens`, it gets its inputs `widened`.

    With `only_float32` it applies only to float32 that is not empty. onnxruntime has many ops for
    nothing else, or has them wrong.
    """

    def add(build: B) -> B:
        def prepared(op: OperatorWithKernel, *inputs: Variable) -> Any:
            wide = [widened(x) if widens else x for x in inputs]
            if only_float32 and (wide[0].dtype != FLOAT32 or 0 in wide[0].shape):
                return None
            return build(op, *op.arguments(wide))

        RULES.update(dict.fromkeys(op_types, prepared))
        return build

    return add


def widened(x: Variable) -> Variable:
    """`x` in 32 bits or more. Runtimes have few kernels for less, and halves compute so anyway."""
    if x.dtype.itemsize >= 4:
        return x
    return cast(x, computing_dtype(x.dtype) if is_float(x.dtype) else INT32)


class OnnxOp(OperatorWithKernel):
    """One node. It is never run or saved, so it is not registered."""

    type = "onnx"
    kind: str
    options: Mapping[str, Any]
    operands: Sequence[Input]


def nodes(
    kind: str, inputs: Sequence[Input], types: Sequence[TensorType], **options: Any
) -> tuple[Variable, ...]:
    """The outputs of a node, which have `types`."""
    op = OnnxOp(kind=kind, options=options, operands=inputs)
    op.inputs = tuple(x for x in inputs if isinstance(x, Variable))
    current_block().append(op, types)
    return op.outputs


def node(
    kind: str,
    *inputs: Input,
    shape: Shape | None = None,
    dtype: DType | None = None,
    **options: Any,
) -> Variable:
    """The one output of a node. Its shape and dtype default to those of the first input."""
    first: Any = inputs[0]
    sizes = first.shape if shape is None else shape
    found = TensorType(sizes, first.dtype if dtype is None else dtype)
    return nodes(kind, inputs, [found], **options)[0]


def result(op: OperatorWithKernel, kind: str, *inputs: Input, **options: Any) -> Variable:
    """The output of a node that has the shape of the op's own."""
    return node(kind, *inputs, shape=op.outputs[0].shape, **options)


def known_number(x: Variable) -> float | None:
    """The number that fills one of an op's own inputs, if that is plain to see."""
    return x.op.value if isinstance(x.op, Full) and isinstance(x.op.value, (int, float)) else None
