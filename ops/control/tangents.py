"""Forward mode through blocks: each value that changes is followed by its tangent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

from ...framework import Block, OperatorWithKernel, Variable
from ...framework.autodiff.forward import Tangents, push_through_block
from ...framework.block import trace
from ...framework.context import current_block
from ..tensor.creation import zeros_like
from .residuals import described

T = TypeVar("T")


def _joined(values: Sequence[T], tangents: Sequence[T], has_one: Sequence[bool]) -> list[T]:
    triples = zip(values, tangents, has_one, strict=True)
    return [x for value, tangent, has in triples for x in (value, tangent)[: 1 + has]]


def _filled(values: Sequence[Variable], tangents: Tangents, has: Sequence[bool]) -> list[Variable]:
    triples = zip(values, tangents, has, strict=True)
    return _joined(
        values, [(zeros_like(x) if h else x) if t is None else t for x, t, h in triples], has
    )


def _parted(joined: Iterable[Variable], has_one: Sequence[bool]) -> tuple[list[Variable], Tangents]:
    rest = iter(joined)
    pairs = [(next(rest), next(rest) if has else None) for has in has_one]
    return [x for x, _ in pairs], [t for _, t in pairs]


def with_tangents(block: Block, takes: Sequence[bool], gives: Sequence[bool]) -> Block:
    """A block that also takes and gives the tangents of the marked inputs and outputs."""

    def build(*values: Variable) -> list[Variable]:
        return _filled(*push_through_block(block, *_parted(values, takes), gives), gives)

    inputs = described(block.inputs)
    result = trace(build, _joined(inputs, inputs, takes), current_block().ids)
    result.keep_only(result.outputs)
    return result


def pushed_by(
    op: OperatorWithKernel, tangents: Tangents, takes: Sequence[bool], gives: Sequence[bool]
) -> Tangents:
    """Build an op that has got such blocks, on its old inputs, and give its outputs' tangents."""
    return _parted(op(*_filled(op.inputs, tangents, takes)), gives)[1]
