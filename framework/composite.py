"""Ops that are defined by other ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, TypeGuard

import numpy as np

from .autodiff.backward import differentiate_block
from .autodiff.forward import Tangents, push_through_block, transposed_rule
from .block import Block, OpIds, trace
from .context import current_block
from .errors import ProgramError
from .hints.public import shows
from .operator import OperatorWithKernel
from .registry import op_function_named
from .types.dtypes import computing_dtype, is_float, is_half
from .types.shapes import TensorType
from .variable import Variable

if TYPE_CHECKING:
    from .runtime.interpreter import Run
    from .types.dtypes import Array


@shows("decompose")
class CompositeOp(OperatorWithKernel):
    """An op whose `decompose(*inputs)` builds it from others.

    Its types, kernel and compiled code follow from that, and so does its gradient unless it has a
    `grad` of its own. `decompose` is also the place to refuse bad inputs. Given halves, it computes
    in float32 and rounds its results, unless it `is_product`.
    """

    if TYPE_CHECKING:
        decompose: ClassVar[Callable[..., Variable | Sequence[Variable]]]

    def infer(self, *inputs: Variable | None) -> TensorType | tuple[TensorType, ...]:
        if not hasattr(self, "decompose"):
            raise ProgramError(f"{self.type} needs a method decompose(self, *inputs)")

        self.body: Block = self._traced(self._decomposed)
        rounding = [x for op in self.body.ops if not op.only_moves for x in op.outputs]
        vars(self)["only_moves"] = not any(is_float(x.dtype) for x in rounding)
        if not self.is_product and any(is_half(x.dtype) for x in rounding):
            self.body = self._traced(self._decomposed_in_float32)
        # A composite is random, or can fail, if a part of it does, whatever its class says.
        for flag in ("random", "can_fail"):
            if any(getattr(op, flag) for op in self.body.ops):
                setattr(self, flag, True)
        return self.result([output.type for output in self.body.outputs])

    def _traced(self, build: Callable[..., Sequence[Variable]]) -> Block:
        return trace(build, [(x.name, x.type) for x in self.inputs], OpIds(self.id))

    def _decomposed(self, *values: Variable) -> Sequence[Variable]:
        result = self.decompose(*self.arguments(values))
        self.gives_tuple = isinstance(result, (tuple, list))
        outputs = result if isinstance(result, (tuple, list)) else [result]
        if not all(isinstance(output, Variable) for output in outputs):
            raise ProgramError(f"{self.type} must decompose into variables, not {result!r}")
        return outputs  # pyright: ignore[reportReturnType]

    def _decomposed_in_float32(self, *values: Variable) -> Sequence[Variable]:
        """The results in the dtypes that `body` has for them, each rounded only once."""
        dtypes = {
            name: computing_dtype(value)
            for name, value in self.attributes.items()
            if isinstance(value, np.dtype)
        }
        wide = self.for_computing(values)
        current_block().ids.count = 0  # The casts draw nothing, and must not shift what does.
        results = zip(
            self.with_attributes(**dtypes)._decomposed(*wide), self.body.outputs, strict=True
        )
        return [op_function_named("cast")(result, declared.dtype) for result, declared in results]

    def blocks(self) -> Sequence[Block]:
        return (self.body,)

    @property
    def binds(self) -> str | None:
        """A dim that the body binds is the op's own, if an output has it."""
        bound = {op.binds for op in self.body.ops if op.binds}
        shown = {s for x in self.body.outputs if x.op and bound for s in x.op.symbols}
        return min(bound & shown, default=None)

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        return run.call(self.body, arrays)

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        if hasattr(self, "grad"):
            return super().backward(cotangents, wanted)
        return differentiate_block(self.body, self.inputs, cotangents, wanted)

    def push_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        if not is_transparent(self):
            return transposed_rule(self, tangents, wanted)
        return push_through_block(self.body, self.inputs, tangents, wanted)[1]


def is_transparent(op: OperatorWithKernel) -> TypeGuard[CompositeOp]:
    """Whether it is a composite whose derivatives are those of its decomposition."""
    return type(op).backward is CompositeOp.backward and not hasattr(op, "grad")
