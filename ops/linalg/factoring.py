"""The factorizations: Cholesky, QR, eigenvalues and singular values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...framework import Gradients, Variable, op_function, register
from ...framework.errors import GradientError
from ...framework.types import dims
from ...framework.types.dims import Size
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import TensorType
from ..math.comparison import greater
from ..math.elementwise import where
from ..neural.options import require_choice
from ..operands import Operand, as_float
from ..tensor.creation import zeros, zeros_like
from ..tensor.joining import concat, split_axis
from ..tensor.ranges import eye
from ..tensor.views import slice_axis
from .lapack import MatrixOp, each_matrix, mirrored, refuse_unless, sides, turned
from .solving import SolveTriangular

Cotangents = Sequence[Variable | None]
_NOT_FINITE = "holds a NaN or an infinity, or its decomposition does not converge"


def _typed(a: Variable, *shape: Size) -> TensorType:
    return TensorType((*a.shape[:-2], *shape), a.dtype)


def _is_diagonal(x: Variable) -> Variable:
    return eye(x.shape[-1], dtype="bool")


def _first(x: Variable, axis: int, count: Size) -> Variable:
    return x if x.shape[axis] == count else slice_axis(x, x.ndim + axis, 0, count)


def _over_gaps(x: Variable, values: Variable) -> Variable:
    """`x[i, j] / (values[j] - values[i])`, for an `x` whose diagonal is 0."""
    return x / where(_is_diagonal(x), 1, values[..., None, :] - values[..., None])


def _plus_diagonal(x: Variable | None, values: Variable | None) -> Variable:
    if values is None:
        assert x is not None
        return x
    return where(_is_diagonal(values), values[..., None], 0 if x is None else x)


@register
class Cholesky(MatrixOp):
    """The lower triangular L with `L @ L.T = A`. It reads the lower triangle of A."""

    type = "linalg_cholesky"
    failure = "is not positive definite; if it should be, add a little to its diagonal"

    def infer(self, a: Variable) -> TensorType:
        self.square(a)
        return a.type

    def kernel(self, xp: ArrayModule, a: Array) -> Array:
        is_large = xp is np and a.shape[-1] >= 32  # NumPy's loop over a batch suits small ones.
        factor = each_matrix(xp, _by_lapack, a) if is_large else xp.linalg.cholesky(a)
        refuse_unless(factor.diagonal(0, -2, -1) > 0)
        return factor

    def grad(self, g: Variable, out: Variable, a: Variable) -> Gradients:
        """It is symmetric, as the matrix is taken to be."""
        undo = SolveTriangular(upper=False, transposed=True)
        return undo(out, turned(undo(out, mirrored(turned(out) @ g) / 2)))


def _by_lapack(a: Array) -> Array:
    """LAPACK reads a matrix by columns, so its upper factor is our lower one."""
    from scipy.linalg import get_lapack_funcs

    factor, failed_at = get_lapack_funcs("potrf", [a])(a.T)  # pyright: ignore[reportCallIssue]
    refuse_unless(np.equal(failed_at, 0))
    return factor.T


@op_function
def cholesky(A: Operand, *, upper: bool = False) -> Variable:
    """The lower triangular L with `L @ L.T = A`, or with `upper` its transpose.

    `A` must be positive definite. It is taken to be symmetric, and only that triangle is read.
    """
    sides(a := as_float(A), "cholesky")
    return turned(Cholesky()(turned(a))) if upper else Cholesky()(a)


class QAndR(NamedTuple):
    Q: Variable
    R: Variable


@register
class Qr(MatrixOp):
    """An orthogonal Q and an upper triangular R with `Q @ R = A`."""

    type = "linalg_qr"
    complete: bool = False

    def infer(self, a: Variable) -> tuple[TensorType, ...]:
        rows, columns = sides(a, self.type)
        inner = rows if self.complete else dims.minimum(rows, columns)
        return _typed(a, rows, inner), _typed(a, inner, columns)

    def kernel(self, xp: ArrayModule, a: Array) -> tuple[Array, ...]:
        return tuple(xp.linalg.qr(a, "complete" if self.complete else "reduced"))

    def grad(self, gs: Cotangents, outs: Sequence[Variable], a: Variable) -> Gradients:
        """Q follows from the first columns of a wide matrix, and the others are Q times R's."""
        rows, columns = a.shape[-2:]
        if self.complete and gs[0] is not None and not dims.is_at_most(rows, columns):
            raise GradientError(
                f"the complete Q of {a} has no gradient, since its last columns are not unique; "
                'use mode="reduced"'
            )
        inner = dims.minimum(rows, columns)
        for_q, for_r = (zeros_like(x) if g is None else g for g, x in zip(gs, outs, strict=True))
        q, for_q, for_r = (
            _first(outs[0], -1, inner),
            _first(for_q, -1, inner),
            _first(for_r, -2, inner),
        )
        r, rest = _first(_first(outs[1], -2, inner), -1, inner), []
        if inner != columns:
            for_r, later = split_axis(for_r, -1, [inner, columns - inner])
            for_q, rest = for_q + a[..., inner:] @ turned(later), [q @ later]
        whole = for_q + q @ mirrored(r @ turned(for_r) - turned(for_q) @ q)
        first = turned(SolveTriangular(upper=True, allow_singular=True)(r, turned(whole)))
        return concat([first, *rest], -1) if rest else first


@op_function
def qr(A: Operand, mode: Literal["reduced", "complete", "r"] = "reduced") -> QAndR:
    """Q with orthonormal columns and the upper triangular R with `Q @ R = A`.

    With `mode="complete"` Q is square, and with `"r"` it is empty.
    """
    require_choice(mode, "mode", "reduced", "complete", "r")
    q, r = Qr(complete=mode == "complete")(as_float(A))
    return QAndR(zeros([0], r.dtype) if mode == "r" else q, r)


class Eigenpairs(NamedTuple):
    eigenvalues: Variable
    eigenvectors: Variable


@register
class Eigh(MatrixOp):
    """The eigenvalues and eigenvectors of a symmetric matrix, from its lower triangle."""

    type = "linalg_eigh"
    failure = _NOT_FINITE

    def infer(self, a: Variable) -> tuple[TensorType, ...]:
        return _typed(a, self.square(a)), a.type

    def kernel(self, xp: ArrayModule, a: Array) -> tuple[Array, ...]:
        refuse_unless(xp.isfinite(xp.tril(a)))
        return tuple(xp.linalg.eigh(a))

    def grad(self, gs: Cotangents, outs: Sequence[Variable], a: Variable) -> Gradients:
        (values, vectors), turning = outs, None
        if gs[1] is not None:
            turning = turned(vectors) @ gs[1]
            turning = _over_gaps((turning - turned(turning)) / 2, values)
        return vectors @ _plus_diagonal(turning, gs[0]) @ turned(vectors)


@op_function
def eigh(A: Operand, UPLO: Literal["L", "U"] = "L") -> Eigenpairs:
    """The ascending eigenvalues of a symmetric matrix, and a column of eigenvectors for each.

    `UPLO` names the triangle that is read. The vectors have no gradient where values are equal.
    """
    require_choice(UPLO, "UPLO", "L", "U")
    sides(a := as_float(A), "eigh")
    return Eigenpairs(*Eigh()(a if UPLO == "L" else turned(a)))


class SingularTriples(NamedTuple):
    U: Variable
    S: Variable
    Vh: Variable


@register
class Svd(MatrixOp):
    """The singular value decomposition."""

    type = "linalg_svd"
    failure = _NOT_FINITE
    full_matrices: bool = False

    def infer(self, a: Variable) -> tuple[TensorType, ...]:
        rows, columns = sides(a, self.type)
        inner = dims.minimum(rows, columns)
        left, right = (rows, columns) if self.full_matrices else (inner, inner)
        return _typed(a, rows, left), _typed(a, inner), _typed(a, right, columns)

    def kernel(self, xp: ArrayModule, a: Array) -> tuple[Array, ...]:
        refuse_unless(xp.isfinite(a))
        return tuple(xp.linalg.svd(a, self.full_matrices))

    def grad(self, gs: Cotangents, outs: Sequence[Variable], a: Variable) -> Gradients:
        values, inner = outs[1][..., None, :], outs[1].shape[-1]
        u, v = _first(outs[0], -1, inner), _first(turned(outs[2]), -1, inner)
        for_u, for_v = gs[0], None if gs[2] is None else turned(gs[2])

        def through(g: Variable, own: Variable, other: Variable) -> Variable:
            """The gradient that one side's vectors give, with that side for its rows."""
            turning = turned(own) @ (g := _first(g, -1, inner))
            found = own @ (_over_gaps(turning - turned(turning), outs[1] * outs[1]) * values)
            length = own.shape[-2]
            if not dims.is_at_most(length, inner):  # They may leave the space that they span.
                found += (g - own @ turning) / where(greater(length, inner), values, math.inf)
            return found @ turned(other)

        terms = [] if gs[1] is None else [u * gs[1][..., None, :] @ turned(v)]
        terms += [] if for_u is None else [through(for_u, u, v)]
        terms += [] if for_v is None else [turned(through(for_v, v, u))]
        return sum(terms[1:], terms[0])


@op_function
def svd(A: Operand, full_matrices: bool = True) -> SingularTriples:
    """U, the descending singular values S, and Vh, with `U @ diag(S) @ Vh = A`.

    With `full_matrices` U and Vh are square, and the vectors beyond those of S pass no gradient.
    Nor have the others one where values are equal.
    """
    return SingularTriples(*Svd(full_matrices=bool(full_matrices))(as_float(A)))
