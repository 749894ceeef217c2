"""Functions of matrices that rest on the factorizations, and the matrix exponential."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types import dims
from ...framework.types.dtypes import Array, ArrayModule, computing_dtype, float_limits
from ...framework.types.shapes import TensorType
from ..control.branches import cond
from ..math.arithmetic import maximum
from ..math.elementwise import where
from ..neural.options import as_real, require_choice
from ..operands import Operand, as_float, promoted
from ..reduce.cumulative import prod
from ..reduce.reduction import Max, sum
from ..reduce.statistics import any
from ..tensor.axes import unsqueeze
from ..tensor.creation import full, zeros, zeros_like
from ..tensor.joining import concat
from ..tensor.ranges import eye
from ..tensor.views import slice_axis
from .factoring import svd
from .lapack import MatrixOp, each_matrix, load_cupyx, mirrored, sides, turned
from .solving import inv, is_vector_for, slogdet


@register
class Determinant(MatrixOp):
    """The determinant of each matrix."""

    type = "linalg_det"

    def infer(self, a: Variable) -> TensorType:
        self.square(a)
        return TensorType(a.shape[:-2], a.dtype)

    def kernel(self, xp: ArrayModule, a: Array) -> Array:
        return xp.linalg.det(a)

    def grad(self, g: Variable, out: Variable, a: Variable) -> Gradients:
        """The cofactors. A singular matrix has those too, but no inverse to find them by.

        Each way sees only its own matrices, or it could put a NaN into the others' derivatives.
        """
        is_singular, diagonal = out[..., None, None] == 0, eye(a.shape[-1], dtype="bool")
        by_inverse = out[..., None, None] * turned(inv(where(is_singular, diagonal, a)))

        def with_singular() -> Variable:
            u, values, vh = svd(where(is_singular, a, 0))
            others = prod(where(diagonal, 1, values[..., None, :]), -1)
            found = slogdet(u @ vh).sign[..., None, None] * (u * others[..., None, :] @ vh)
            return where(is_singular, found, by_inverse)

        return g[..., None, None] * cond(any(is_singular), with_singular, lambda: by_inverse)


@op_function
def det(A: Operand) -> Variable:
    """The determinant of each matrix."""
    return Determinant()(as_float(A))


def _precision(a: Variable) -> float:
    return float(float_limits(computing_dtype(a.dtype)).eps)


def _counts(values: Variable, a: Variable, atol: float, rtol: float | None) -> Variable:
    """Which of the singular values of `a` count as more than 0."""
    usual = full((), dims.maximum(*a.shape[-2:]), values.dtype) * (0 if atol else _precision(a))
    largest = Max(axes=(values.ndim - 1,), keepdims=True, allow_empty=True)(values)
    return values > maximum(largest * (usual if rtol is None else rtol), atol)


@register
class Pinv(CompositeOp):
    """The pseudoinverse, from the singular values above both tolerances."""

    type = "linalg_pinv"
    atol: float = 0.0
    rtol: float | None = None

    def decompose(self, a: Variable) -> Variable:
        u, values, vh = svd(a, full_matrices=False)
        inverses = where(_counts(values, a, self.atol, self.rtol), 1 / values, 0)
        return turned(vh) * inverses[..., None, :] @ turned(u)

    def grad(self, g: Variable, out: Variable, a: Variable) -> Gradients:
        """Golub and Pereyra's formula, which also holds where singular values are equal."""
        rows, columns = map(dims.estimate, a.shape[-2:])
        if is_wide := rows < columns:  # Then no product has the longer side twice.
            g, out, a = map(turned, (g, out, a))
        mixed, back = out @ turned(g), turned(out)
        found = (turned(g) - a @ mixed) @ (out @ back)
        found += back @ (mixed - mixed @ (out @ a) - turned(mixed))
        return turned(found) if is_wide else found


@register
class AsSymmetric(CompositeOp):
    """A matrix that is taken to be symmetric. One triangle is read, and both get their gradient."""

    type = "linalg_as_symmetric"

    def decompose(self, a: Variable) -> Variable:
        return mirrored(a)

    def grad(self, g: Variable, out: Variable, a: Variable) -> Gradients:
        return g


def _tolerance(value: float | None, what: str) -> float | None:
    return None if value is None else as_real(value, what, 0)


@op_function
def pinv(
    A: Operand,
    rcond: float | None = None,
    hermitian: bool = False,
    *,
    atol: float | None = None,
    rtol: float | None = None,
) -> Variable:
    """The pseudoinverse. With `hermitian`, only the lower triangle is read.

    Singular values up to `atol`, or up to `rtol` (also named `rcond`) of the largest, count as 0.
    Without either, `rtol` is the dtype's precision times the longer side.
    """
    sides(a := as_float(A), "pinv")
    rtol = _tolerance(rcond, "rcond") if rtol is None else _tolerance(rtol, "rtol")
    a = AsSymmetric()(a) if hermitian else a
    return Pinv(atol=_tolerance(atol, "atol") or 0.0, rtol=rtol)(a)


class LeastSquares(NamedTuple):
    solution: Variable
    residuals: Variable
    rank: Variable
    singular_values: Variable


@op_function
def lstsq(
    A: Operand, B: Operand, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The shortest X that brings `A @ X` nearest to `B`, and the rank of `A`. See `pinv`.

    A negative `rcond` stands for the dtype's precision. The driver `"gels"` takes `A` to have full
    rank, so it ignores `rcond` and gives no rank. `"gelsd"` and `"gelss"` also give the singular
    values, and all three the squared residuals of a tall system. What is not given is empty.
    """
    require_choice(driver or "gelsy", "driver", "gels", "gelsy", "gelsd", "gelss")
    a, b = promoted(A, B, floating=True)
    (rows, columns), is_vector = sides(a, "lstsq"), is_vector_for(a, b)
    sides(wanted := unsqueeze(b, -1) if is_vector else b, "lstsq")
    if isinstance(rows - wanted.shape[-2], int) and rows != wanted.shape[-2]:
        raise ShapeError(f"lstsq needs a row of {b} for each row of {a}")
    if driver == "gels":
        rcond = 0
    elif rcond is not None and as_real(rcond, "rcond") < 0:
        rcond = _precision(a)
    x, values, nothing = pinv(a, rcond) @ wanted, svd(a, False).S, zeros([0], a.dtype)
    is_tall, errors = not dims.is_at_most(rows, columns), a @ x - wanted
    return LeastSquares(
        x[..., 0] if is_vector else x,
        sum(errors * errors, -2) if is_tall and driver not in (None, "gelsy") else nothing,
        zeros([0], "int64") if driver == "gels" else sum(_counts(values, a, 0, rcond), -1),
        values if driver in ("gelsd", "gelss") else nothing,
    )


@register
class MatrixExp(MatrixOp):
    """The exponential of each matrix."""

    type = "linalg_matrix_exp"

    def infer(self, a: Variable) -> TensorType:
        self.square(a)
        return a.type

    def kernel(self, xp: ArrayModule, a: Array) -> Array:
        """A matrix that is not finite gives NaN. The libraries might never finish with it."""
        is_finite = xp.isfinite(a).all((-2, -1), keepdims=True)
        a = xp.where(is_finite, a, 0)
        if xp is np:
            from scipy.linalg import expm

            found = expm(a) if a.size else a
        else:
            found = each_matrix(xp, load_cupyx().scipy.linalg.expm, a)
        return xp.where(is_finite, found, xp.nan)

    def grad(self, g: Variable, out: Variable, a: Variable) -> Gradients:
        """The upper right block of the exponential of `[[A.T, g], [0, A.T]]`."""
        size, back = a.shape[-1], turned(a)
        whole = self(concat([concat([back, g], -1), concat([zeros_like(a), back], -1)], -2))
        return slice_axis(slice_axis(whole, a.ndim - 2, 0, size), a.ndim - 1, size, size)


@op_function
def matrix_exp(A: Operand) -> Variable:
    """The exponential of each matrix: the sum of `A ** k / k!`, with matrix powers."""
    return MatrixExp()(as_float(A))
