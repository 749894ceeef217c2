"""What an export rule is made of.

A rule takes an op and its inputs, and builds the same results from `node`s, which are ONNX's own
ops, and from other ops, which are exported in their turn. A composite's rule may give None, and
then its decomposition is exported. Results are cast to the op's dtypes afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ....framework.context import current_block
from ....framework.operator import OperatorWithKernel
from ....framework.types.dims import Shape
from ....framework.types.dtypes import INT32, INT64, DType, computing_dtype, is_float
from ....framework.types.shapes import TensorType
from ....framework.variable import Variable
from ....ops import cast
from ....ops.tensor.creation import Full

Build: TypeAlias = Callable[..., "Variable | Sequence[Variable] | None"]
Input: TypeAlias = "Variable | Shape | None"  # Sizes stand for a vector of int64.
B = TypeVar("B", bound=Build)


@dataclass(frozen=True)
class Rule:
    build: Build
    widens: bool  # whether it gets its inputs `widened`


RULES: dict[str, Rule] = {}


def rule(*op_types: str, widens: bool = True) -> Callable[[B], B]:
    def add(build: B) -> B:
        RULES.update(dict.fromkeys(op_types, Rule(build, widens)))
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


class RandomKey(OperatorWithKernel):
    """The key of this run's draws, in this trip of the enclosing loops."""

    type = "random_key"


def _append(
    op: OperatorWithKernel, inputs: Sequence[object], types: Sequence[TensorType]
) -> tuple[Variable, ...]:
    op.inputs = tuple(x for x in inputs if isinstance(x, Variable))
    current_block().append(op, types)
    return op.outputs


def nodes(
    kind: str, inputs: Sequence[Input], types: Sequence[TensorType], **options: Any
) -> tuple[Variable, ...]:
    """The outputs of a node, which have `types`."""
    return _append(OnnxOp(kind=kind, options=options, operands=inputs), inputs, types)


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


def random_key() -> Variable:
    return _append(RandomKey(), (), [TensorType((), INT64)])[0]


def known_number(x: Variable) -> float | None:
    """The number that fills one of an op's own inputs, if that is plain to see."""
    return x.op.value if isinstance(x.op, Full) and isinstance(x.op.value, (int, float)) else None
