"""How an exported model is described to its runtime, and what a handle holds."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ....executor.arena import Room
from ....executor.cpu.runtime.sizing import Section


class Status(enum.IntEnum):
    """What the C functions return. The header names each."""

    OK, BAD_ARGUMENT, BAD_SIZE, BAD_VALUE, BAD_FILE, NO_MEMORY, BAD_CPU = range(7)


@dataclass
class Tensor:
    """One state. The first three are what a safetensors header without spaces says of it."""

    key: bytes
    dtype: bytes
    shape: bytes
    description: bytes
    offset: int  # in the handle's memory for state
    size: int  # in bytes


@dataclass
class Port:
    """An input or a fetch."""

    name: bytes
    argument: int  # its position among the words that `run` is given
    slot: int  # for its address
    count: int  # the slot that has its number of elements
    shape: list[int] | None  # the slots of its sizes, if only the run finds those out
    default: bytes | None  # what NULL stands for


@dataclass
class Binding:
    """A step that gives a late dim its size."""

    source: int  # the slot of the address of that size
    dim: int  # the slot that gets it
    section: Section
    block: int  # for the buffers that it sizes
    origin: bytes  # the user's op and line


@dataclass
class Prepared:
    """What the setup makes of weights. Plans that make the same share it."""

    number: int
    size: int
    slot: int
    slot_in_setup: int


@dataclass
class Code:
    """What the driver runs, and the tables that fill its slots."""

    instructions: list[int]
    end: int
    slots: list[int]  # their first values
    first: Section
    states: list[int]  # the slot for each tensor's address


@dataclass
class Plan:
    code: Code
    least: list[int]  # the sizes of each dim that it is for
    most: list[int]
    small: list[int] | None  # It is also for runs in which these slots are all small.
    dims: list[int]  # the slot of each
    ports: list[Port]
    key: int  # the slots for the addresses of the key of its draws, and of the step
    step: int
    bindings: list[Binding | None]  # by position
    failures: list[bytes | None]  # by position: what it means if that kernel fails
    conditions: list[bytes]
    undo: list[int]  # pairs of an instruction, and the position from which on it is due
    setup: Code | None
    prepared: list[Prepared]
    retry: Plan | None  # for values that one of its tuned kernels refuses


@dataclass
class Feature:
    """Bits that a word of `cpu_word` must have."""

    leaf: int
    subleaf: int
    register: int
    bits: int


@dataclass
class Machine:
    features: list[Feature]
    plans: list[Plan]


@dataclass
class Export:
    machines: list[Machine]  # the best first
    lacking: bytes  # what to say if none of them is this one
    dims: list[bytes]
    tensors: list[Tensor]
    state_bytes: int
    header: bytes  # of a saved file, after the step
    seed: int
    is_step: bool
    most_slots: int  # of any plan
    most_buffers: int
    blocks: int
    prepared: int


# A handle's blocks of memory. Those for late dims follow, and last those for prepared weights.
POOL, STATE, ARENA, SCRATCH_SPACE, FIRST_LATE_BLOCK = range(5)
STEP, RUNS, KEY = range(3)  # its counters
SPARE_BYTES = 256


@dataclass
class Model:
    """A handle."""

    export: Export
    machine: Machine
    error: bytearray
    spare: bytearray  # SPARE_BYTES, for a call to work in
    threads: int
    counters: list[int]
    blocks: list[int]  # the address of each, or 0
    capacities: list[int]
    prepared: list[int]  # the address of each, or 0
    slots: list[int]
    room: Room
    dims: list[int]  # of the last run
    chosen: Plan | None  # for those
    laid_out: Plan | None  # whose slots are filled for those
