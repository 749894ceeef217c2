"""Diagonals, and the matrix products that insist on their operands' ranks."""

from __future__ import annotations

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.errors import ShapeError
from ...framework.types import dims
from ...framework.types.shapes import as_axes, as_int
from ..math.elementwise import where
from ..operands import Operand, as_variable, promoted
from ..reduce.reduction import sum
from ..tensor.axes import flatten, movedim, unsqueeze
from ..tensor.creation import iota
from ..tensor.indexed import index_select
from ..tensor.padding import pad
from ..tensor.ranges import eye
from ..tensor.views import pad_axis
from .contraction import contract


@register
class Diagonal(CompositeOp):
    """A diagonal of two axes, as a new last axis in their place."""

    type = "diagonal"
    offset: int = 0
    axes: tuple[int, int] = (0, 1)

    def decompose(self, x: Variable) -> Variable:
        x = movedim(x, as_axes(self.axes, x.ndim), (-2, -1))
        (rows, columns), offset = x.shape[-2:], as_int(self.offset, "the offset")
        down, right = max(-offset, 0), max(offset, 0)
        length = dims.maximum(dims.minimum(rows - down, columns - right), 0)
        places = iota(length) * (columns + 1) + (down * columns + right)
        return index_select(flatten(x, -2), -1, places)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        """Elementwise, so that it is written once, and in the layout that its reader wants."""
        axes = as_axes(self.axes, x.ndim)
        rows, columns = (x.shape[axis] for axis in axes)
        by_column = pad_axis(g, g.ndim - 1, max(self.offset, 0), columns)[..., None, :]
        is_on = iota(rows)[:, None] + self.offset == iota(columns)
        return movedim(where(is_on, by_column, 0), (-2, -1), axes)


@op_function
def diagonal(x: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """The diagonal of `axis1` and `axis2`, `offset` above the main one, as the last axis."""
    return Diagonal(offset=offset, axes=(axis1, axis2))(as_variable(x))


@op_function
def diag(x: Operand, diagonal: int = 0) -> Variable:
    """A matrix's diagonal, or the square matrix that has a vector as that diagonal."""
    x, offset = as_variable(x), as_int(diagonal, "the diagonal")
    if x.ndim == 2:
        return Diagonal(offset=offset)(x)
    if x.ndim != 1:
        raise ShapeError(f"diag takes a vector or a matrix, not {x}")
    down, right = max(-offset, 0), max(offset, 0)
    return pad(where(eye(x.shape[0], dtype="bool"), x, False), (right, down, down, right))


def _ranked(name: str, rank: int, *operands: Operand) -> list[Variable]:
    variables = promoted(*operands)
    for x in variables:
        if x.ndim != rank:
            raise ShapeError(f"{name} takes tensors of rank {rank}, not {x}")
    return variables


@op_function
def trace(x: Operand) -> Variable:
    """The sum of a matrix's diagonal."""
    (matrix,) = _ranked("trace", 2, x)
    return sum(diagonal(matrix))


@op_function
def dot(x: Operand, y: Operand) -> Variable:
    """The inner product of two vectors."""
    return contract("k,k->", *_ranked("dot", 1, x, y))


@op_function
def outer(x: Operand, y: Operand) -> Variable:
    """The matrix of all products of two vectors' elements."""
    x, y = _ranked("outer", 1, x, y)
    return unsqueeze(x, 1) * y


@op_function
def mm(x: Operand, y: Operand) -> Variable:
    """The product of two matrices."""
    return contract("mk,kn->mn", *_ranked("mm", 2, x, y))


@op_function
def bmm(x: Operand, y: Operand) -> Variable:
    """The products of two batches of matrices. Unlike in `matmul`, nothing broadcasts."""
    return contract("bmk,bkn->bmn", *_ranked("bmm", 3, x, y))
