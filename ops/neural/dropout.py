"""Dropout."""

from __future__ import annotations

from ...framework import CompositeOp, Variable, op_function, register
from ..math.elementwise import where
from ..operands import Operand, as_variable, require_dtype
from ..tensor.creation import full, identity
from ..tensor.random import rand
from .options import as_real


@register
class Dropout(CompositeOp):
    """Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`."""

    type = "dropout"
    random = True
    p: float = 0.5

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        p = as_real(self.p, "the dropout probability", 0, 1)
        scale = full((), 1 / (1 - p) if p < 1 else 0, x.dtype)
        return x * where(rand(x.shape) >= p, scale, 0)

    def test_form(self, x: Variable) -> Variable:
        return x


@op_function
def dropout(x: Operand, p: float = 0.5, training: bool = True) -> Variable:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    In a test clone, or without `training`, it changes nothing.
    """
    x, p = as_variable(x), as_real(p, "the dropout probability", 0, 1)
    return Dropout(p=p)(x) if training and p else identity(x)
