"""The base class of the ops that LAPACK computes, or on a GPU cuSOLVER, and what they share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np

from ...framework import OperatorWithKernel, Variable
from ...framework.errors import RunError, ShapeError
from ...framework.labels import AxisLabels
from ...framework.runtime.interpreter import Run
from ...framework.types.dims import Size
from ...framework.types.dtypes import Array, ArrayModule
from ..operands import require_dtype
from ..tensor.axes import swapaxes


def load_cupyx() -> Any:
    """What CuPy has beyond NumPy's names."""
    import cupyx.scipy.linalg  # pyright: ignore[reportMissingImports]

    return cupyx


class MatrixOp(OperatorWithKernel):
    """Works on the matrices in the last two axes. Its inputs agree in the axes before those.

    Its kernel raises `LinAlgError` for a matrix that it cannot take, and `failure` says why.
    """

    can_fail = calls_library = True
    failure: ClassVar[str] = "is singular"

    def axis_labels(self) -> AxisLabels:
        batch = range(self.inputs[0].ndim - 2)
        return AxisLabels([[*batch, None, None]] * len(self.inputs), batch)

    def square(self, x: Variable) -> Size:
        rows, columns = sides(x, self.type)
        return self.require_equal(
            rows, columns, f"{_public(self.type)} needs square matrices, not {x}"
        )

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        with nullcontext() if run.xp is np else load_cupyx().errstate(linalg="raise"):
            if (results := self._attempt(run, arrays)) is not None:
                return results
            batch = np.ndindex(arrays[0].shape[:-2])
            bad = next((at for at in batch if not self._attempt(run, [x[at] for x in arrays])), ())
        raise RunError(f"the matrix{f' at {list(bad)}' if bad else ''} {self.failure}")

    def _attempt(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array] | None:
        try:
            return super().run(run, arrays)
        except np.linalg.LinAlgError:
            return None


def _public(op_type: str) -> str:
    return op_type.removeprefix("linalg_")


def sides(x: Variable, op_type: str) -> tuple[Size, Size]:
    """The rows and the columns of each matrix."""
    require_dtype(_public(op_type), "f", x)
    if x.ndim < 2:
        raise ShapeError(f"{_public(op_type)} takes a matrix or a batch of them, not {x}")
    return x.shape[-2], x.shape[-1]


def refuse_unless(holds: Array) -> None:
    """For what the library would take without a word, or would never finish."""
    if not holds.all():
        raise np.linalg.LinAlgError


def each_matrix(xp: ArrayModule, function: Callable[..., Array], *arrays: Array) -> Array:
    """For a routine that takes no batch, and whose result is like its last argument."""
    if arrays[0].ndim == 2 and arrays[-1].size:
        return function(*arrays)
    result = xp.empty_like(arrays[-1])
    for at in np.ndindex(result.shape[:-2]) if result.size else ():
        result[at] = function(*(x[at] for x in arrays))
    return result


def turned(x: Variable) -> Variable:
    """Each matrix transposed."""
    return swapaxes(x, -1, -2)
