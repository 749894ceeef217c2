"""One run of an exported model. It does for a plan what `NativePlan` and its workspace do."""

from __future__ import annotations

from typing import cast

from ....executor.arena import LIMIT, aligned
from ....executor.cpu.runtime.driver import NEEDED_SCRATCH, REACHED, SCRATCH, SCRATCH_STRIDE, drive
from ....executor.cpu.runtime.sizing import FITS, Section, relocate, times, work_out
from ....executor.execution import FAILURE
from ....executor.variants import SMALL
from ....framework.runtime.allocation import ALIGNMENT
from ....framework.runtime.random import INCREMENT, ROUNDS
from .memory import release, reserve
from .messages import fail, say, say_number
from .system import memcpy
from .tables import (
    ARENA,
    KEY,
    POOL,
    RUNS,
    SCRATCH_SPACE,
    STATE,
    STEP,
    Binding,
    Code,
    Model,
    Plan,
    Port,
    Status,
)


def run_model(model: Model | None, arguments: list[int]) -> int:
    """The `arguments` are the dims' sizes, and then what the ports take."""
    if not model:
        return Status.BAD_ARGUMENT
    model.error[0] = 0
    for at in range(len(model.export.dims)):
        if arguments[at] != model.dims[at]:
            model.dims[at], model.chosen, model.laid_out = arguments[at], None, None
    if not (plan := model.chosen or _chosen(model)):
        return _bad_size(model, b"a size cannot be negative")
    model.chosen, status = plan, _run_plan(model, plan, arguments)
    if status == Status.BAD_VALUE and plan.retry:
        model.error[0] = 0
        status = _run_plan(model, plan.retry, arguments)
    model.counters[RUNS] += not status
    return status


def _bad_size(model: Model, reason: bytes) -> int:
    fail(model, Status.BAD_SIZE, reason, b"", b"")
    for at in range(len(model.export.dims)):
        say(model, b", " if at else b"; got ")
        say(model, model.export.dims[at])
        say(model, b" = ")
        say_number(model, model.dims[at])
    return Status.BAD_SIZE


def _chosen(model: Model) -> Plan | None:
    """The variant that Python would take. The last one is for any sizes."""
    for plan in model.machine.plans:
        if _is_for(model, plan):
            return plan
    return None


def _is_for(model: Model, plan: Plan) -> bool:
    for at in range(len(plan.dims)):
        if model.dims[at] < plan.least[at] or model.dims[at] > plan.most[at]:
            return False
    if not plan.small:
        return True
    _fill(model, plan.code, plan.dims)
    is_small = work_out(plan.code.first, model.slots, model.room, model.threads) == FITS
    for slot in plan.small:
        is_small = is_small and model.slots[slot] <= SMALL
    return is_small


# Before a run


def _fill(model: Model, code: Code, dims: list[int] | None) -> None:
    slots, tensors, model.laid_out = model.slots, model.export.tensors, None
    memcpy(slots, code.slots, 8 * len(code.slots))
    for at in range(len(tensors)):
        slots[code.states[at]] = model.blocks[STATE] + tensors[at].offset
    if dims:
        for at in range(len(dims)):
            slots[dims[at]] = model.dims[at]


def _placed(model: Model, plan: Plan, section: Section, block: int) -> int:
    """Work out a section, and give its buffers memory."""
    slots = model.slots
    if (verdict := work_out(section, slots, model.room, model.threads)) != FITS:
        return _bad_size(
            model, plan.conditions[verdict] if verdict >= 0 else b"a size is too large"
        )
    if model.room.total > LIMIT - 2 * ALIGNMENT:
        return _bad_size(model, b"a size is too large")
    scratch = times(slots[NEEDED_SCRATCH], model.threads)
    if status := reserve(model, block, model.room.total) or reserve(model, SCRATCH_SPACE, scratch):
        return status
    relocate(section, slots, model.blocks[block])
    slots[SCRATCH], slots[SCRATCH_STRIDE] = model.blocks[SCRATCH_SPACE], slots[NEEDED_SCRATCH]
    return Status.OK


def _set_up(model: Model, plan: Plan, setup: Code) -> int:
    """Make what the plan needs of the weights, unless other plans have made all of that."""
    first, size = -1, 0
    for x in plan.prepared:
        if not model.prepared[x.number]:
            first, size = max(first, x.number), size + aligned(x.size, ALIGNMENT)
    if first < 0:
        return Status.OK
    _fill(model, setup, None)
    block = model.export.blocks - model.export.prepared + first  # Each number has one to spare.
    if status := reserve(model, block, size) or _placed(model, plan, setup.first, ARENA):
        return status
    address = model.blocks[block]
    for x in plan.prepared:
        if not model.prepared[x.number]:
            model.prepared[x.number], address = address, address + aligned(x.size, ALIGNMENT)
        model.slots[x.slot_in_setup] = model.prepared[x.number]
    at = 0
    while at >= 0 and at < setup.end:
        at = _advance(model, setup, at)
    release(model, ARENA)
    return Status.OK


def _lay_out(model: Model, plan: Plan) -> int:
    if plan.setup and (status := _set_up(model, plan, plan.setup)):
        return status
    _fill(model, plan.code, plan.dims)
    if status := _placed(model, plan, plan.code.first, ARENA):
        return status
    for x in plan.prepared:
        model.slots[x.slot] = model.prepared[x.number]
    model.slots[plan.key] = cast(int, model.counters[KEY:])
    model.slots[plan.step] = cast(int, model.counters[STEP:])
    model.laid_out = plan
    return Status.OK


def _mixed(key: int, value: int) -> int:
    """`framework.runtime.random.mix`, on words."""
    key += (value + 1) * INCREMENT
    key = (key ^ key >> ROUNDS[0][0]) * ROUNDS[0][1]
    key = (key ^ key >> ROUNDS[1][0]) * ROUNDS[1][1]
    return key ^ key >> ROUNDS[2][0]


# The run


def _run_plan(model: Model, plan: Plan, arguments: list[int]) -> int:
    for port in plan.ports:
        if _is_lent(model, arguments[port.argument]):
            return _bad_argument(model, port, b" points into the model; copy it first")
    if model.laid_out is not plan and (status := _lay_out(model, plan)):
        return status
    slots, counters = model.slots, model.counters
    for port in plan.ports:
        if status := _attach(model, port, arguments[port.argument :]):
            return status
    count = counters[STEP if model.export.is_step else RUNS]
    counters[KEY] = _mixed(_mixed(0, model.export.seed), count)
    if status := _take_steps(model, plan):
        _undo(model, plan)
        return status
    for port in plan.ports:
        if port.shape:
            cast(list[int], arguments[port.argument])[0] = slots[port.slot]
            for axis in range(len(port.shape)):
                cast(list[int], arguments[port.argument + 1])[axis] = slots[port.shape[axis]]
    return Status.OK


def _is_lent(model: Model, address: int) -> bool:
    """Whether it lies in memory that a run writes, as the last run's late fetches do."""
    for block in range(ARENA, model.export.blocks - model.export.prepared):
        start = model.blocks[block]
        if start and address >= start and address < start + model.capacities[block]:
            return True
    return False


def _attach(model: Model, port: Port, words: list[int]) -> int:
    if port.shape:
        is_given = words[0] and words[1]
    else:
        model.slots[port.slot] = words[0] or cast(int, port.default)
        is_given = model.slots[port.slot] or not model.slots[port.count]
    return Status.OK if is_given else _bad_argument(model, port, b" is NULL")


def _bad_argument(model: Model, port: Port, fault: bytes) -> int:
    return fail(model, Status.BAD_ARGUMENT, b"the argument for ", port.name, fault)


def _advance(model: Model, code: Code, at: int) -> int:
    return drive(code.instructions, at, model.slots, cast(list[int], model.blocks[POOL]), False)


def _take_steps(model: Model, plan: Plan) -> int:
    at = 0
    while at < plan.code.end:
        if not (binding := plan.bindings[at]):
            at = _advance(model, plan.code, at)
        elif status := _bind(model, plan, binding):
            return status
        else:
            at += 1
        if at == FAILURE:
            return fail(
                model, Status.BAD_VALUE, plan.failures[model.slots[REACHED]] or b"", b"", b""
            )
    return Status.OK


def _bind(model: Model, plan: Plan, binding: Binding) -> int:
    size = cast(list[int], model.slots[binding.source])[0]
    if size < 0:
        return fail(model, Status.BAD_VALUE, b"a size is negative, in ", binding.origin, b"")
    model.slots[binding.dim] = size
    return _placed(model, plan, binding.section, binding.block)


def _undo(model: Model, plan: Plan) -> None:
    """Put back the state that an unfinished run has written early."""
    model.laid_out = None
    for at in range(0, len(plan.undo), 2):
        if plan.undo[at + 1] <= model.slots[REACHED]:
            _advance(model, plan.code, plan.undo[at])
            return
