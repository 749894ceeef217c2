"""What a plan computes from the state that it never updates, kept until that state changes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping

from ....compiler.ir.loops import Buffer
from ....framework import State
from ....framework.runtime.scope import Scope
from ....framework.types.dtypes import UINT8
from ...arena import aligned
from ...schedule import bytes_of
from .workspace import Workspace, allocate, lay_out


class SetupResults:
    """The results of a plan's setup, for one scope. All threads that run the plan share them."""

    def __init__(self, workspace: Workspace, sources: Mapping[State, Buffer], scope: Scope) -> None:
        setup = workspace.assembly
        sizes = bytes_of(setup.program.kept, {})
        # In one piece they get huge pages, through which weights stream much faster.
        *starts, total = itertools.accumulate(map(aligned, sizes.values()), initial=0)
        memory = allocate((total,), UINT8)
        self.arrays = {
            buffer: memory[start : start + size].view(buffer.dtype)
            for (buffer, size), start in zip(sizes.items(), starts, strict=True)
        }
        workspace.use(lay_out(setup, {}, workspace.threads))
        states = {buffer: scope.storage(state) for state, buffer in sources.items()}
        for buffer, array in (self.arrays | states).items():
            workspace.attach(buffer, array)
        self._workspace = workspace
        self._names = frozenset(state.name for state in sources)
        self._lock = threading.Lock()
        self.version: int | None = None  # of the scope, when they were last known to be right

    def refresh(self, scope: Scope) -> None:
        with self._lock:
            version = scope.version
            if self.version is None or scope.changed_since(self.version, self._names):
                self._workspace.run()
            self.version = version
