"""From a program to its three files."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from ...executor.feeds import as_fetch_list
from ...executor.plan import Plan
from ...framework import Program, Variable
from ...framework.context import warn_at_user_line
from ...framework.errors import ArgumentError, ProgramError
from ...framework.io.atomic import replacing
from ...framework.io.files import PathLike, as_path
from ...framework.program import predictions, require_original
from .interface import Interface
from .linking import Linker
from .machines import X86, Processor, processors_for
from .plans import CLASSED_DIMS, Numbers, Planner
from .runtime.tables import FIRST_LATE_BLOCK, Export, Machine
from .state import States

SUFFIXES = (".h", ".o", ".safetensors")


def write_export(
    program: Program,
    path: PathLike,
    fetch_list: Sequence[Variable | str] | None,
    train: bool,
    target: str | None,
    cpu: str | None,
) -> Interface:
    require_original(program, "export")
    stem, processors = as_path(path), processors_for(target, cpu)
    if stem.suffix in SUFFIXES:
        raise ArgumentError(f"export adds the endings itself; give it {stem.with_suffix('')}")
    if stem.is_dir():
        raise ArgumentError(f"{stem} is a folder; add a name for the files, as in {stem / 'model'}")
    plan = _plan_of(program, fetch_list, train)
    interface = Interface.of(plan, stem.name)
    if others := interface.dims[CLASSED_DIMS:]:
        warn_at_user_line(
            f"the export has one schedule for all sizes of {', '.join(others)}, so it agrees with "
            "Python only to rounding, and may be slower; give such dims fixed sizes if you can"
        )
    # A trained model's file has all of its state, so that Python can go on from it.
    states = States(plan.program.states() if train else plan.states)
    code = _object_file(plan, interface, states, processors)
    with suppress(OSError):  # Writing then says what is wrong.
        stem.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:  # No file is replaced unless all three are written.
        paths = (stem.with_name(stem.name + x) for x in SUFFIXES)
        header, compiled, state = (stack.enter_context(replacing(x)) for x in paths)
        header.write_text(interface.header(processors))
        compiled.write_bytes(code)
        states.write(state, program.scope)
    return interface


def _plan_of(program: Program, fetch_list: Sequence[Variable | str] | None, train: bool) -> Plan:
    step = program if train else program.clone(for_test=True)
    if fetch_list is None:
        fetch_list = [x.loss for x in program.objectives] if train else predictions(program)
    plan = Plan(step, list(map(step.var, as_fetch_list(fetch_list))))
    if train and not plan.is_step:
        raise ProgramError(
            "the program trains nothing; call an optimizer's minimize on its loss, or export what "
            "`opgraph train` saves"
        )
    if not (plan.fetches or plan.updates):
        raise ArgumentError("the export would compute nothing; name a variable to fetch")
    return plan


def _object_file(
    plan: Plan, interface: Interface, states: States, processors: Sequence[Processor]
) -> bytes:
    first = processors[0].target()
    linker = Linker(
        replace(first, processor="x86-64" if first.triple == X86 else "generic", features="")
    )
    numbers, machines = Numbers(), []
    for processor in processors:
        link = partial(linker.kernel, target := processor.target())
        plans = Planner(plan, interface, states.states, numbers, link).plans(target)
        machines.append(Machine(processor.features, plans))
    lacking = f"this model needs a processor with {processors[-1]}; export it for another cpu"
    export = Export(
        machines=machines,
        lacking=lacking.encode(),
        dims=[name.encode() for name in interface.dims],
        tensors=states.tensors,
        state_bytes=states.total_bytes,
        header=states.header(),
        seed=plan.program.seed,
        is_step=plan.is_step,
        most_slots=numbers.most_slots,
        most_buffers=numbers.most_buffers,
        blocks=FIRST_LATE_BLOCK + len(numbers.late) + len(numbers.prepared),
        prepared=len(numbers.prepared),
    )
    return linker.object_file(export, interface)
