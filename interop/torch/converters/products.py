"""Products of matrices."""

from __future__ import annotations

from collections.abc import Sequence

from .... import ops
from ....framework import Variable
from ....framework.types.dtypes import is_float
from ..table import convert_each, converts
from .neural import alike


def _combined(x: Variable, product: Variable, beta: float, alpha: float) -> Variable:
    if not is_float(product.dtype):
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # A NaN in `x` is ignored then.
        return product + ops.where(False, x, 0)
    return product + (x if beta == 1 else x * beta)


@converts("addmm", "baddbmm", "addmv")
def add_product(
    x: Variable, left: Variable, right: Variable, *, beta: float, alpha: float
) -> Variable:
    return _combined(x, ops.matmul(left, right), beta, alpha)


@converts("addbmm")
def add_products(
    x: Variable, left: Variable, right: Variable, *, beta: float, alpha: float
) -> Variable:
    return _combined(x, ops.einsum("bmk,bkn->mn", left, right), beta, alpha)


@converts("bilinear")
def bilinear(left: Variable, right: Variable, weight: Variable, bias: Variable | None) -> Variable:
    product = ops.einsum("...i,oij,...j->...o", left, weight, right)
    return product if bias is None else product + bias


@converts("pdist", "_pdist_forward")
def pdist(x: Variable, p: float) -> Variable:
    """The distance between each two rows."""
    rows = ops.arange(x.shape[0])
    first, second = ops.nonzero(rows[:, None] < rows, as_tuple=True)
    count = x.shape[0] * (x.shape[0] - 1) // 2
    return ops.reshape(ops.norm(x[first] - x[second], p, 1), [count])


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
