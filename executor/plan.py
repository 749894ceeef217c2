"""Plans. A plan is all that can be worked out once for a program and a list of fetches.

The base class finds the ops, inputs and state that are needed, and checks feeds. It runs those ops
one by one on their reference kernels, which is what `Executor(compile=False)` does.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..framework import Data, Program, State, Variable
from ..framework.errors import FeedError, RunError
from ..framework.liveness import free_symbols, needed_ops
from ..framework.operator import communicates
from ..framework.runtime.allocation import require_memory
from ..framework.runtime.interpreter import Run, check_requirements
from ..framework.runtime.random import run_key
from ..framework.runtime.scope import Scope
from ..framework.types.dims import evaluate, symbol, symbols_of
from ..framework.types.dtypes import Array
from .distributed.ranks import RunOnRanks, ranks
from .feeds import as_fetch_list, bind_dims, checked_feeds, fed_names, require_feeds


class Plan:
    """`fed` names the state for which a feed stands in. To the plan, that is one more input."""

    def __init__(
        self, program: Program, fetches: Sequence[Variable], fed: frozenset[str] = frozenset()
    ) -> None:
        self.program, self.fetches, self.fed = program, list(fetches), fed
        self.ops = needed_ops(program.global_block().ops, fetches)
        read = dict.fromkeys([*(x for op in self.ops for x in op.inputs), *fetches])
        self.inputs = [x for x in read if isinstance(x, Data) or x.name in fed]
        self.states = [x for x in read if isinstance(x, State) and x.name not in fed]
        self.state_names = frozenset(x.name for x in self.states)
        self.written = frozenset(op.inputs[0].name for op in self.ops if op.writes_state)
        for name in sorted(fed & self.written):
            raise FeedError(f"{name} cannot be fed to a run that updates it; run a test clone")
        self.updates = bool(self.written)
        # Filling a cache is no step of training, and must not shift that training's draws.
        self.is_step = any(x.name in self.written and not x.update_in_test for x in self.states)
        self.is_step |= program.takes_steps
        self.communicates = any(map(communicates, self.ops))
        self.revision = program.global_block().revision
        self.symbols = free_symbols(self.ops)
        self._conditional = [op for op in self.ops if op.requirements]
        self.feedable = frozenset(x.name for x in program.states() if x.feedable)
        self.defaults = {
            x.name: x.default
            for x in program.inputs()
            if x.default is not None and (x in read or self.symbols & symbols_of(x.shape))
        }

    @classmethod
    def for_run(cls, program: Program, feed: Mapping[Any, Any], fetch_list: object) -> Plan:
        """The plan for these arguments of `Executor.run`."""
        fed = frozenset(x.name for x in program.states() if x.feedable) & fed_names(feed)
        return cls(program, [program.var(x) for x in as_fetch_list(fetch_list)], fed)

    def with_defaults(self, feed: Mapping[Any, Any]) -> dict[Any, Any]:
        given = fed_names(feed)
        return {**feed, **{name: x for name, x in self.defaults.items() if name not in given}}

    def bind(self, feed: Mapping[Any, Any]) -> tuple[dict[Variable, Array], dict[str, int]]:
        """The feeds as declared, and the sizes that they give the named dims."""
        arrays = checked_feeds(self.program, self.with_defaults(feed))
        require_feeds(self.inputs, arrays, self.fetches)
        sizes = bind_dims(arrays)
        for name in self.symbols - sizes.keys():
            evaluate(symbol(name), sizes)
        return arrays, sizes

    def check(self, feed: Mapping[Any, Any]) -> tuple[dict[Variable, Array], dict[str, int]]:
        """Like `bind`, but it refuses sizes that an op cannot take."""
        arrays, sizes = self.bind(feed)
        check_requirements(self._conditional, sizes)
        return arrays, sizes

    def variant_for(self, feed: Mapping[Any, Any]) -> Plan:
        """The plan that runs such feeds. See `Variants`."""
        return self

    def rest(self) -> None:
        """Give back the host's memory that only a run needs."""

    def key(self, scope: Scope) -> int:
        return run_key(self.program.seed, scope.step if self.is_step else self.program.runs)

    def interpret(self, feed: Mapping[Any, Any], scope: Scope) -> tuple[list[Array], Run]:
        """The fetches, and the run with the writes that it has not applied."""
        values, sizes = self.check(feed)
        require_memory(scope.bytes_to_initialize(self.states), "the program's state")
        values.update((state, scope.storage(state)) for state in self.states)
        run = RunOnRanks(self.key(scope), sizes)
        results = run.evaluate(self.ops, values, self.fetches)
        require_memory(sum(x.nbytes for x in results), "a copy of the fetches")
        results = [np.array(x, order="C") for x in results]
        if self.communicates:
            self.agree()
        return results, run

    def agree(self) -> None:
        """Go on only if the run has succeeded on every rank."""
        ranks().meet("the end of a run")

    def explain_failure(self, feed: Mapping[Any, Any], scope: Scope) -> NoReturn:
        """Kernels only raise a flag. Nothing was written, so the reference kernels can say why."""
        self.interpret(feed, scope)
        raise RunError(
            "a check failed in compiled code but not on the reference kernels: "
            "a value lies within rounding of what an op refuses, such as an index cast from a float"
        )

    def run(self, feed: Mapping[Any, Any], scope: Scope) -> list[Array]:
        results, run = self.interpret(feed, scope)
        scope.recall(self.states, self.updates)
        if not self.is_step:
            self.count_run(scope)
        targets = [*map(scope.storage, run.writes), scope.step_storage]  # pyright: ignore[reportArgumentType]
        values = [*run.writes.values(), scope.step + self.is_step]
        try:  # No line of Python runs between the writes, so no interrupt can come there.
            list(map(np.ndarray.__setitem__, targets, itertools.repeat(...), values))
        finally:
            if self.updates:
                scope.note_change(self.written)
        return results

    def count_run(self, scope: Scope) -> None:
        if self.is_step:
            scope.step += 1
        else:
            self.program.runs += 1
