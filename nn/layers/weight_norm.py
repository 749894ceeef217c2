"""Weight normalization: a weight that is trained as a length and a direction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from ... import ops
from ...framework import Block, Parameter, Variable
from ...framework.declare import create_parameter
from ...framework.errors import ArgumentError, ProgramError, describe
from ...framework.hints.calls import checked
from ...framework.op_functions import program_of
from ...framework.rewrite import replay
from ...framework.types.dims import Shape
from ...framework.types.dtypes import FLOAT64, Array, DType
from ...framework.types.shapes import as_int
from .copies import copy_state
from .module import Module

M = TypeVar("M", bound=Module)


@dataclass(frozen=True)
class _Normalized:
    """Stands for the weight. Each read builds its ops, so they are in the block that needs them."""

    name: str
    axes: Sequence[int]

    def __get__(self, layer: Module | None, owner: type) -> Any:
        if layer is None:
            return self
        length, direction = (getattr(layer, f"{self.name}_{part}") for part in "gv")
        return direction * (length / ops.norm(direction, 2, self.axes, keepdims=True))

    def __set__(self, layer: Module, value: object) -> NoReturn:
        raise ProgramError(
            f"{self.name} is computed by weight_norm; set {self.name}_g and {self.name}_v instead"
        )


@checked
def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Make a layer compute its parameter `name` as `name_g * name_v / norm(name_v)`, and give it.

    Each slice along `dim` has a norm of its own. With None or -1 there is one for the whole.
    """
    weight = _unused_parameter(module, name)
    dim = -1 if dim is None else as_int(dim, "dim")
    if dim != -1 and not -weight.ndim <= dim < weight.ndim:
        raise ArgumentError(f"dim {dim} is no axis of {weight}")
    axes = [axis for axis in range(weight.ndim) if dim == -1 or axis != dim % weight.ndim]
    with program_of([weight]):
        length, direction = _length_of(weight, axes, keepdims=dim != -1), copy_state(weight)
    setattr(module, name, None)  # The old weight leaves the program.
    delattr(module, name)
    cls, stored = type(module), f"parametrizations.{name}.original"
    members = {
        name: _Normalized(name, axes),
        "_other_names": {**cls._other_names, f"{stored}0": f"{name}_g", f"{stored}1": f"{name}_v"},
        "__module__": cls.__module__,
    }
    vars(module).update({f"{name}_g": length, f"{name}_v": direction})
    module.__class__ = type(cls)(cls.__name__, (cls,), members)
    if "_place" in vars(module):  # Else its `__init__` is still running.
        module._rename()
    return module


def _unused_parameter(module: Module, name: str) -> Parameter:
    if not isinstance(module, Module):
        raise ArgumentError(f"weight_norm takes a layer, not {describe(module)}")
    own = {key: x for key, x in vars(module).items() if isinstance(x, Parameter)}
    if name not in own:
        raise ArgumentError(
            f"{type(module).__name__} has no parameter {name!r} to normalize; "
            f"its own are {', '.join(own) or 'none'}"
        )
    if own[name].block.reads(own[name]):
        raise ProgramError(f"{own[name]} is in use; apply weight_norm before the layer is called")
    return own[name]


def _length_of(weight: Parameter, axes: Sequence[int], keepdims: bool) -> Parameter:
    """A parameter that starts as the weight's norms, so that the layer computes what it did."""
    scope, first = weight.program.scope, weight.initializer

    def norms(array: Array) -> Array:
        squares = np.square(array.astype(FLOAT64)).sum(tuple(axes), keepdims=keepdims)
        return np.asarray(np.sqrt(squares)).astype(weight.dtype)

    def drawn(shape: Shape, dtype: DType) -> Variable:
        assert isinstance(first, Block)
        return ops.norm(replay(first, [])[0], 2, axes, keepdims)

    value = norms(scope[weight])
    initializer = drawn if isinstance(first, Block) else value
    length = create_parameter(value.shape, weight.dtype, initializer=initializer)
    length.trainable, scope[length] = weight.trainable, value
    return length
