"""Replaces the pieces that a pattern has matched, and the pieces of their gradient."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ....framework import Block, CompositeOp, OperatorWithKernel, Variable
from ....framework.autodiff.backward import backpropagate
from ....framework.context import Role, building_with
from ....framework.errors import ShapeError
from ....framework.liveness import all_ops, needed_ops
from ....framework.rewrite import close, empty_like, replay_ops, rewrite, rewrite_ops
from ....framework.runtime.kernels import user_kernels
from ...target import Target
from ..merging import ValueNumbers
from ..selection import has_kernel
from .attention import match_attention
from .patterns import Match, match_gelu, match_norm

PATTERNS = (match_attention, match_norm, match_gelu)


@dataclass(frozen=True)
class _Replacement:
    """`ops` make `result` of the `given` variables."""

    ops: Sequence[OperatorWithKernel]
    given: Sequence[Variable]
    result: Variable


@dataclass(frozen=True)
class _Candidate:
    output: Variable
    match: Match
    pieces: Sequence[OperatorWithKernel]
    replacements: dict[Variable, _Replacement]  # of the output, and of gradients


def raise_pieces(source: Block, target: Target) -> Block:
    if not _has_matches(source):
        return source
    # What might replace a match is tried out at the end of a copy of the graph.
    draft = rewrite(source, nested=lambda block: raise_pieces(block, target))
    ops = list(draft.ops)
    with building_with(block=draft, location=None):
        candidates = [x for y, match in _matches(ops) if (x := _tried(draft, y, match, target))]
        _add_gradients(draft, ops, [x for x in candidates if x.match.assumes])
    replaced = {old: new for x in candidates for old, new in x.replacements.items()}
    given = (x for new in replaced.values() for x in new.given)
    live = set(needed_ops(ops, [*draft.outputs, *given], replaced))
    chosen = {
        old: new
        for x in candidates
        if x.match.core.op not in live
        for old, new in x.replacements.items()
    }
    block, values = empty_like(draft)

    def rule(op: OperatorWithKernel, inputs: list[Variable]) -> Sequence[Variable] | None:
        if not (new := chosen.get(op.outputs[0]) if len(op.outputs) == 1 else None):
            return None
        return replay_ops(new.ops, {x: values[x] for x in new.given}, [new.result])

    rewrite_ops(block, ops, values, rule)
    return close(block, [values[x] for x in draft.outputs])


def _matches(ops: Sequence[OperatorWithKernel]) -> Iterator[tuple[Variable, Match]]:
    for y in (op.outputs[0] for op in ops if len(op.inputs) == 2 and len(op.outputs) == 1):
        yield from ((y, match) for pattern in PATTERNS if (match := pattern(y)))


def _has_matches(block: Block) -> bool:
    inner = (x for op in block.ops if not isinstance(op, CompositeOp) for x in op.blocks())
    return any(_matches(block.ops)) or any(map(_has_matches, inner))


def _tried(draft: Block, y: Variable, match: Match, target: Target) -> _Candidate | None:
    pieces, start = _leading_to(y, match.leaves), len(draft.ops)
    if any(map(user_kernels, all_ops(pieces))):
        return None
    try:
        result = match.build()
    except ShapeError:  # The pieces broadcast in a way that the op does not.
        return None
    whole = draft.ops[start:]
    if match.assumes and not (target.retries and any(has_kernel(op, target) for op in whole)):
        return None
    return _Candidate(y, match, pieces, {y: _Replacement(whole, match.leaves, result)})


def _add_gradients(
    draft: Block, ops: Sequence[OperatorWithKernel], candidates: Sequence[_Candidate]
) -> None:
    """A gradient of the pieces is known by its value number, once they are differentiated again."""
    readers: dict[Variable, list[OperatorWithKernel]] = defaultdict(list)
    for op in ops:
        for x in op.inputs:
            readers[x].append(op)
    trials = [
        (x, g, backpropagate(x.pieces, [x.output], [g], x.match.leaves))
        for x in candidates
        for g in _cotangents(x.output, readers)
    ]
    if not trials:
        return
    numbers, present = ValueNumbers().of_block(draft), defaultdict(list)
    for x in (x for op in ops for x in op.outputs):
        present[numbers[x]].append(x)
    for candidate, g, gradients in trials:
        pairs = zip(candidate.match.leaves, gradients, strict=True)
        olds = {x: present[numbers[y]] for x, y in pairs if y is not None and present[numbers[y]]}
        whole, start = candidate.replacements[candidate.output], len(draft.ops)
        news = backpropagate(whole.ops, [whole.result], [g], list(olds))
        steps, given = [*whole.ops, *draft.ops[start:]], [*whole.given, g]
        for equals, new in zip(olds.values(), news, strict=True):
            if new is not None:
                candidate.replacements.update(
                    dict.fromkeys(equals, _Replacement(steps, given, new))
                )


def _leading_to(y: Variable, leaves: Sequence[Variable]) -> list[OperatorWithKernel]:
    if y.op is None or any(y is x for x in leaves):
        return []
    return list(dict.fromkeys([*(op for x in y.op.inputs for op in _leading_to(x, leaves)), y.op]))


def _cotangents(y: Variable, readers: dict[Variable, list[OperatorWithKernel]]) -> list[Variable]:
    """What the cotangent of the product `y` may be: its gradient multiplies that by its inputs."""
    assert y.op is not None
    waiting, found = list(y.op.inputs), dict[Variable, None]()
    while waiting:
        for op in (op for op in readers[waiting.pop()] if op.role is Role.BACKWARD):
            waiting += op.outputs if op.is_view else ()
            for g in op.inputs if op.is_product else ():
                found[g] = None
                while g.op and g.op.is_view:
                    found[g := g.op.inputs[0]] = None
    return [g for g in found if g.type == y.type]
