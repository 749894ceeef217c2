"""Products of matrices."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ops
from ....framework import Variable
from ..table import convert_each, converts
from .neural import alike


@converts("addmm", "baddbmm", "addmv")
def add_product(
    x: Variable, left: Variable, right: Variable, *, beta: float, alpha: float
) -> Variable:
    product = ops.matmul(left, right)
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # A NaN in `x` is ignored then.
        return product + ops.where(False, x, 0)
    return product + (x if beta == 1 else x * beta)


@converts("einsum")
def einsum(equation: str, operands: Sequence[Variable], *, path: object) -> Variable:
    return ops.einsum(equation, *operands)


convert_each(
    {
        "matmul mm bmm mv dot linalg_matmul": ops.matmul,
        "outer ger": ops.outer,
        "linear": lambda x, weight, bias: ops.linear(*alike(x, weight, bias)),
        "trace": ops.trace,
        "diag": ops.diag,
    }
)
