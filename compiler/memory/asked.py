"""Carries out `recompute`: drops what each of its calls has made for nothing but the gradient.

Calls nest, so the outermost ones are treated first. The calls inside one then appear twice, in the
original and in its repeat, and each of the two drops its own values in the next round.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from ...framework.context import OF_GRADIENT, Role
from ..ir.loops import Buffer, Control, Step
from ..ir.renaming import written_by
from ..schedule.fusion import Unit, effects
from .repeats import Repeats


@dataclass(frozen=True)
class _Part:
    """One of the nodes that were fused into a step, as the op whose result it stores."""

    calls: tuple[Hashable, ...]  # those that are yet to be treated
    is_gradient: bool
    reads: Sequence[Buffer]

    @property
    def call(self) -> Hashable:
        return self.calls[0] if self.calls else None

    def within_call(self, copies: Mapping[Buffer, Buffer], is_repeat: bool) -> _Part:
        """The part for the next round."""
        reads = [copies.get(x, x) for x in self.reads]
        calls = tuple((self.call, is_repeat, x) for x in self.calls[1:])
        return _Part(calls, self.is_gradient and not self.calls, reads)


def _parts(unit: Unit) -> list[_Part]:
    found = []
    for node in unit.nodes:
        op = node.origins[-1] if node.origins else None
        calls = op.recomputed_in if op and op.role is not Role.UPDATE else ()
        own = tuple(itertools.takewhile(OF_GRADIENT.__ne__, calls))
        found.append(_Part(own, bool(op and op.role is Role.BACKWARD), effects(node)[0]))
    return found


def as_asked(
    steps: Sequence[Step],
    units: dict[Step, Unit],
    pinned: Collection[Buffer],
    outer: Set[Buffer] = frozenset(),
) -> tuple[Step, ...]:
    """The steps with their repeats. `units` has what each was made of, and gets the new ones."""
    steps, before = list(steps), set(outer)
    for at, step in enumerate(steps):
        if isinstance(step, Control):
            steps[at] = _inside(step, units, pinned, before)
        before.update(written_by(step))
    parts = [_parts(units[step]) for step in steps]
    while any(part.calls for own in parts for part in own):
        repeats = Repeats(steps, pinned, outer)
        turns = list(repeats.steps_for(_dropped(repeats, parts)))
        units.update((step, units[steps[turn.step]]) for turn, _, step in turns)
        steps = [step for _, _, step in turns]
        parts = [
            [part.within_call(copies, turn.step < turn.before) for part in parts[turn.step]]
            for turn, copies, _ in turns
        ]
    return tuple(steps)


def _inside(
    step: Control, units: dict[Step, Unit], pinned: Collection[Buffer], outer: Set[Buffer]
) -> Step:
    """A block's results are not dropped, since copies that are of no call take them out."""
    first, second = (as_asked(part, units, pinned, outer) for part in (step.first, step.second))
    units[changed := replace(step, first=first, second=second)] = units[step]
    return changed


def _dropped(repeats: Repeats, parts: Sequence[Sequence[_Part]]) -> dict[Buffer, int]:
    """Steps that are repeated together may end one call and start the next.

    They count to the first. A convolution does that when it writes into the next one's padded
    input, whose border another step fills.
    """
    ends = {part.call: at for at, own in enumerate(parts) for part in own}

    def first_call(group: Sequence[int]) -> Hashable:
        held = (part.call for at in group for part in parts[at] if part.calls)
        return min(held, key=ends.__getitem__, default=None)

    calls = [first_call(repeats.groups[at]) for at in range(len(parts))]
    made = {x: calls[at] for at, group in repeats.groups.items() for x in repeats.made_by(group)}
    for call, own in zip(calls, parts, strict=True):
        for x in (x for part in own if part.calls or not part.is_gradient for x in part.reads):
            if made.get(x) != call:  # Other code goes on from it, so it is a result of its call.
                made.pop(x, None)
    return {x: ends[call] for x, call in made.items() if call is not None}
