"""Linear systems, inverses and determinants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from ...framework import Gradients, Variable, op_function, register
from ...framework.types.dims import Size, product
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import TensorType
from ..families import has_rows, on_all_rows, require_same_shape
from ..math.elementwise import where
from ..operands import Operand, as_float, promoted, require_dtype
from ..tensor.axes import movedim, unsqueeze
from ..tensor.ranges import tril, triu
from ..tensor.views import expand, reshape
from .lapack import MatrixOp, each_matrix, load_cupyx, refuse_unless, sides, turned


class SolveOp(MatrixOp):
    """Gives X, for `A @ X = B`."""

    def infer(self, a: Variable, b: Variable) -> TensorType:
        what = f"cannot solve {a} for the right-hand side {b}"
        self.square(a)
        require_same_shape(self, a.shape[:-1], b.shape[:-1], what)
        return TensorType(b.shape, require_dtype(self.type, "f", a, b))

    def with_rows(self, rows: Size, a: Variable, b: Variable) -> Sequence[Variable]:
        if has_rows(a, self.inputs[0]):
            return on_all_rows(self, rows, [a, b])
        return [self._as_columns(a, b)]

    def broadcasting(self, a: Variable, b: Variable) -> Variable:
        """The op on operands whose batches broadcast."""
        for x in (a, b):
            sides(x, self.type)
        more = max(b.ndim - a.ndim, 0)  # `a` is not repeated along these leading axes.
        a = expand(a, _stretched(a, b)[more:])
        b = expand(b, _stretched(b, a))
        return self._as_columns(a, b) if more else self(a, b)

    def _as_columns(self, a: Variable, b: Variable) -> Variable:
        """The leading axes that `a` lacks become more columns, so it is factored only once."""
        more = range(b.ndim - a.ndim)
        last = range(a.ndim, b.ndim)
        b = movedim(b, more, last)
        found = self(a, reshape(b, (*b.shape[: a.ndim - 1], product(b.shape[a.ndim - 1 :]))))
        return movedim(reshape(found, b.shape), last, more)


def _stretched(x: Variable, other: Variable) -> tuple[Size, ...]:
    """The shape of `x`, with the other's size for each batch axis that it lacks or that is 1."""
    pairs = zip_longest(reversed(x.shape[:-2]), reversed(other.shape[:-2]), fillvalue=1)
    batch = [theirs if own == 1 else own for own, theirs in pairs]
    return (*reversed(batch), *x.shape[-2:])


def is_vector_for(a: Variable, b: Variable, rows_axis: int = -2) -> bool:
    """Whether a right-hand side is one vector, or one for each matrix.

    Where named dims leave that open, it is a matrix if it surely has the rows of one.
    """
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return True
    if b.ndim != a.ndim - 1 or b.shape[rows_axis] == a.shape[-2]:
        return False
    pairs = zip(a.shape[:-1], b.shape, strict=True)
    return not any(isinstance(n - m, int) and n != m for n, m in pairs)


@register
class Solve(SolveOp):
    """The solution of a linear system, by LU factors."""

    type = "linalg_solve"

    def kernel(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        return xp.linalg.solve(a, b) if b.size else b

    def grad(self, g: Variable, out: Variable, a: Variable, b: Variable) -> Gradients:
        for_b = self(turned(a), g)
        return -for_b @ turned(out), for_b


@op_function
def solve(A: Operand, B: Operand, *, left: bool = True) -> Variable:
    """X with `A @ X = B`, or without `left`, `X @ A = B`. `B` may be a vector for each matrix."""
    a, b = promoted(A, B, floating=True)
    sides(a, "solve")
    a = a if left else turned(a)
    if is_vector_for(a, b, -2 if left else -1):
        return Solve().broadcasting(a, unsqueeze(b, -1))[..., 0]
    return Solve().broadcasting(a, b) if left else turned(Solve().broadcasting(a, turned(b)))


@register
class SolveTriangular(SolveOp):
    """The solution of a triangular system. With `transposed`, that of the matrix's transpose."""

    type = "linalg_solve_triangular"
    failure = "is singular: it has a zero on its diagonal"
    upper: bool
    unitriangular: bool = False
    transposed: bool = False
    allow_singular: bool = False  # A zero on the diagonal then gives infinities or NaN.

    def kernel(self, xp: ArrayModule, a: Array, b: Array) -> Array:
        if not (self.unitriangular or self.allow_singular):
            refuse_unless(a.diagonal(0, -2, -1) != 0)
        if xp is np or not b.size:
            return each_matrix(xp, self._by_blas, a, b)
        solver = load_cupyx().scipy.linalg.solve_triangular
        return solver(a, b, "NT"[self.transposed], not self.upper, self.unitriangular)

    def _by_blas(self, a: Array, b: Array) -> Array:
        """BLAS reads a matrix by columns, so it solves the transposed system without a copy."""
        from scipy.linalg import get_blas_funcs

        trsm: Any = get_blas_funcs("trsm", [a])
        return trsm(1, a.T, b.T, 1, self.upper, self.transposed, self.unitriangular).T

    def grad(self, g: Variable, out: Variable, a: Variable, b: Variable) -> Gradients:
        for_b = self.with_attributes(transposed=not self.transposed)(a, g)
        whole = -out @ turned(for_b) if self.transposed else -for_b @ turned(out)
        skipped = int(self.unitriangular)
        return triu(whole, skipped) if self.upper else tril(whole, -skipped), for_b


@op_function
def solve_triangular(
    A: Operand, B: Operand, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Variable:
    """Like `solve`, but it reads only one triangle of `A`, and with `unitriangular` no diagonal."""
    a, b = promoted(A, B, floating=True)
    op = SolveTriangular(upper=bool(upper), unitriangular=bool(unitriangular), transposed=not left)
    if b.ndim == 1:
        return op.broadcasting(a, unsqueeze(b, -1))[..., 0]
    return op.broadcasting(a, b) if left else turned(op.broadcasting(a, turned(b)))


@op_function
def cholesky_solve(B: Operand, L: Operand, upper: bool = False) -> Variable:
    """X with `A @ X = B`, where `L` is what `cholesky(A, upper=upper)` gives."""
    b, factor = promoted(B, L, floating=True)
    x = unsqueeze(b, -1) if b.ndim == 1 else b
    for transposed in (bool(upper), not upper):
        x = SolveTriangular(upper=bool(upper), transposed=transposed).broadcasting(factor, x)
    return x[..., 0] if b.ndim == 1 else x


@register
class Inverse(MatrixOp):
    """The inverse of each matrix."""

    type = "linalg_inv"

    def infer(self, a: Variable) -> TensorType:
        self.square(a)
        return a.type

    def kernel(self, xp: ArrayModule, a: Array) -> Array:
        return xp.linalg.inv(a)

    def grad(self, g: Variable, out: Variable, a: Variable) -> Gradients:
        return -turned(out) @ g @ turned(out)


@op_function
def inv(A: Operand) -> Variable:
    """The inverse of each matrix. To multiply by it, `solve` is quicker and more accurate."""
    return Inverse()(as_float(A))


class SignAndLog(NamedTuple):
    sign: Variable
    logabsdet: Variable


@register
class Slogdet(MatrixOp):
    """The sign of the determinant, and the logarithm of its magnitude."""

    type = "linalg_slogdet"

    def infer(self, a: Variable) -> tuple[TensorType, ...]:
        self.square(a)
        return (TensorType(a.shape[:-2], a.dtype),) * 2

    def kernel(self, xp: ArrayModule, a: Array) -> tuple[Array, ...]:
        return tuple(xp.linalg.slogdet(a))

    def grad(
        self, gs: Sequence[Variable | None], outs: Sequence[Variable], a: Variable
    ) -> Gradients:
        """It is NaN for a singular matrix, which `inv` would refuse."""
        if gs[1] is None:
            return None
        spoilt = where(outs[0][..., None, None] == 0, a + math.nan, a)
        return gs[1][..., None, None] * turned(inv(spoilt))


@op_function
def slogdet(A: Operand) -> SignAndLog:
    """The determinant's sign, and the logarithm of its magnitude: 0 and -inf if it is singular."""
    return SignAndLog(*Slogdet()(as_float(A)))
