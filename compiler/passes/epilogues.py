"""Finds the activations that could be applied by the op before them, as its epilogue."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.types.dtypes import FLOAT32, DType
from ...ops.neural.activations import Gelu, Relu
from ...ops.tensor.creation import Cast


class Epilogues:
    def __init__(self, graph: Block) -> None:
        self._graph = graph

    @cached_property
    def _uses(self) -> Counter[Variable]:
        return Counter([*(x for op in self._graph.ops for x in op.inputs), *self._graph.outputs])

    @cached_property
    def _cast_to(self) -> dict[Variable, DType]:
        casts = (op for op in self._graph.ops if isinstance(op, Cast))
        return {op.inputs[0]: op.outputs[0].dtype for op in casts}

    def source_of(self, op: OperatorWithKernel, new: Variable) -> Variable | None:
        """If `op` is "relu" or the tanh form of "gelu": the value that only it reads.

        `new` is what its input has become. It may have been widened, as it is under `amp`.
        """
        if not (isinstance(op, Relu) or (isinstance(op, Gelu) and op.approximate == "tanh")):
            return None
        (old,), (out,) = op.inputs, op.outputs
        is_cast = isinstance(old.op, Cast) and isinstance(new.op, Cast)
        if is_cast and old.op and new.op and old.dtype == FLOAT32 and self._uses[old] == 1:
            (old,), (new,) = old.op.inputs, new.op.inputs
            if isinstance(op, Gelu) and (self._uses[out], self._cast_to.get(out)) != (1, old.dtype):
                return None  # Its result would be rounded, which nobody has asked for.
        # Another op may have passed its input on, which others read too.
        is_own = old.op and new.op and old.op.type == new.op.type
        return new if is_own and self._uses[old] == 1 else None
