"""Recurrent layers, on `scan`, and their single steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ... import ops
from ...framework import Variable
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Shape, format_shape
from ...framework.types.dtypes import DType, DTypeLike
from ...ops.control.recurrence import (
    Carry,
    ElmanStep,
    GatedStep,
    LongShortTermStep,
    Step,
    run_layers,
)
from ...ops.operands import as_variable
from ..arguments import count, number, one_of
from .linear import scaled_parameter
from .module import Module

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrence(Module):
    """One kind of step, with weights whose names end in a suffix."""

    _gates: ClassVar[int]
    _kind: ClassVar[type[Step]]

    def __init__(self, input_size: int, hidden_size: int, proj_size: int = 0) -> None:
        self.input_size = count(input_size, "input_size")
        self.hidden_size = count(hidden_size, "hidden_size")
        self.proj_size = count(proj_size, "proj_size", 0)
        if self.proj_size >= self.hidden_size:
            raise ArgumentError(
                f"proj_size ({proj_size}) must be below hidden_size ({hidden_size})"
            )

    def _widths(self) -> tuple[int, ...]:
        """The last dim of each part of the carry."""
        return (self.hidden_size,)

    def _create(self, suffix: str, inputs: int, bias: bool, dtype: DTypeLike | None) -> None:
        rows = self._gates * self.hidden_size
        shapes = {"weight_ih": [rows, inputs], "weight_hh": [rows, self._widths()[0]]}
        if bias:
            shapes.update(bias_ih=[rows], bias_hh=[rows])
        if self.proj_size:
            shapes.update(weight_hr=[self.proj_size, self.hidden_size])
        for name, shape in shapes.items():
            setattr(self, name + suffix, scaled_parameter(shape, self.hidden_size, dtype))

    def _step(self, suffix: str) -> Step:
        weights: list[Any] = [getattr(self, name + suffix, None) for name in _WEIGHTS]
        return self._kind(*weights)

    def _first_carry(self, given: Any, leading: Shape, dtype: DType) -> Carry:
        shapes = [(*leading, width) for width in self._widths()]
        if given is None:
            return tuple(ops.zeros(shape, dtype) for shape in shapes)
        parts = given if isinstance(given, (tuple, list)) else [given]
        if len(parts) != len(shapes):
            form = "one variable" if len(shapes) == 1 else "the pair (h, c)"
            raise ArgumentError(f"the state of {type(self).__name__} is {form}, not {given!r}")
        return tuple(map(_in_shape, map(as_variable, parts), shapes))


def _in_shape(state: Variable, shape: Shape) -> Variable:
    sizes = zip(state.shape, shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differs or state.ndim != len(shape):
        raise ShapeError(f"the initial state must be {format_shape(shape)}, not {state}")
    # The batch may have another name here; a run checks that the two are equal.
    return state if state.shape == shape else ops.reshape(state, shape)


def _public(carry: Sequence[Variable]) -> Any:
    return carry[0] if len(carry) == 1 else tuple(carry)


class _LongShortTerm(_Recurrence):
    _gates, _kind = 4, LongShortTermStep

    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size


class _Gated(_Recurrence):
    _gates, _kind = 3, GatedStep


class _Cell(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self._create("", self.input_size, bias, dtype)

    def forward(self, x: Variable, hx: Any = None) -> Any:
        """The state after one step from `hx`, which defaults to zeros."""
        step, carry = self._step(""), self._first_carry(hx, x.shape[:-1], x.dtype)
        return _public(step.advance(carry, step.project(x)))


class LSTMCell(_Cell, _LongShortTerm):
    """One step of an LSTM. Its state is the pair `(h, c)`."""


class GRUCell(_Cell, _Gated):
    """One step of a GRU."""


class _Stack(_Recurrence):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        if proj_size and not isinstance(self, _LongShortTerm):
            raise ArgumentError("only an LSTM takes proj_size")
        super().__init__(input_size, hidden_size, proj_size)
        self.num_layers = count(num_layers, "num_layers")
        self.batch_first = bool(batch_first)
        self.dropout = number(dropout, "dropout", 0, 1)
        self.bidirectional = bool(bidirectional)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(self.num_layers):
            inputs = self._widths()[0] * len(self._directions) if layer else self.input_size
            for direction in self._directions:
                self._create(f"_l{layer}{direction}", inputs, bias, dtype)

    def forward(self, x: Variable, hx: Any = None) -> tuple[Variable, Any]:
        """The last layer's output at each step, and every layer's last state.

        `x` is `[length, batch, input_size]` unless `batch_first`; the batch may be left out. Each
        state is `[layers * directions, batch, hidden_size]`, and defaults to zeros.
        """
        if x.ndim not in (2, 3):
            raise ShapeError(f"{type(self).__name__} takes 3 axes, or 2 with no batch, not {x}")
        swaps = self.batch_first and x.ndim == 3
        x = ops.transpose(x, [1, 0, 2]) if swaps else x
        scans = self.num_layers * len(self._directions)
        first = self._first_carry(hx, (scans, *x.shape[1:-1]), x.dtype)
        layers = [
            [self._step(f"_l{layer}{direction}") for direction in self._directions]
            for layer in range(self.num_layers)
        ]
        x, last = run_layers(layers, x, first, self.dropout if self.training else 0)
        return ops.transpose(x, [1, 0, 2]) if swaps else x, _public(last)


class LSTM(_Stack, _LongShortTerm):
    """Long short-term memory layers. The state is the pair `(h, c)`."""


class GRU(_Stack, _Gated):
    """Gated recurrent layers."""


class RNN(_Stack):
    """Elman's recurrent layers, with tanh or relu."""

    _gates, _kind = 1, ElmanStep

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.nonlinearity = one_of(nonlinearity, "nonlinearity", ("tanh", "relu"))
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, dtype=dtype)

    def _step(self, suffix: str) -> Step:
        activation = ops.tanh if self.nonlinearity == "tanh" else ops.relu
        return replace(super()._step(suffix), activation=activation)
