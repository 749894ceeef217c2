"""Opens, saves and closes a handle."""

from __future__ import annotations

from dataclasses import fields
from typing import cast

from ....executor.arena import Room
from ....executor.cpu.runtime.driver import end_pool, pool_words, start_pool
from . import system
from .memory import release, reserve
from .messages import fail
from .state_file import read_state, write_state
from .system import MESSAGE_BYTES, thread_message
from .tables import KEY, POOL, SPARE_BYTES, STATE, Export, Machine, Model, Status

MOST_THREADS = 1024  # So many bits are in the C library's set of cores.
_MODEL_WORDS, _ROOM_WORDS = len(fields(Model)), len(fields(Room))


def open_model(export: Export, result: list[int], path: bytes, threads: int) -> int:
    """If it fails there is no handle, so its message goes to one that the thread has."""
    if not (model := _new_model(export)):
        thread_message()[0] = 0
        system.strncat(thread_message(), b"there is no memory for a model", MESSAGE_BYTES - 1)
        status = Status.NO_MEMORY
    else:
        status = _start(model, path, threads) if result and path else _no_argument(model)
        system.memcpy(thread_message(), model.error, MESSAGE_BYTES)
    if status:
        close_model(model)
    if result:
        result[0] = 0 if status else cast(int, model)
    return status


def _no_argument(model: Model) -> int:
    return fail(model, Status.BAD_ARGUMENT, b"an argument is NULL", b"", b"")


def _new_model(export: Export) -> Model | None:
    """One piece of memory holds it and its lists."""
    events, blocks, dims = 2 * export.most_buffers + 1, export.blocks, len(export.dims)
    fixed = _MODEL_WORDS + _ROOM_WORDS + (MESSAGE_BYTES + SPARE_BYTES) // 8 + KEY + 1
    words = system.calloc(
        fixed + 3 * events + 2 * blocks + dims + export.prepared + export.most_slots, 8
    )
    if not words:
        return None
    model, words = cast(Model, words), words[_MODEL_WORDS:]
    model.export = export
    model.room, words = cast(Room, words), words[_ROOM_WORDS:]
    model.error, words = cast(bytearray, words), words[MESSAGE_BYTES // 8 :]
    model.spare, words = cast(bytearray, words), words[SPARE_BYTES // 8 :]
    model.counters, words = words, words[KEY + 1 :]
    model.room.events, words = words, words[events:]
    model.room.starts, words = words, words[events:]
    model.room.ends, words = words, words[events:]
    model.blocks, words = words, words[blocks:]
    model.capacities, words = words, words[blocks:]
    model.dims, words = words, words[dims:]
    model.prepared, model.slots = words, words[export.prepared :]
    return model


def _start(model: Model, path: bytes, threads: int) -> int:
    if threads < 0 or threads > MOST_THREADS:
        return fail(model, Status.BAD_ARGUMENT, b"threads must be from 0 to 1024", b"", b"")
    if not (machine := _this_machine(model.export)):
        return fail(model, Status.BAD_CPU, model.export.lacking, b"", b"")
    model.machine, model.threads = machine, threads or _usable_cores(model.spare)
    if status := reserve(model, STATE, model.export.state_bytes) or read_state(model, path):
        return status
    if status := reserve(model, POOL, 8 * pool_words(model.threads)):
        return status
    system.memset(model.blocks[POOL], 0, model.capacities[POOL])
    if error := start_pool(cast(list[int], model.blocks[POOL]), model.threads, 0, 0):
        reason = system.strerror(error)
        return fail(
            model, Status.NO_MEMORY, b"cannot start the threads: ", reason, b"; ask for fewer"
        )
    return Status.OK


def _this_machine(export: Export) -> Machine | None:
    for machine in export.machines:
        if _is_here(machine):
            return machine
    return None


def _is_here(machine: Machine) -> bool:
    """The features are asked for in order, since one may say whether the next can be."""
    for x in machine.features:
        if system.cpu_word(x.leaf, x.subleaf, x.register) & x.bits != x.bits:
            return False
    return True


def _usable_cores(room: bytearray) -> int:
    system.sched_getaffinity(0, MOST_THREADS // 8, room)
    count = 0
    for core in range(MOST_THREADS):
        count += room[core // 8] >> core % 8 & 1
    return max(count, 1)


def save_model(model: Model | None, path: bytes) -> int:
    if not model:
        return Status.BAD_ARGUMENT
    model.error[0] = 0
    return write_state(model, path) if path else _no_argument(model)


def error_of(model: Model | None) -> bytearray:
    return model.error if model else thread_message()


def close_model(model: Model | None) -> None:
    if not model:
        return
    if model.blocks[POOL]:
        end_pool(cast(list[int], model.blocks[POOL]))
    for block in range(model.export.blocks):
        release(model, block)
    system.free(model)
