"""Choosing a branch of each fork: an `If` whose branches give different ranks.

PyTorch exports `squeeze(axis)` of a dynamic axis as one. A program's ranks are fixed, so only one
branch is built. The model is imported with the lower rank first, and again with other choices
until all of its nodes can be built and its outputs have their declared ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from ....framework.errors import FileError

T = TypeVar("T")

_MOST_ATTEMPTS = 100


@dataclass
class Attempt:
    """One import of a model, and how far it came."""

    higher: frozenset[Hashable] = frozenset()  # the forks that take the higher rank
    forks: list[Hashable] = field(default_factory=list)  # all that it met
    nodes: int = 0  # that were built
    misfit: int = 0  # by how many axes the outputs differ from their declarations

    def takes_higher(self, fork: Hashable) -> bool:
        self.forks.append(fork)
        return fork in self.higher


def best_of(build: Callable[[Attempt], T]) -> T:
    """What fits best. The attempt that came furthest is varied first, at its last fork first."""
    waiting, seen = [((0, 0), Attempt())], set()
    errors: list[FileError] = []
    best: tuple[int, T] | None = None
    for _ in range(_MOST_ATTEMPTS):
        _, attempt = waiting.pop()
        try:
            built = build(attempt)
        except FileError as error:
            errors = errors or [error]
            progress = (0, attempt.nodes)
        else:
            if not attempt.misfit:
                return built
            if best is None or attempt.misfit < best[0]:
                best = attempt.misfit, built
            progress = (1, -attempt.misfit)
        variants = dict.fromkeys(attempt.higher | {fork} for fork in attempt.forks)
        seen.add(attempt.higher)
        # Of attempts that came equally far, the earlier has fewer changes, and is varied first.
        waiting[:0] = [(progress, Attempt(higher)) for higher in variants if higher not in seen]
        seen.update(variants)
        waiting.sort(key=lambda entry: entry[0])
        if not waiting:
            break
    if best is None:
        raise errors[0]
    return best[1]
