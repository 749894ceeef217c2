"""The executor: runs a program's updates and fetches on a place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..compiler.ir.sizes import Classes
from ..compiler.target import Budget
from ..compiler.transforms.amp import halves_in
from ..framework import Program, Variable
from ..framework.context import warn_at_user_line, without_collector
from ..framework.errors import ArgumentError
from ..framework.hints.calls import checks_calls
from ..framework.hints.public import shows
from ..framework.liveness import needed_ops
from ..framework.program import require_program
from ..framework.runtime.kernels import registrations
from ..framework.runtime.place import CPUPlace, CUDAPlace, Place
from ..framework.runtime.scope import Scope
from ..framework.types.dims import symbols_of
from ..framework.types.dtypes import Array
from ..framework.types.shapes import as_int
from .distributed.joint import JointPlan, ParallelPlan
from .distributed.parallel import ParallelProgram
from .feeds import as_feed, as_fetch_list, fed_names
from .plan import Plan
from .variants import Variants

if TYPE_CHECKING:
    from .compiled import CompiledPlan

MOST_PLANS = 32  # for each program
_NO_GAIN = (
    "this CPU has no instructions to multiply {}, so mixed precision gains no speed here: "
    "products round as they would on a GPU, but run in float32"
)


@checks_calls
@shows("place", "run")
class Executor:
    """Runs programs: as fused native kernels, or op by op on NumPy or CuPy with `compile=False`.

    On the CPU, `threads` defaults to the cores that the process may use. Results do not depend on
    it. On a GPU, `tf32` lets compiled float32 products round their operands to 10 bits, and with
    `return_numpy=False` fetches stay there, as CuPy arrays.

    `memory_limit` bounds the bytes of a run's temporary values, by computing some of them twice. A
    run that cannot fit is refused before it starts, with the least that it needs.
    """

    def __init__(
        self,
        place: Place | None = None,
        compile: bool = True,
        threads: int | None = None,
        *,
        tf32: bool = False,
        return_numpy: bool = True,
        memory_limit: int | None = None,
    ) -> None:
        self.place = CPUPlace() if place is None else place
        if not isinstance(self.place, (CPUPlace, CUDAPlace)):
            raise ArgumentError(
                f"the place must be og.CPUPlace() or og.CUDAPlace(n), not {place!r}"
            )
        if threads is not None and as_int(threads, "threads") < 1:
            raise ArgumentError(f"threads must be at least 1, not {threads}")
        if isinstance(memory_limit, float) and memory_limit.is_integer():  # such as 2e9
            memory_limit = int(memory_limit)
        if memory_limit is not None and as_int(memory_limit, "memory_limit, in bytes,") < 0:
            raise ArgumentError(f"memory_limit cannot be negative, but is {memory_limit}")
        if memory_limit is not None and not compile:
            raise ArgumentError("memory_limit bounds a compiled plan, so it needs compile=True")
        self.compile, self.memory_limit = bool(compile), memory_limit
        self.threads = threads
        self.tf32, self.return_numpy = bool(tf32), bool(return_numpy)
        self._driver = None
        if isinstance(self.place, CUDAPlace):
            from .cuda.runtime import driver

            self._driver = driver.open_driver(as_int(self.place.device, "a GPU's number"))

    @property
    def _settings(self) -> tuple[object, ...]:
        on_gpu = self._driver, self.tf32, self.return_numpy
        return self.compile, self.threads, self.memory_limit, on_gpu

    def run(
        self,
        program: Program,
        feed: Mapping[Any, Any] | None = None,
        fetch_list: Sequence[Variable | str] | None = None,
        scope: Scope | None = None,
    ) -> list[Array]:
        """Compute `fetch_list` and apply the program's updates: all, or none if the run fails."""
        if type(feed) is not dict:
            feed = as_feed(feed)
        if not isinstance(fetch_list, (list, tuple)):
            fetch_list = as_fetch_list(fetch_list)
        plan = self._plan(program, fetch_list)
        if plan.feedable and (fed := plan.feedable & fed_names(feed)):
            plan = self._plan(program, fetch_list, fed)
        if plan.defaults:
            feed = plan.with_defaults(feed)
        if scope is None:
            scope = program.scope
        elif not isinstance(scope, Scope):
            raise ArgumentError(f"scope must be a Scope, not {type(scope).__name__}")
        return plan.run(feed, scope)

    def _plan(
        self,
        program: Program,
        fetch_list: Sequence[Variable | str],
        fed: frozenset[str] = frozenset(),
    ) -> Plan | JointPlan:
        """The plan that is kept with the program, or else a new one."""
        key = (self._settings, len(registrations), fed, *fetch_list)
        try:
            if (plan := program.plans[key]).revision == program.revision:
                return plan
        except (KeyError, TypeError, AttributeError):  # Making the plan says what is wrong.
            pass
        require_program(program, "run")
        fetches = [program.var(x) for x in fetch_list]
        if isinstance(program, ParallelProgram):
            plan = ParallelPlan(
                self._new_plan(*program.part_for(fetches, fed), fed), program, fetches
            )
        elif (plan := self._new_plan(program, fetches, fed)).communicates:
            plan = JointPlan(plan)
        current = [item for item in program.plans.items() if item[1].revision == plan.revision]
        program.plans = dict([*current[1 - MOST_PLANS :], (key, plan)])
        return plan

    @without_collector()  # It would go through a large program again and again.
    def _new_plan(
        self,
        program: Program,
        fetches: Sequence[Variable],
        fed: frozenset[str],
        reuses: bool = True,
    ) -> Plan:
        driver, described = self._driver, dict
        if driver and not self.compile:
            from .cuda.reference import CuPyPlan

            return CuPyPlan(program, fetches, driver, self.return_numpy, fed)
        if not self.compile:
            return Plan(program, fetches, fed)
        if driver:
            from .cuda.plan import CUDAPlan
            from .cuda.runtime.storage import stand_ins
            from .cuda.target import cuda_target

            target, described = cuda_target(driver.capability), partial(stand_ins, driver)
            new = partial(CUDAPlan, driver=driver, tf32=self.tf32, return_numpy=self.return_numpy)
        else:
            from .cpu.host import host_target, own_cores
            from .cpu.plan import NativePlan

            target, threads = host_target(), self.threads or own_cores()
            for half in halves_in(needed_ops(program.global_block().ops, fetches)):
                if not target.multiplies(half):
                    warn_at_user_line(_NO_GAIN.format(half))
            new = partial(NativePlan, threads=threads, reuses=reuses)

        def compiled(sizes: Classes, source: Program, budget: Budget | None) -> CompiledPlan:
            machine = replace(target, sizes=sizes, budget=budget)
            return new(source, [source.var(x) for x in fetches], target=machine, fed=fed)

        if self.memory_limit is not None:
            from .memory import Limited

            return Limited(self.memory_limit, program, fetches, fed, compiled, described)
        if not symbols_of(size for x in program.inputs() for size in x.shape):
            return compiled((), program, None)
        variants = Variants(program, fetches, fed, compiled, described)
        return compiled((), program, None) if variants.is_joint else variants
