"""Kernels that users register for ops, which of them an op gets, and how it is called."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import ArgumentError, Error, RunError
from ..hints.calls import checked
from ..registry import op_class
from ..types.dtypes import Array, DType, DTypeLike, as_dtype
from .place import Place

if TYPE_CHECKING:
    from ..operator import OperatorWithKernel
    from .interpreter import Run

Kernel: TypeAlias = Callable[..., Any]  # (op, xp, *arrays) -> an array, or a tuple of them

REFERENCE = "reference"


class UserKernel(NamedTuple):
    """None stands for every kind of place, every dtype, or no further test."""

    function: Kernel
    place: str | None
    dtype: DType | None
    library: str
    when: Callable[[OperatorWithKernel], bool] | None

    @property
    def name(self) -> str:
        return f"your kernel {getattr(self.function, '__name__', '')}".strip()

    def refusal(self, op: OperatorWithKernel, place: str) -> str | None:
        """Why it does not apply to `op` on that kind of place, or None if it does."""
        dtype = (*op.inputs, *op.outputs)[0].dtype
        if self.library not in (op.library, REFERENCE):
            return f"it is of the library {self.library!r}, and the op names {op.library!r}"
        if self.place not in (None, place):
            return f"it is for the {self.place}"
        if self.dtype is not None and self.dtype != dtype:
            return f"it is for {self.dtype}, not {dtype}"
        if op.binds:
            return "the op's values decide a size"
        return None if self.when is None or self.when(op) else "its `when` says no"


_kernels: dict[type[OperatorWithKernel], list[UserKernel]] = {}  # the most particular first
registrations: list[UserKernel] = []  # A plan is out of date once this has grown.


@checked
def register_kernel(
    op_type: str,
    place: Place | None = None,
    dtype: DTypeLike | None = None,
    library: str = REFERENCE,
    *,
    when: Callable[[OperatorWithKernel], bool] | None = None,
) -> Callable[[Kernel], Kernel]:
    """Decorator: compute an op by `kernel(op, xp, *arrays)`, for a place, dtype and library.

    `when(op)` may narrow that by the op's attributes, and by the types of its inputs.
    """
    cls, wanted = op_class(op_type), None if dtype is None else as_dtype(dtype)
    if cls.writes_state or cls.communicates or op_type == "bind_dim":
        raise ArgumentError(f"{op_type} is the executor's own business, so it takes no kernel")

    def add(function: Kernel) -> Kernel:
        registrations.append(UserKernel(function, place and place.kind, wanted, library, when))
        _kernels[cls] = sorted(
            [registrations[-1], *_kernels.get(cls, ())],
            key=lambda x: (x.library == REFERENCE, x.place is None, x.dtype is None, not x.when),
        )
        return function

    return add


def user_kernels(op: OperatorWithKernel) -> list[UserKernel]:
    """In the order in which they are tried: the library counts most, then the place, the dtype."""
    return _kernels.get(type(op), [])


def user_kernel(op: OperatorWithKernel, place: str) -> UserKernel | None:
    """The first that applies."""
    return next((x for x in user_kernels(op) if x.refusal(op, place) is None), None)


def run_guarded(
    op: OperatorWithKernel, kernel: Kernel, run: Run, arrays: Sequence[Array]
) -> Sequence[Array]:
    """Run a user's kernel, which can neither change its inputs nor fail without a name.

    It gets copies, since read-only views would not do: `numpy.add.at` writes through them.
    """
    copies = [array.copy() for array in arrays]
    try:
        result = kernel(op, run.xp, *op.arguments(copies))
    except (Error, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise RunError(f"the kernel of {op.type} raised {cause}") from error
    results = result if op.gives_tuple else (result,)
    kinds = (run.xp.ndarray, np.generic, bool, int, float)
    if not isinstance(results, (tuple, list)) or not all(isinstance(x, kinds) for x in results):
        wanted = f"a tuple of {len(op.outputs)} arrays" if op.gives_tuple else "an array"
        raise RunError(f"the kernel must return {wanted}, not {type(result).__name__}")
    return results
