"""Recurrent layers, each as a loop, and their single steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .... import ops
from ....framework import Variable
from ....ops.control.recurrence import ElmanStep, GatedStep, LongShortTermStep, Step, run_layers
from ..table import converts
from .neural import alike

_KINDS: dict[str, Callable[..., Step]] = {
    "lstm": LongShortTermStep,
    "gru": GatedStep,
    "rnn_tanh": ElmanStep,
    "rnn_relu": partial(ElmanStep, activation=ops.relu),
}

State = Variable | Sequence[Variable]  # an LSTM's is a pair


def _parts(state: State) -> Sequence[Variable]:
    return [state] if isinstance(state, Variable) else state


def _layers(
    kind: Callable[..., Step],
    x: Variable,
    state: State,
    weights: Sequence[Variable],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Variable, ...]:
    """`weights` lists those of each layer and direction in turn."""
    x, *given = alike(x, *_parts(state), *weights)
    first, weights = tuple(given[: -len(weights)]), given[-len(weights) :]
    directions = 1 + bidirectional
    steps = []
    for own in _groups(weights, len(weights) // (depth * directions)):
        steps.append(kind(*own) if has_biases else kind(*own[:2], None, None, *own[2:]))
    x = ops.swapaxes(x, 0, 1) if batch_first else x
    x, last = run_layers(_groups(steps, directions), x, first, dropout if training else 0)
    return ops.swapaxes(x, 0, 1) if batch_first else x, *last


def _groups(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _cell(kind: Callable[..., Step], x: Variable, state: State, *weights: Variable | None) -> State:
    x, *given = alike(x, *_parts(state), *weights)
    step = kind(*given[-len(weights) :])
    carry = step.advance(tuple(given[: -len(weights)]), step.project(x))
    return carry[0] if isinstance(state, Variable) else carry


for _name, _kind in _KINDS.items():
    converts(f"{_name}.input")(partial(_layers, _kind))
    converts(f"{_name}_cell")(partial(_cell, _kind))
