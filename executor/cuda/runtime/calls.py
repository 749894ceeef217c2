"""What a driver is asked to do: the calls that make up a CUDA graph, and which may overlap."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ....framework.types.dtypes import DType

STREAMS = 8

DeviceArray: TypeAlias = Any  # a cupy.ndarray
Extent: TypeAlias = tuple[int, int]  # a first address, and the one after the last


@dataclass(frozen=True)
class Launch:
    text: str  # the kernel's source
    blocks: int
    threads: int
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Matrices:
    """A batch of matrices as cuBLAS takes them: column by column, with strides in elements."""

    address: int
    dtype: DType
    transposed: bool
    leading: int
    stride: int


@dataclass(frozen=True)
class Gemm:
    """`c = a @ b` for each of the batch, where `c` is `m` by `n`, and the sum has `k` terms."""

    a: Matrices
    b: Matrices
    c: Matrices
    m: int
    n: int
    k: int
    batch: int
    tf32: bool
    bias: int = 0  # the address of `m` values that are added to each column, if there are any
    activation: str = ""  # "relu" or "gelu", after the bias


@dataclass(frozen=True)
class Tensor:
    """An array as cuDNN takes it, with strides in elements."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_result: bool


@dataclass(frozen=True)
class Convolving:
    """It ties together the tensors `image`, `weight` and `result`, and gives any one of them."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    tf32: bool = False


@dataclass(frozen=True)
class Attending:
    """Attention, or its adjoints if there is a `cotangent` among the tensors."""

    scale: float
    is_causal: bool


@dataclass(frozen=True)
class Neural:
    """A call of cuDNN."""

    operation: Convolving | Attending
    tensors: tuple[Tensor, ...]
    addresses: tuple[int, ...]


@dataclass(frozen=True)
class Copy:
    """Between the device and pinned memory."""

    target: int
    source: int
    size: int


@dataclass(frozen=True)
class Clear:
    target: int
    size: int


Call: TypeAlias = Launch | Gemm | Neural | Copy | Clear


@dataclass(frozen=True)
class Task:
    call: Call
    reads: Sequence[Extent]
    writes: Sequence[Extent]


@dataclass(frozen=True)
class Node:
    """A call that follows the earlier ones of its stream, and the nodes that it waits for."""

    call: Call
    stream: int
    waits: tuple[int, ...]
    early: bool = False  # It may be launched while the one before runs, since its code waits.


def copy_task(target: int, source: int, size: int) -> Task:
    return Task(Copy(target, source, size), [(source, source + size)], [(target, target + size)])


def overlapped(tasks: Sequence[Task]) -> list[Node]:
    """Deal tasks out to streams, keeping any two in order if one writes what the other uses.

    It goes by addresses, since buffers share the arena.
    """
    extents = (extent for task in tasks for extent in (*task.reads, *task.writes))
    edges = sorted({address for extent in extents for address in extent})
    cell = {address: number for number, address in enumerate(edges)}
    # For each stream and each stretch between two edges: the last task to write it, and to use it.
    wrote, used = (np.full((STREAMS, len(edges)), -1) for _ in range(2))
    tails, nodes = [-1] * STREAMS, []
    for number, task in enumerate(tasks):
        reads, writes = (
            [slice(cell[start], cell[stop]) for start, stop in side if start < stop]
            for side in (task.reads, task.writes)
        )
        earlier = [*(wrote[:, cells] for cells in reads), *(used[:, cells] for cells in writes)]
        needs = np.hstack([np.full((STREAMS, 1), -1), *earlier]).max(1).tolist()
        continued = [s for s in range(STREAMS) if needs[s] == tails[s] >= 0]
        stream = max(continued, key=tails.__getitem__, default=tails.index(min(tails)))
        waits = tuple(need for s, need in enumerate(needs) if s != stream and need >= 0)
        early = tails[stream] >= 0 and isinstance(tasks[tails[stream]].call, Launch | Gemm)
        nodes.append(Node(task.call, stream, waits, early and not waits))
        tails[stream] = number
        for cells in writes:
            wrote[stream, cells] = number
        for cells in (*reads, *writes):
            used[stream, cells] = number
    return nodes
