"""Grows the tiny inputs of the op table's rows to about a million elements, in four ways."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import opgraph as og

ELEMENTS, MOST_ELEMENTS = 1 << 20, 1 << 25
KINDS = ("square", "tall", "wide", "many small")

rng = np.random.default_rng(0)


def _growth(shape: tuple[int, ...], kind: str) -> dict[int, int]:
    """The factor by which some axes, counted from the end, grow."""
    room, first = ELEMENTS // math.prod(shape), -len(shape)
    if len(shape) == 1:
        return {-1: room} if kind.startswith("square") else {}
    if kind.startswith("square"):
        side = math.sqrt(room * shape[-1] * shape[-2])
        return {axis: int(side / shape[axis]) for axis in (-2, -1)}
    return {"tall": {first: room}, "wide": {-1: room}, "many small": {first: room // 8, -1: 8}}[
        kind
    ]


def grown(arrays: Sequence[np.ndarray], kind: str) -> Iterator[list[np.ndarray]]:
    """Guesses: the first array grows, and in the others no axes, those in line, or all as long."""
    shape = arrays[0].shape
    growth = _growth(shape, kind)
    tests: list[Callable[[int, int, int], bool]] = [
        lambda axis, other, rank: other == axis,
        lambda axis, other, rank: other + rank == axis + len(shape),
        lambda axis, other, rank: True,
    ]
    # A convolution's window and an embedding's table grow last, since that would square the work.
    stays = arrays[0].dtype.kind == "i" or any(x.ndim > 2 for x in arrays[1:])
    tests.insert(0 if stays else 2, lambda axis, other, rank: False)
    for follows in tests if growth else ():
        factors = [[growth.get(axis, 1) for axis in range(-len(shape), 0)]]
        for x in arrays[1:]:
            alike_axes = (
                [
                    k
                    for axis, k in growth.items()
                    if x.shape[at] == shape[axis] and follows(axis, at, x.ndim)
                ]
                for at in range(-x.ndim, 0)
            )
            factors.append([next(iter(found), 1) for found in alike_axes])
        if (
            max(x.size * math.prod(k) for x, k in zip(arrays, factors, strict=True))
            <= MOST_ELEMENTS
        ):
            yield [_unequal(np.tile(x, k), kind) for x, k in zip(arrays, factors, strict=True)]


def _unequal(x: np.ndarray, kind: str) -> np.ndarray:
    """Floats move a little towards 0, so that they keep their domain but are no ties."""
    if x.dtype != np.float64:
        return x
    return np.asarray(x * rng.uniform(0.9, 1, x.shape), "float64" if "64" in kind else "float32")


def types_in(case, arrays) -> set[str]:
    with og.program_guard(og.Program()) as program:
        case.build(*(og.data(f"x{at}", x.shape, x.dtype) for at, x in enumerate(arrays)))
    return {op.type for op in program.global_block().ops}
