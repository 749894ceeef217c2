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
from ...ops.neural.convolution import Conv, ConvOp, ConvTranspose
from ...ops.neural.embeddings import LookupOp
from ...ops.tensor.indexed import Gather
from ...ops.tensor.views import Slice, Transpose

# It gets an op, its new inputs, and the extra variables as its own block has them.
LayerRule = Callable[[OperatorWithKernel, list[Variable], Sequence[Variable]], Sequence[Variable]]


@dataclass(frozen=True)
class Layer:
    """A dense layer, a convolution or a lookup in a table."""

    op: OperatorWithKernel
    weight: Variable  # The op takes this, a part of it, or its transpose.
    turned: bool = False  # Its outputs lie along axis 1 of the weight, and not along axis 0.
    is_whole: bool = True
    position: int = 1  # among the op's inputs

    @property
    def is_narrow(self) -> bool:
        return isinstance(self.weight.op, Dequantize)

    @property
    def is_dense(self) -> bool:
        """Whether it multiplies the rows of its first input by the weight."""
        return isinstance(self.op, (Linear, Matmul)) and self.position == 1

    @property
    def name(self) -> str:
        """That of its weight, before that was quantized."""
        x = self.weight
        while self.is_narrow and x.op and x.op.inputs:
            x = x.op.inputs[0]
        return x.name.removesuffix(".codes")

    def traced(self) -> Layer:
        """With the matrix, stack of matrices or dequantized value of which its weight is a view."""
        op = self.weight.op
        if not (op and op.only_moves and len(op.inputs) == 1) or self.is_narrow:
            return self
        (x,), parts = op.inputs, [part for part in all_ops([op]) if not part.blocks()]
        turns = [part for part in parts if isinstance(part, Transpose) and part.perm == (1, 0)]
        keeps_all = _trims_padding(op) or all(
            part in turns or part.changes_nothing() for part in parts
        )
        turned = self.turned != (len(turns) % 2 == 1)
        found = replace(
            self, weight=x, turned=turned, is_whole=self.is_whole and keeps_all
        ).traced()
        is_stack = x.ndim > 2 and not turned and x.shape[-1] == self.weight.shape[-1]
        is_matrix = (x.ndim == 2 or is_stack) and not isinstance(self.op, ConvOp)
        return found if x.dtype == self.weight.dtype and (found.is_narrow or is_matrix) else self


def _trims_padding(op: OperatorWithKernel) -> bool:
    is_from_start = isinstance(op, Slice) and (op.axis, op.start, op.step) == (1, 0, 1)
    return is_from_start and isinstance(op.inputs[0].op, Dequantize)


def _candidates(op: OperatorWithKernel) -> Iterator[Layer]:
    if isinstance(op, (Linear, Matmul, Conv, ConvTranspose, LookupOp)):
        yield Layer(op, op.inputs[1], isinstance(op, (Matmul, ConvTranspose)))
    if isinstance(op, Matmul) or (isinstance(op, Gather) and op.whole and op.axis == 0):
        yield Layer(op, op.inputs[0], position=0)


def layers_of(block: Block) -> Iterator[Layer]:
    """Those of the forward pass. The weights are variables of `block`, and not always state."""
    for op in (op for op in block.ops if op.role is Role.FORWARD):
        yield from (
            x.traced() for x in _candidates(op) if x.weight.ndim == 2 or isinstance(op, ConvOp)
        )
        for inner in op.blocks() if isinstance(op, ControlFlowOp) else ():
            own = sum(getattr(op, count, 0) for count in ("carries", "sequences", "mapped"))
            captured = inner.inputs[own:]
            outer = dict(zip(captured, op.inputs[len(op.inputs) - len(captured) :], strict=True))
            inside = (x for x in layers_of(inner) if x.weight in outer)
            yield from (replace(x, weight=outer[x.weight]).traced() for x in inside)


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
