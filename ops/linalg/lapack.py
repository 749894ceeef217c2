"""The base class of the ops that LAPACK computes, or on a GPU cuSOLVER, and what they share."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from ..tensor.ranges import tril

NEVER_THREADED, LONG_CALL = 1 << 12, 1 << 30  # in multiplications for one matrix, roughly
_limiting = threading.Lock()  # The number of threads is one setting for the whole process.
os.register_at_fork(
    before=_limiting.acquire, after_in_parent=_limiting.release, after_in_child=_limiting.release
)


def load_cupyx() -> Any:
    """What CuPy has beyond NumPy's names."""
    import cupyx.scipy.linalg  # pyright: ignore[reportMissingImports]

    return cupyx


@functools.cache
def _blas_pools() -> Any:
    import scipy.linalg  # noqa: F401  It brings a pool of its own.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _on_host(arrays: Sequence[Array]) -> Iterator[None]:
    """Keep the library to one thread, unless the call is long.

    Its threads spin for some 20 ms after their work, and would halve the speed of our next kernels.
    """
    work = arrays[0].shape[-1] * arrays[0].shape[-2] * arrays[-1].shape[-1]
    if not NEVER_THREADED < work <= LONG_CALL:
        yield
        return
    with _limiting, _blas_pools().limit(limits=1):
        yield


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
        with _on_host(arrays) if run.xp is np else load_cupyx().errstate(linalg="raise"):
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


def mirrored(x: Variable) -> Variable:
    """The symmetric matrix that has the lower triangle of `x`."""
    return tril(x) + turned(tril(x, -1))
