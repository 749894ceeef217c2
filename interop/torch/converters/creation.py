"""Ops that make a tensor, copy one, or change its dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .... import ops
from ....framework import Variable
from ....framework.types.dims import Size, product
from ....framework.types.dtypes import FLOAT64, is_float
from ..sizes import as_number
from ..table import Result, convert_each, converts


def _filled_with(value: int) -> dict[str, Callable[..., Variable]]:
    return {
        "{}": lambda shape, *, result: ops.full(shape, value, result.dtype),
        "{}_like": lambda x, *, result: ops.full(x.shape, value, result.dtype),
        "new_{}": lambda x, shape, *, result: ops.full(shape, value, result.dtype),
    }


for _name, _value in {"zeros": 0, "empty": 0, "ones": 1}.items():
    convert_each({form.format(_name): x for form, x in _filled_with(_value).items()})


def _broadcast(value: Any, x: Variable) -> Variable:
    """`value` in the shape and dtype of `x`."""
    if isinstance(value, Variable):
        return ops.expand(ops.cast(value, x.dtype), x.shape)
    return ops.full_like(x, value)


def _cast(x: Variable, *_: object, result: Result) -> Variable:
    return ops.cast(x, result.dtype)


convert_each(
    {
        "full": lambda shape, value, *, result: ops.full(shape, value, result.dtype),
        "full_like": lambda x, value, *, result: ops.full(x.shape, value, result.dtype),
        "new_full": lambda x, shape, value, *, result: ops.full(shape, value, result.dtype),
        "new_empty_strided": lambda x, shape, strides, *, result: ops.zeros(shape, result.dtype),
        "eye": lambda n, m=None, *, result: ops.eye(n, m, result.dtype),
        "fill copy": lambda x, value: _broadcast(value, x),
        "zero": ops.zeros_like,
        "clone contiguous alias alias_copy lift_fresh lift_fresh_copy": lambda x: x,
        "positive resolve_conj resolve_neg": lambda x: x,
        "detach detach_copy": ops.stop_gradient,
        "_to_copy type_as to.dtype to.device to.other": _cast,
        "to.dtype_layout": lambda x, *, copy, result: ops.cast(x, result.dtype),
        "item _local_scalar_dense": as_number,
        "is_nonzero": lambda x: as_number(ops.cast(x, bool)),
        "sym_size.int": lambda x, axis: x.shape[axis],
        "one_hot": ops.one_hot,
        "tril": ops.tril,
        "triu": ops.triu,
    }
)


@converts("empty_strided", "empty_permuted", "prims.empty_strided", "prims.empty_permuted")
def empty_in_order(shape: Sequence[Size], order: object, *, result: Result) -> Variable:
    return ops.zeros(shape, result.dtype)


@converts("scalar_tensor", "prims.scalar_tensor")
def scalar_tensor(value: Any, *, result: Result) -> Variable:
    return ops.full((), value, result.dtype)


@converts("linspace.default")
def linspace(start: Any, end: Any, steps: Size, *, result: Result) -> Variable:
    return ops.linspace(start, end, steps, result.dtype)


@converts("arange")
def arange(*bounds: Any, result: Result) -> Variable:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    (count,) = result.shape
    if not is_float(result.dtype):  # PyTorch truncates these first, and not each element.
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    if count is None:
        return ops.arange(start, end, step, result.dtype)
    is_whole = not any(isinstance(x, (float, Variable)) for x in (start, step))
    return _stepped(ops.arange(count, dtype=None if is_whole else FLOAT64), start, step)


def _stepped(counted: Variable, start: Size | float, step: Size | float) -> Variable:
    scaled = counted if isinstance(step, int) and step == 1 else counted * step
    return scaled if isinstance(start, int) and start == 0 else scaled + start


@converts("sym_numel")
def numel(x: Variable) -> Size:
    return product(x.shape)
