"""Finds a program's layers with their weights, and rewrites them, inside branches and loops too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.clone import rewrite_and_derive
from ...framework.context import Role, building_with, current_block
from ...framework.liveness import all_ops
from ...framework.rewrite import Values, empty_like, rebuild_op
from ...ops.control.blocks import ControlFlowOp
from ...ops.linalg.contraction import Matmul
from ...ops.linalg.dense import Linear
from ...ops.linalg.narrow import Dequantize
from ...ops.neural.convolution import Conv
from ...ops.neural.embeddings import Embedding
from ...ops.tensor.views import Slice, Transpose

# It gets an op, its new inputs, and the extra variables as its own block has them.
LayerRule = Callable[[OperatorWithKernel, list[Variable], Sequence[Variable]], Sequence[Variable]]


@dataclass(frozen=True)
class Layer:
    """A dense layer, a convolution or an embedding."""

    op: OperatorWithKernel
    weight: Variable  # The op takes this, a part of it, or its transpose.
    turned: bool  # The weight has a column for each output, and not a row.
    is_whole: bool = True

    @property
    def is_narrow(self) -> bool:
        return isinstance(self.weight.op, Dequantize)

    @property
    def name(self) -> str:
        """That of its weight, before that was quantized."""
        x = self.weight
        while self.is_narrow and x.op and x.op.inputs:
            x = x.op.inputs[0]
        return x.name.removesuffix(".codes")

    def traced(self) -> Layer:
        """With the matrix, or the dequantized value, of which its weight is a view."""
        op = self.weight.op
        if not (op and op.only_moves and len(op.inputs) == 1) or self.is_narrow:
            return self
        (x,), parts = op.inputs, list(all_ops([op]))
        turned = self.turned != bool(sum(isinstance(part, Transpose) for part in parts) % 2)
        # What cuts off the padding of a quantized weight leaves it whole.
        is_trimmed = (
            isinstance(x.op, Dequantize)
            and isinstance(op, Slice)
            and (op.axis, op.start, op.step) == (1, 0, 1)
        )
        keeps_all = is_trimmed or all(
            isinstance(part, Transpose) or part.blocks() or part.changes_nothing() for part in parts
        )
        found = Layer(self.op, x, turned, self.is_whole and keeps_all).traced()
        fits = x.dtype == self.weight.dtype and (found.is_narrow or x.ndim == self.weight.ndim == 2)
        return found if fits else self


def layers_of(block: Block) -> Iterator[Layer]:
    """Those of the forward pass. The weights are variables of `block`."""
    for op in (op for op in block.ops if op.role is Role.FORWARD):
        if isinstance(op, ControlFlowOp):
            first = getattr(op, "carries", 0) + getattr(op, "sequences", 0)
            for inner in op.blocks():
                outer = dict(zip(inner.inputs[first:][::-1], op.inputs[::-1], strict=False))
                inside = (x for x in layers_of(inner) if x.weight in outer)
                yield from (replace(x, weight=outer[x.weight]).traced() for x in inside)
        elif isinstance(op, Conv) or (
            isinstance(op, (Linear, Matmul, Embedding)) and op.inputs[1].ndim == 2
        ):
            yield Layer(op, op.inputs[1], isinstance(op, Matmul)).traced()


def rewrite_layers(
    source: Block,
    values: Values,
    is_chosen: Callable[[OperatorWithKernel], bool],
    rule: LayerRule,
    extra: Sequence[Variable] = (),
) -> None:
    """Fill the current block. Blocks around chosen ops capture the `extra` variables too."""

    def holds_chosen(op: OperatorWithKernel) -> bool:
        inner = (x for block in op.blocks() for x in block.ops)
        return isinstance(op, ControlFlowOp) and any(is_chosen(x) or holds_chosen(x) for x in inner)

    def nested(inner: Block) -> Block:
        block, own = empty_like(inner, ids=current_block().ids)
        captured = [block.add_input(x.name, x.type) for x in extra]
        with building_with(block=block):
            rewrite_layers(inner, own, is_chosen, rule, captured)
        block.outputs = [own[x] for x in inner.outputs]
        return block

    def each(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if holds_chosen(op):
            return rebuild_op(op.with_blocks(nested), [*inputs, *extra])
        return rule(op, inputs, extra) if is_chosen(op) else None

    match = functools.partial(_match_inner_values, values=values)
    rewrite_and_derive(source, source.ops, values, each, after_deriving=match)


def _match_inner_values(gradients: Sequence[Variable], values: Values) -> None:
    """Pair the terms that old and new gradients are sums of. A sparse update reads those."""
    pending = list(gradients)
    while pending:
        x = pending.pop()
        old, new = x.op, values[x].op
        if old and old.linear_inputs and new and new.type == old.type:
            for before, after in zip(old.inputs, new.inputs, strict=True):
                if before not in values and before.type == after.type:
                    values[before] = after
                    pending.append(before)
