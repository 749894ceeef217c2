"""What plans compute from the state that they never update, kept until that state changes.

A result is known by its *recipe*: a digest of the kernels that make it, and of all that they read.
So the plans of a scope share a packed weight, whatever they fetch and whatever their sizes.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from ....compiler.ir.loops import Buffer, Kind
from ....framework import State
from ....framework.runtime.scope import Scope
from ....framework.types.dtypes import UINT8, Array
from ...arena import aligned
from ...schedule import bytes_of
from ..codegen.assembler import Assembly
from .workspace import Workspace, allocate


@dataclass(eq=False)
class _Prepared:
    array: Array
    names: frozenset[str]  # of the state that it is made of
    version: int | None = None  # of the scope, when it was made


@dataclass(frozen=True)
class _Recipe:
    digest: bytes
    names: frozenset[str] = frozenset()


def recipes_of(setup: Assembly) -> dict[Buffer, _Recipe]:
    found: dict[Buffer, _Recipe] = {}

    def recipe_of(key: Hashable) -> _Recipe:
        if not isinstance(key, Buffer):
            return _Recipe(repr(key).encode())
        if key.kind is Kind.STATE:
            return _Recipe(repr(key.name).encode(), frozenset([key.name]))
        return found.get(key) or _Recipe(b"" if key.array is None else key.array.tobytes())

    for source in setup.sources.values():
        parts = [*map(recipe_of, (source.chunks, *source.arguments))]
        digest = hashlib.sha256(f"{source.text}{[part.digest for part in parts]}".encode()).digest()
        names = frozenset().union(*(part.names for part in parts))
        found.update(
            (x, _Recipe(b"%b%d" % (digest, at), names)) for at, x in enumerate(source.written)
        )
    return found


class SetupResults:
    """The results of a plan's setup, for one scope. All threads that run the plan share them."""

    def __init__(
        self,
        setup: Assembly,
        new_workspace: Callable[[], Workspace],
        states: Mapping[Buffer, State],
        scope: Scope,
    ) -> None:
        self._setup, self._new_workspace, self._states = setup, new_workspace, states
        self.version: int | None = None  # of the scope, when they were last known to be right
        recipes, sizes = recipes_of(setup), bytes_of(setup.program.kept, setup.with_derived({}))
        for state in states.values():
            scope.declare(state)
        with scope.preparing:
            known = dict(scope.prepared)
            missing = [x for x in sizes if recipes[x].digest not in known]
            # In one piece they get huge pages, through which weights stream much faster.
            *starts, total = itertools.accumulate((aligned(sizes[x]) for x in missing), initial=0)
            memory = allocate((total,), UINT8)
            for x, start in zip(missing, starts, strict=True):
                array = memory[start:][: sizes[x]].view(x.dtype)
                known[recipes[x].digest] = _Prepared(array, recipes[x].names)
            self._results: dict[Buffer, _Prepared] = {x: known[recipes[x].digest] for x in sizes}
            scope.prepared.update(known)

    @property
    def arrays(self) -> dict[Buffer, Array]:
        return {buffer: result.array for buffer, result in self._results.items()}

    def refresh(self, scope: Scope) -> None:
        with scope.preparing:
            version = scope.version
            changed = functools.cache(scope.changed_since)
            stale = {
                buffer
                for buffer, x in self._results.items()
                if x.version is None or not changed(x.version).isdisjoint(x.names)
            }
            if stale:
                self._run(stale, scope)
            for result in self._results.values():
                result.version = version
            self.version = version

    def _steps_for(self, stale: set[Buffer]) -> list[int]:
        """All that write those, or any other temporary which such a step uses."""
        needed, sources, count = set(stale), self._setup.sources, 0
        while count < len(needed):
            count = len(needed)
            for source in reversed(sources.values()):
                if needed.intersection(source.written):
                    needed.update(x for x in source.used if x.kind is Kind.TEMPORARY)
        return [at for at, source in sources.items() if needed.intersection(source.written)]

    def _run(self, stale: set[Buffer], scope: Scope) -> None:
        """A weight that is still in its file is held only by the steps that read it."""
        workspace, steps = self._new_workspace(), self._steps_for(stale)
        written = {x for at in steps for x in self._setup.sources[at].written}
        workspace.use({})
        for buffer, array in self.arrays.items():
            is_spare = (
                buffer in written and buffer not in stale
            )  # Another plan may be reading that result.
            workspace.attach(buffer, np.empty_like(array) if is_spare else array)
        for at in steps:
            read = [x for x in self._setup.buffers[at] if x in self._states]
            for buffer in read:
                workspace.attach(buffer, scope.peek(self._states[buffer]))
            workspace.advance(at, single=True)
            for buffer in read:
                workspace.detach(buffer)
