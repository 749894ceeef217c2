"""What the compiled plans of all devices share: compiling, and what follows a failed run."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..compiler.ir.loops import Buffer, Kind, LoopProgram, Step
from ..compiler.ir.sizes import Classes, assuming
from ..compiler.passes.raising.attention import is_assumption
from ..compiler.passes.selection import Decision, Selected
from ..compiler.pipeline import optimize, to_loops
from ..compiler.schedule.fusion import Unit
from ..compiler.target import Claim, Target
from ..framework import Block, OperatorWithKernel, Program, Variable
from ..framework.context import without_collector
from ..framework.errors import RunError
from ..framework.liveness import all_ops, needed_ops
from ..framework.rewrite import prune
from ..framework.runtime.scope import Scope
from ..framework.types.dims import symbols_of
from ..framework.types.dtypes import Array
from .distributed.meetings import Unexplained
from .execution import Condition, Observer
from .memory import fitted
from .plan import Plan

_compile_lock = threading.RLock()
os.register_at_fork(  # Else a child could inherit the lock from a thread that it does not have.
    before=_compile_lock.acquire,
    after_in_parent=_compile_lock.release,
    after_in_child=_compile_lock.release,
)


@contextmanager
def compiling(classes: Classes = ()) -> Iterator[None]:
    """One plan at a time."""
    with _compile_lock, without_collector(), assuming(classes):
        yield


def optimized_graph(plan: Plan, target: Target, decisions: list[Decision] | None = None) -> Block:
    graph = prune(plan.program.global_block(), [*plan.inputs, *plan.states], plan.fetches)
    fixed = [x for x in graph.inputs[len(plan.inputs) :] if x.name not in plan.written]
    # One rank could not run again while the others go on.
    return optimize(
        graph, target.without_retries() if plan.communicates else target, fixed, decisions
    )


def loop_program(
    plan: Plan, graph: Block, target: Target, made_of: dict[Step, Unit] | None = None
) -> LoopProgram:
    kinds = [Kind.INPUT] * len(plan.inputs) + [Kind.STATE] * len(plan.states)
    return to_loops(graph, kinds, target, made_of)


def _late_checks(ops: Sequence[OperatorWithKernel]) -> dict[str, list[OperatorWithKernel]]:
    """For each dim that the run binds, the ops around its binding that have conditions on it.

    Those in a branch are left out, since a `cond` tests the conditions of the one that it takes.
    """
    found: dict[str, list[OperatorWithKernel]] = {op.binds: [] for op in ops if op.binds}
    for block in (block for op in ops for block in op.blocks()):
        for name, inner in _late_checks(needed_ops(block.ops, block.outputs)).items():
            found.setdefault(name, []).extend(inner)
    for op in ops:
        for name in found.keys() & {name for r in op.requirements for name in r.symbols}:
            found[name].append(op)
    return found


@dataclass(frozen=True)
class Compiled:
    """What the passes make of a plan."""

    loops: LoopProgram
    claims: tuple[Claim, ...]
    retries: bool  # whether it relies on a check that a run may fail and yet be right


class CompiledPlan(Plan):
    """A plan whose ops have become the loop IR. A subclass turns that into a device's code."""

    def __init__(
        self,
        program: Program,
        fetches: Sequence[Variable],
        target: Target,
        fed: frozenset[str] = frozenset(),
    ) -> None:
        super().__init__(program, fetches, fed)
        self.target = target
        self._late_checks = (
            _late_checks(self.ops) if any(x.binds for x in all_ops(self.ops)) else {}
        )
        with compiling(target.sizes):
            compiled = self.compile()
        self.loops, self.claims, self.retries = compiled.loops, compiled.claims, compiled.retries
        self.buffers: dict[Variable, Buffer] = dict(
            zip([*self.inputs, *self.states], self.loops.inputs, strict=True)
        )
        self._late = frozenset(self._late_checks)
        for x in program.inputs() if self._late else ():
            for name in symbols_of(x.shape) & self._late:
                raise RunError(f"the dim {name} has its size from {x}, so no op may bind it")
        self.observer: Observer | None = None

    @property
    def conditions(self) -> list[Condition]:
        """Those on sizes that are tested before a run, or when it binds a dim."""
        found = [Condition(op, x) for op in self._conditional for x in op.requirements]
        for name, ops in self._late_checks.items():
            found += [Condition(op, x) for op in ops for x in op.requirements if name in x.symbols]
        return list(dict.fromkeys(found))

    def compile(self) -> Compiled:
        graph = optimized_graph(self, self.target)
        gc.collect(0)  # The passes have left a graph each, whose memory the loops can now use.
        chosen = (op.candidate for op in all_ops(graph.ops) if isinstance(op, Selected))
        claims = tuple(dict.fromkeys(x for x in chosen if isinstance(x, Claim)))
        retries = any(x.retries for x in claims) or any(map(is_assumption, all_ops(graph.ops)))
        loops, budget = loop_program(self, graph, self.target), self.target.budget
        return Compiled(fitted(loops, budget) if budget else loops, claims, retries)

    def arena_bytes(self, sizes: Mapping[str, int]) -> int:
        """What a run with these sizes takes for its temporaries, but for dims that it binds."""
        raise NotImplementedError

    def for_target(self, target: Target) -> CompiledPlan:
        """A plan like this one, compiled anew."""
        raise NotImplementedError

    @cached_property
    def _without_retries(self) -> CompiledPlan:
        return self.for_target(self.target.without_retries())

    def _after_failure(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        """A check has failed, and nothing is written. Run again if a shortcut may be the cause.

        A tuned kernel may refuse values that the op allows, as Winograd's does an infinity.
        """
        if self.retries:
            return self._without_retries.run(feed, scope)
        if self.communicates:
            raise Unexplained
        self.explain_failure(feed, scope)
