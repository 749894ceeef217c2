"""The steps of recurrent networks, and stacks of them on `scan`, for given weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...framework import Variable
from ..linalg.dense import linear
from ..math.trigonometry import tanh
from ..neural.activations import sigmoid
from ..neural.dropout import dropout
from ..tensor.joining import chunk, concat, stack
from .loops import scan

Carry = tuple[Variable, ...]  # the hidden state, then an LSTM's cell state


@dataclass(frozen=True)
class Step:
    """One kind of step, with its weights."""

    weight_ih: Variable
    weight_hh: Variable
    bias_ih: Variable | None = None
    bias_hh: Variable | None = None
    weight_hr: Variable | None = None

    def project(self, x: Variable) -> Variable:
        """The part of the gates that does not depend on the carry."""
        biases = [bias for bias in (self.bias_ih, self.bias_hh) if bias is not None]
        return linear(x, self.weight_ih, sum(biases[1:], biases[0]) if biases else None)

    def advance(self, carry: Carry, projected: Variable) -> Carry:
        raise NotImplementedError

    def over(self, x: Variable, first: Carry, reverse: bool) -> tuple[Carry, Variable]:
        """The last carry, and the hidden state at each step."""

        def step(carry: Carry, projected: Variable) -> tuple[Carry, Variable]:
            carry = self.advance(carry, projected)
            return carry, carry[0]

        # One large product for all steps is far quicker than a small one in each.
        return scan(step, first, self.project(x), reverse=reverse)


class LongShortTermStep(Step):
    def advance(self, carry: Carry, projected: Variable) -> Carry:
        hidden, cell = carry
        enter, keep, fresh, show = chunk(projected + linear(hidden, self.weight_hh), 4, -1)
        cell = sigmoid(keep) * cell + sigmoid(enter) * tanh(fresh)
        hidden = sigmoid(show) * tanh(cell)
        return hidden if self.weight_hr is None else linear(hidden, self.weight_hr), cell


class GatedStep(Step):
    def project(self, x: Variable) -> Variable:
        return linear(x, self.weight_ih, self.bias_ih)  # The reset gate scales part of bias_hh.

    def advance(self, carry: Carry, projected: Variable) -> Carry:
        (hidden,) = carry
        x_reset, x_keep, x_fresh = chunk(projected, 3, -1)
        h_reset, h_keep, h_fresh = chunk(linear(hidden, self.weight_hh, self.bias_hh), 3, -1)
        fresh = tanh(x_fresh + sigmoid(x_reset + h_reset) * h_fresh)
        return (fresh + sigmoid(x_keep + h_keep) * (hidden - fresh),)


@dataclass(frozen=True)
class ElmanStep(Step):
    activation: Callable[[Variable], Variable] = tanh

    def advance(self, carry: Carry, projected: Variable) -> Carry:
        return (self.activation(projected + linear(carry[0], self.weight_hh)),)


def run_layers(
    layers: Sequence[Sequence[Step]], x: Variable, first: Carry, p: float
) -> tuple[Variable, Carry]:
    """The last layer's output at each step along axis 0 of `x`, and every layer's last carry.

    A layer is a step, and maybe another that runs backwards. Each part of a carry has a row for
    each of those. Between layers, dropout has the probability `p`.
    """
    last: list[Carry] = []
    for layer in layers:
        if last and p:
            x = dropout(x, p)
        outputs = []
        for direction, step in enumerate(layer):
            carry = tuple(part[len(last)] for part in first)
            carry, output = step.over(x, carry, reverse=bool(direction))
            last.append(carry)
            outputs.append(output)
        x = concat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return x, tuple(stack(parts) for parts in zip(*last, strict=True))
