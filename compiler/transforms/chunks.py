"""Gives a program's scans `recompute=True` after their gradients have been derived."""

from __future__ import annotations

from collections.abc import Sequence

from ...framework import OperatorWithKernel, Program, Variable
from ...framework.clone import empty_clone, join_family
from ...framework.context import Role, building_with
from ...framework.liveness import all_ops
from ...ops.control.loops import Scan
from ...ops.control.recompute import in_chunks
from .layers import rewrite_layers


def with_scans_in_chunks(
    program: Program, ops: Sequence[OperatorWithKernel], fetches: Sequence[Variable]
) -> Program | None:
    """A clone in which the scans among `ops` are in chunks, or None if that would save nothing."""
    scans = {op for op in ops if isinstance(op, Scan) and op.role is Role.FORWARD and op.span == 0}
    has_gradient = any(isinstance(op, Scan) and op.role is Role.BACKWARD for op in all_ops(ops))
    if not (scans and has_gradient) or program.is_part:
        return None
    clone, values = empty_clone(program)
    block = clone.global_block()
    block.counters = dict(block.counters)
    with building_with(block=block):
        rewrite_layers(
            program.global_block(),
            values,
            scans.__contains__,
            lambda op, inputs, _: in_chunks(op, inputs),  # pyright: ignore[reportArgumentType]
        )
    join_family(program, clone)
    return clone if all(x in values for x in fetches) else None
