"""Runs that all ranks of a job make together: all of them apply their updates, or none does."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...framework import OperatorWithKernel
from ...framework.liveness import needed_ops
from ...framework.runtime.scope import Scope
from ...framework.types.dtypes import Array
from ..plan import Plan
from .parallel import ParallelProgram
from .ranks import Unexplained, ranks


def _collectives(ops: Iterable[OperatorWithKernel]) -> Iterator[OperatorWithKernel]:
    for op in ops:
        yield from [op] if op.communicates else []
        for block in op.blocks():
            yield from _collectives(needed_ops(block.ops, block.outputs))


class JointPlan:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.revision, self.state_names = plan, plan.revision, plan.state_names
        self.feedable, self.defaults = plan.feedable, plan.defaults
        self.with_defaults, self._ranks = plan.with_defaults, ranks()
        listed = [
            (op.type, op.attributes, op.outputs[0] if op.alike else op.outputs[0].type)
            for op in _collectives(plan.ops)
        ]
        checksum = zlib.crc32(repr(listed).encode(errors="replace"))
        self.description = f"{len(listed)} collectives (checksum {checksum:08x})"

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        plan, together = self.plan, self._ranks.together
        try:
            with together():
                if isinstance(plan.program, ParallelProgram):
                    feed = plan.program.begin(self.description, plan.fetches, feed, scope)
                else:
                    self._ranks.meet(f"a run with {self.description}")
                results = plan.run(feed, scope)
                if not plan.communicates:  # Any other meets before it writes.
                    plan.agree()
                return results
        except Unexplained:
            pass
        with together():
            plan.explain_failure(feed, scope)
