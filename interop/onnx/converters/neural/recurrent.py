"""RNN, GRU and LSTM: one large product for all steps, then a scan in each direction."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..... import ops
from .....framework import Variable
from .....framework.errors import ArgumentError, ShapeError
from .....framework.types.dims import Size, format_shape
from .....ops.tensor.checks import check
from .....ops.tensor.creation import iota
from ...importer.node import Node, converter
from ..precision import rounding_once
from .activations import ACTIVATIONS

Activation = Callable[[Variable], Variable]
Carry = tuple[Variable, ...]

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """One direction's weights and functions. `projected` is the input's share of the gates."""

    node: Node
    functions: Sequence[Activation]
    weight: Variable  # of the hidden state
    bias: Variable | None  # of the hidden state, unless `projected` holds it
    peepholes: Variable | None

    def gate(self, function: int, x: Variable) -> Variable:
        limit = self.node.get("clip")
        return self.functions[function](x if limit is None else ops.clip(x, -limit, limit))

    def rnn(self, projected: Variable, hidden: Variable) -> Carry:
        return (self.gate(0, projected + ops.linear(hidden, self.weight)),)

    def gru(self, projected: Variable, hidden: Variable) -> Carry:
        x_keep, x_reset, x_fresh = ops.chunk(projected, 3, -1)
        if self.node.get("linear_before_reset"):
            h_keep, h_reset, h_fresh = ops.chunk(ops.linear(hidden, self.weight, self.bias), 3, -1)
            h_fresh = self.gate(0, x_reset + h_reset) * h_fresh
        else:
            gates, fresh = ops.split(self.weight, [2 * hidden.shape[1], hidden.shape[1]])
            h_keep, h_reset = ops.chunk(ops.linear(hidden, gates), 2, -1)
            h_fresh = ops.linear(self.gate(0, x_reset + h_reset) * hidden, fresh)
        new = self.gate(1, x_fresh + h_fresh)
        return (new + self.gate(0, x_keep + h_keep) * (hidden - new),)

    def lstm(self, projected: Variable, hidden: Variable, cell: Variable) -> Carry:
        def peeping(gate: int, x: Variable) -> Variable:
            seen = x if self.peepholes is None else x + ops.chunk(self.peepholes, 3)[gate] * cell
            return self.gate(0, seen)

        enter, show, keep, fresh = ops.chunk(projected + ops.linear(hidden, self.weight), 4, -1)
        enter = peeping(0, enter)
        keep = 1 - enter if self.node.get("input_forget") else peeping(2, keep)
        cell = keep * cell + enter * self.gate(1, fresh)
        return peeping(1, show) * self.functions[2](cell), cell


# The step, the number of gates, and the default activations.
_KINDS: dict[str, tuple[Callable[..., Carry], int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}


def _kind_of(node: Node) -> tuple[Callable[..., Carry], int, list[str]]:
    return _KINDS[node.op_type.removeprefix("DynamicQuantize")]


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    defaults = _kind_of(node)[2] * directions
    names = node.get("activations") or defaults
    if len(names) < len(defaults) or not all(name.lower() in ACTIVATIONS for name in names):
        raise ArgumentError(f"it needs {len(defaults)} activations that ONNX has, not {names}")
    given = [iter(node.get(f"activation_{name}", [])) for name in ("alpha", "beta")]
    for name in names:
        function, usual = ACTIVATIONS[name.lower()]
        options = list(map(next, given, usual))
        yield lambda x, function=function, options=options: function(x, *options)


def _parts(x: Variable | None, count: int, *shape: Size) -> Sequence[Any]:
    """The part for each of `count` directions of an optional input, which must have this shape."""
    if x is None:
        return [None] * count
    gaps = [size - wanted for size, wanted in zip(x.shape, (count, *shape), strict=False)]
    if x.ndim != 1 + len(shape) or any(isinstance(gap, int) and gap for gap in gaps):
        raise ShapeError(f"{x} must have the shape {format_shape((count, *shape))}")
    return ops.unbind(ops.reshape(x, (count, *shape)))


@converter(*_KINDS)
@rounding_once
def recurrence(
    node: Node, x: Variable, w: Variable, r: Variable, *optional: Variable | None
) -> Sequence[Variable]:
    b, lengths, *rest = optional
    starts, p = rest[:2], rest[2] if rest[2:] else None
    backward = _DIRECTIONS[node.choice("direction", *_DIRECTIONS)]
    if x.ndim != 3 or r.ndim != 3:
        raise ShapeError(f"it needs three axes in {x} and {r}")
    if batch_first := node.choice("layout", 0, 1):
        x = ops.swapaxes(x, 0, 1)
        starts = [None if start is None else ops.swapaxes(start, 0, 1) for start in starts]
    _, gates, names = _kind_of(node)
    count, size = len(backward), node.get("hidden_size", r.shape[2])
    ws, rs = _parts(w, count, gates * size, x.shape[2]), _parts(r, count, gates * size, size)
    bs, ps = _parts(b, count, 2 * gates * size), _parts(p, count, 3 * size)
    firsts = [_parts(start, count, x.shape[1], size) for start in starts]
    zeros = ops.zeros((x.shape[1], size), x.dtype)
    functions, results = list(_activations(node, count)), []
    for i, reverse in enumerate(backward):
        outer, inner = _biases(node, bs[i])
        cell = _Cell(node, functions[i * len(names) :], rs[i], inner, ps[i])
        first = tuple(zeros if parts[i] is None else parts[i] for parts in firsts)
        results.append(_scanned(cell, first, ops.linear(x, ws[i], outer), lengths, reverse))
    ys, *last = zip(*results, strict=True)
    y = ops.stack(ys, 1)
    return [ops.movedim(y, 2, 0) if batch_first else y, *(ops.stack(h, batch_first) for h in last)]


def _biases(node: Node, both: Variable | None) -> tuple[Variable | None, Variable | None]:
    """That which can be added before the scan, and that which a reset gate scales."""
    if both is None:
        return None, None
    outer, inner = ops.chunk(both, 2)
    return (outer, inner) if node.get("linear_before_reset") else (outer + inner, None)


def checked_lengths(lengths: Variable, steps: Size) -> Variable:
    what = "a sequence's length is {value}, but there are {0} steps"
    return check(lengths, (lengths >= 0) & (lengths <= steps), what, steps)


def _scanned(
    cell: _Cell, first: Carry, projected: Variable, lengths: Variable | None, reverse: bool
) -> Carry:
    """The hidden state at each step, then the last carry. Past its length a sequence rests."""
    steps, valid = projected.shape[0], None
    if lengths is not None:
        lengths = ops.reshape(checked_lengths(lengths, steps), (projected.shape[1], 1))
        valid = ops.unsqueeze(iota(steps), (1, 2)) < lengths
        first = tuple(ops.where(lengths > 0, part, 0) for part in first)

    def step(carry: Carry, xs: tuple[Variable, Variable | None]) -> tuple[Carry, Variable]:
        x, active = xs
        new = _kind_of(cell.node)[0](cell, x, *carry)
        if active is None:
            return new, new[0]
        kept = tuple(ops.where(active, *pair) for pair in zip(new, carry, strict=True))
        return kept, ops.where(active, new[0], 0)

    last, ys = ops.scan(step, first, (projected, valid), reverse=reverse)
    return ys, *last
