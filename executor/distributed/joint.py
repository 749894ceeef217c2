"""Runs that all ranks of a job make together: all of them apply their updates, or none does."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...framework import OperatorWithKernel, Variable
from ...framework.liveness import needed_ops
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import Array
from ..plan import Plan
from .meetings import Unexplained
from .parallel import ParallelProgram
from .ranks import ranks


def _collectives(ops: Iterable[OperatorWithKernel]) -> Iterator[OperatorWithKernel]:
    for op in ops:
        yield from [op] if op.communicates else []
        for block in op.blocks():
            yield from _collectives(needed_ops(block.ops, block.outputs))


class JointPlan:
    """A plan with collectives that its user has built."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.revision, self.state_names = plan, plan.revision, plan.state_names
        self.feedable, self.defaults = plan.feedable, plan.defaults
        self.with_defaults, self.rest, self._ranks = plan.with_defaults, plan.rest, ranks()
        self._what = self._described()

    def _described(self) -> str:
        listed = [
            (op.type, op.attributes, op.outputs[0].type) for op in _collectives(self.plan.ops)
        ]
        checksum = zlib.crc32(repr(listed).encode(errors="replace"))
        return f"a run with {len(listed)} collectives (checksum {checksum:08x})"

    def _begin(self, feed: Mapping[Any, Any], scope: Scope) -> Mapping[Any, Any]:
        """Meet the other ranks, and give the feed to run on."""
        self._ranks.meet(self._what)
        return feed

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        plan, together = self.plan, self._ranks.together
        try:
            with together():
                results = plan.run(feed := self._begin(feed, scope), scope)
                if not plan.communicates:  # Any other meets before it writes.
                    plan.agree()
                return results
        except Unexplained:
            pass
        with together():
            plan.explain_failure(feed, scope)


class ParallelPlan(JointPlan):
    """The plan of this rank's part of a parallel program."""

    def __init__(self, plan: Plan, program: ParallelProgram, fetches: Sequence[Variable]) -> None:
        self._program, self._fetches = program, fetches
        super().__init__(plan)
        self.revision = program.revision
        self.feedable = frozenset(x.name for x in program.states() if x.feedable)
        # Every rank is fed the defaults, even one whose stage does not read them.
        whole = Plan(program, fetches, plan.fed)
        self.defaults, self.with_defaults = whole.defaults, whole.with_defaults

    def _described(self) -> str:
        names = ", ".join(x.name for x in self._fetches) or "nothing"
        return f"a run of {self._program.describe()} that fetches {names}"

    def _begin(self, feed: Mapping[Any, Any], scope: Scope) -> Mapping[Any, Any]:
        program, part = self._program, self.plan.program
        feed = program.begin(self._what, feed, scope)
        part.seed, part.runs = program.seed, program.runs
        return feed

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        results = super().run(feed, scope)
        self._program.runs = self.plan.program.runs
        return results
