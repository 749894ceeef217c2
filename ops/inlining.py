"""Copying the ops of one block into the current one, to build a new body out of an old one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..framework.block import Block, needed_ops
from ..framework.composite import CompositeOp
from ..framework.context import building, current_block
from ..framework.operator import OperatorWithKernel
from ..framework.variable import Variable
from .creation import Identity, stop_gradient
from .views import Reshape


def inline(block: Block, inputs: Sequence[Variable]) -> list[Variable]:
    """Like `replay`, but in the plainest ops that have the same gradients.

    Composites without a rule of their own are opened, and ops that change nothing are left out.
    """
    values: dict[Variable, Variable] = {}

    def define(olds: Sequence[Variable], news: Sequence[Variable]) -> None:
        for old, new in zip(olds, news, strict=True):
            lost = old.stop_gradient and not new.stop_gradient
            values[old] = stop_gradient(new) if lost else new

    define(block.inputs, inputs)
    for op in needed_ops(block.ops, block.outputs):
        arguments = [values[x] for x in op.inputs]
        if isinstance(op, CompositeOp) and not _has_rule(op):
            define(op.outputs, inline(op.body, arguments))
        elif type(op) in (Identity, Reshape) and op.inputs[0].type == op.outputs[0].type:
            define(op.outputs, arguments)
        else:
            define(op.outputs, copy_op(op, arguments))
    return [values[x] for x in block.outputs]


def _has_rule(op: CompositeOp) -> bool:
    return hasattr(op, "grad") or type(op).backward is not CompositeOp.backward


def copy_op(op: OperatorWithKernel, inputs: Sequence[Variable]) -> tuple[Variable, ...]:
    return op.copy_to(current_block(), inputs, renamed=True, role=building.role).outputs


def compute(
    ops: Sequence[OperatorWithKernel],
    given: Mapping[Variable, Variable],
    outputs: Sequence[Variable],
) -> list[Variable]:
    """Copies of `outputs`, made by those of `ops` that lie between them and the `given` values."""
    live, symbols, kept = set(outputs).difference(given), set[str](), []
    for op in reversed(ops):
        if not live.isdisjoint(op.outputs) or op.binds in symbols:
            kept.append(op)
            live.update(x for x in op.inputs if x not in given)
            symbols.discard(op.binds or "")
            symbols.update(op.symbols)
    values = dict(given)
    for op in reversed(kept):
        for old, new in zip(op.outputs, copy_op(op, [values[x] for x in op.inputs]), strict=True):
            values.setdefault(old, new)
    return [values[x] for x in outputs]
