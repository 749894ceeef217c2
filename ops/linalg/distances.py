"""Distances between vectors, and their directions."""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types import dims
from ...framework.types.dims import Shape
from ...framework.types.shapes import Axes, as_axis, replaced
from ..control.branches import cond
from ..math.arithmetic import maximum, minimum
from ..math.elementwise import where
from ..math.exponential import sqrt
from ..math.piecewise import clip, sign
from ..math.rounding import ceil
from ..neural.options import as_real, require_choice
from ..operands import Operand, as_variable, promoted, require_dtype
from ..reduce.reduction import Max, reduced_axes, sum
from ..reduce.statistics import Norm, norm, quotient_or_zero
from ..tensor.axes import swapaxes, unsqueeze
from ..tensor.creation import constant, stop_gradient
from ..tensor.views import expand, in_shape, stretched

_FEW_ROWS = 25  # PyTorch's limit for Euclidean distances without a matrix product
_FEW_COORDINATES = 4  # Up to here, the exact form is about as fast as the product.
_IF_NECESSARY = "use_mm_for_euclid_dist_if_necessary"
_ALWAYS, _NEVER = "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
COMPUTE_MODES = _IF_NECESSARY, _ALWAYS, _NEVER


class PairsOp(CompositeOp):
    """Compares each row of one batch of matrices with each row of another."""

    def check(self, x: Variable, y: Variable) -> None:
        what = f"cdist cannot compare the rows of {x} with those of {y}"
        if x.ndim < 2 or y.ndim < 2:
            raise ShapeError(f"{what}: each needs at least two axes")
        require_dtype("cdist", "f", x, y)
        self.require_equal(x.shape[-1], y.shape[-1], what)
        for first, second in zip(x.shape[-3::-1], y.shape[-3::-1], strict=False):
            if 1 not in (first, second):
                self.require_equal(first, second, what)

    def pull(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Variable:
        """The gradient for `x`."""
        raise NotImplementedError

    def grad(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Gradients:
        """The two share no term, so no array with an element for each coordinate is stored."""
        return self.pull(g, out, x, y), self.pull(_turned(g), _turned(out), y, x)


def _turned(x: Variable) -> Variable:
    return swapaxes(x, -1, -2)


@register
class Cdist(PairsOp):
    """The p-norm of the difference of each pair of rows. Where it is 0, so is its gradient."""

    type = "cdist"
    p: float = 2

    def decompose(self, x: Variable, y: Variable) -> Variable:
        self.check(x, y)
        gaps = _gaps(x, y)
        if self.p == 0:  # Unlike in `norm`, a NaN is not just counted.
            return sum(minimum(ceil(abs(gaps)), 1), -1)
        if self.p == math.inf:
            return maximum(Max.over(abs(gaps), -1, False, allow_empty=True), 0)
        return norm(gaps, self.p, -1)

    def pull(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Variable:
        gaps = _gaps(x, y)
        if self.p == math.inf:  # Tied coordinates do not share it. A half `out` is too coarse.
            is_largest = abs(gaps) == unsqueeze(self(x, y), -1)
            return sum(where(is_largest, unsqueeze(g, -1) * sign(gaps), 0), -2)
        return sum(Norm(axes=(-1,), p=self.p).grad(g, out, gaps), -2)


def _gaps(x: Variable, y: Variable) -> Variable:
    return unsqueeze(x, -2) - unsqueeze(y, -3)


@register
class CdistByProduct(PairsOp):
    """Euclidean distances from a matrix product: faster, but inexact for rows that are close."""

    type = "cdist_by_product"

    def decompose(self, x: Variable, y: Variable) -> Variable:
        self.check(x, y)
        squares = sum(x * x, -1, keepdims=True) + unsqueeze(sum(y * y, -1), -2)
        return sqrt(maximum(squares - 2 * (x @ _turned(y)), 0))

    def pull(self, g: Variable, out: Variable, x: Variable, y: Variable) -> Variable:
        ratios = quotient_or_zero(g, out)
        return x * sum(ratios, -1, keepdims=True) - ratios @ y


@op_function
def cdist(x1: Operand, x2: Operand, p: float = 2.0, compute_mode: str = _IF_NECESSARY) -> Variable:
    """The p-norm distances [..., n, m] between the rows of `x1` [..., n, d] and `x2` [..., m, d].

    With `p=2` and more than 25 rows it uses a matrix product, which is inexact for rows that are
    close. `compute_mode` may be "use_mm_for_euclid_dist" or "donot_use_mm_for_euclid_dist" instead.
    Points of up to four coordinates never use the product.
    """
    require_choice(compute_mode, "compute_mode", *COMPUTE_MODES)
    x, y = stretched(promoted(x1, x2), own_axes=2)
    exact = Cdist(p=as_real(p, "p", low=0))
    if p != 2 or compute_mode == _NEVER or min(x.ndim, y.ndim) < 2:
        return exact(x, y)
    if dims.is_at_most(x.shape[-1], _FEW_COORDINATES):
        return exact(x, y)
    rows = x.shape[-2], y.shape[-2]
    if compute_mode == _ALWAYS or any(dims.is_at_most(_FEW_ROWS + 1, size) for size in rows):
        return CdistByProduct()(x, y)
    if all(dims.is_at_most(size, _FEW_ROWS) for size in rows):
        return exact(x, y)
    are_few = constant(dims.maximum(*rows)) <= _FEW_ROWS
    return cond(are_few, lambda: exact(x, y), lambda: CdistByProduct()(x, y))


@register
class Normalize(CompositeOp):
    type = "normalize"
    axes: tuple[int, ...]
    p: float = 2
    eps: float = 1e-12

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return x / clip(norm(x, self.p, self.axes, keepdims=True), self.eps)


@op_function
def normalize(x: Operand, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Variable:
    """`x` divided by its p-norm along `axis`, or by `eps` if that is larger."""
    x = as_variable(x)
    return Normalize(axes=reduced_axes(x, axis), p=as_real(p, "p"), eps=as_real(eps, "eps"))(x)


@register
class CosineSimilarity(CompositeOp):
    type = "cosine_similarity"
    axis: int = 1
    eps: float = 1e-8

    def decompose(self, x: Variable, y: Variable) -> Variable:
        require_dtype(self.type, "f", x, y)
        shape = self.broadcast(x, y)
        axis = as_axis(self.axis, max(len(shape), 1))
        return sum(self._direction(x, shape, axis) * self._direction(y, shape, axis), axis)

    def _direction(self, x: Variable, shape: Shape, axis: int) -> Variable:
        """Only `axis` is broadcast first, so that no norm is computed twice."""
        x = in_shape(x, (1,) * (len(shape) - x.ndim) + x.shape)
        if shape and x.shape[axis] == 1:
            x = expand(x, replaced(x.shape, axis, shape[axis]))
        length = norm(x, 2, axis, keepdims=True)
        # As in PyTorch, a length that is raised to `eps` keeps its gradient.
        return x / where(length < self.eps, length - stop_gradient(length) + self.eps, length)


@op_function
def cosine_similarity(x1: Operand, x2: Operand, axis: int = 1, eps: float = 1e-8) -> Variable:
    """The cosine of the angle between vectors along `axis`. A length counts as at least `eps`."""
    op = CosineSimilarity(axis=axis, eps=as_real(eps, "eps", low=0))
    return op(*stretched(promoted(x1, x2)))
