"""The executor: runs a program's updates and fetches on a place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..framework.dtypes import Array
from ..framework.errors import ArgumentError, DeviceError
from ..framework.place import CPUPlace, Place
from ..framework.program import Program
from ..framework.scope import Scope
from ..framework.shapes import as_int
from ..framework.variable import Variable
from .plan import Plan


class Executor:
    """Runs programs: as fused native kernels, or op by op on NumPy with `compile=False`.

    `threads` defaults to the cores that the process may use. Results do not depend on it.
    """

    def __init__(
        self, place: Place | None = None, compile: bool = True, threads: int | None = None
    ) -> None:
        self.place = CPUPlace() if place is None else place
        if not isinstance(self.place, Place):
            raise ArgumentError(f"the place must be CPUPlace() or CUDAPlace(n), not {place!r}")
        if not isinstance(self.place, CPUPlace):
            raise DeviceError(f"opgraph has no back end for {self.place}; use CPUPlace()")
        if threads is not None and as_int(threads, "threads") < 1:
            raise ArgumentError(f"threads must be at least 1, not {threads}")
        self.compile = bool(compile)
        self.threads = threads

    def run(
        self,
        program: Program,
        feed: Mapping[Any, Any] | None = None,
        fetch_list: Sequence[Variable | str] | None = None,
        scope: Scope | None = None,
    ) -> list[Array]:
        """Compute `fetch_list` and apply the program's updates: all, or none if the run fails."""
        plan = Plan(program, [program.var(x) for x in fetch_list or ()])
        return plan.run(feed or {}, program.scope if scope is None else scope)
