"""Evaluating a program batch by batch, to the results of one run on all rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...framework import Program, Variable
from ...framework.errors import ArgumentError, FeedError
from ...framework.liveness import dependents
from ...framework.types.dims import Dim, symbols_of
from ...framework.types.dtypes import Array, is_float
from .batches import by_input
from .lazy import Examples, made_ahead


class Pieces:
    """Data that is cut along its batch axes, in order.

    Inputs that take a fixed number of rows get that many, with the last row repeated as needed.
    """

    def __init__(self, program: Program, data: Mapping[Any, Any]) -> None:
        if not isinstance(data, Mapping):
            raise ArgumentError(
                f"the data must map inputs to arrays, not be a {type(data).__name__}"
            )
        self._arrays = by_input(program, data)
        self.axes = _batch_axes(self._arrays)
        counts = {x.name: self._arrays[x].shape[axis] for x, axis in self.axes.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
            raise FeedError(f"the feeds need as many rows each, but {found}")
        self.rows, self.sizes = max(counts.values()), {x.shape[at] for x, at in self.axes.items()}
        self.fixed = next((size for size in self.sizes if isinstance(size, int)), 0)

    def feed(self, start: int, stop: int) -> dict[str, Array]:
        rows = np.arange(start, stop).clip(max=self.rows - 1) if self.fixed else slice(start, stop)
        if self.fixed and not self.rows:
            raise FeedError("the data has no rows")
        return {
            x.name: _rows(array, self.axes[x], rows) if x in self.axes else np.asarray(array)
            for x, array in self._arrays.items()
        }

    def feeds(self, size: int) -> Iterator[dict[str, Array]]:
        size = self.fixed or size
        found = (self.feed(start, start + size) for start in range(0, max(self.rows, 1), size))
        return made_ahead(found, self._arrays.values())


def predict(
    run: Callable[[Mapping[str, Array]], Sequence[Array]],
    program: Program,
    data: Mapping[Any, Any],
    names: Sequence[str],
    size: int,
) -> list[Array]:
    """Join what `run` fetches for each batch. A result that batches would change is refused."""
    pieces, ops = Pieces(program, data), program.global_block().ops
    fetches, size = [program.var(name) for name in names], pieces.fixed or size
    varying = dependents(ops, pieces.axes, symbols_of(pieces.sizes))
    drawn = dependents(ops, (x for op in ops if op.random for x in op.outputs), ())
    axes = {at: _joining_axis(x, pieces) for at, x in enumerate(fetches) if x in varying}
    feeds = pieces.feeds(size)
    parts = [run(next(feeds))]
    if pieces.fixed > 1 or (pieces.rows > size and not pieces.fixed):
        count = max(size, 2)
        together = parts[0] if count == size else run(pieces.feed(0, count))
        for row in (count - 1, 0)[: 1 if pieces.fixed else 2]:
            again = run(pieces.feed(row, row + (pieces.fixed or 1)))
            for at in (at for at in axes if fetches[at] not in drawn):
                alone = again[at].take(0, axes[at])
                _require_same(fetches[at], alone, together[at].take(row, axes[at]))
    parts += map(run, feeds)
    return [
        _rows(np.concatenate(found, axes[at]), axes[at], slice(pieces.rows))
        if at in axes
        else found[0]
        for at, found in enumerate(zip(*parts, strict=True))
    ]


def _rows(array: Examples, axis: int, rows: slice | Array) -> Array:
    return np.asarray(array)[(*[slice(None)] * axis, rows)] if axis else array[rows]


def _batch_axes(arrays: Mapping[Variable, Examples]) -> dict[Variable, int]:
    """The dim `batch`, or else each first dim that has a name, or else the first of each."""
    firsts = {x: x.shape[0] for x in arrays if x.shape}
    axes = (
        {x: x.shape.index("batch") for x in arrays if "batch" in x.shape}
        or {x: 0 for x, size in firsts.items() if isinstance(size, Dim)}
        or {x: 0 for x, size in firsts.items() if size and len({*firsts.values()}) == 1}
    )
    if not axes:
        raise ArgumentError("batches need a fed input with the dim `batch`, or a named first dim")
    return axes


def _joining_axis(x: Variable, pieces: Pieces) -> int:
    symbols = symbols_of(pieces.sizes)
    axes = [axis for axis, size in enumerate(x.shape) if symbols & symbols_of([size])]
    axes = [0] * bool(x.shape) if pieces.fixed else axes
    if len(axes) != 1 or x.shape[axes[0]] not in pieces.sizes:
        raise ArgumentError(
            f"{x} has no single batch axis, so the batches' results cannot be joined; fetch a "
            "value that has one for each row, or run all rows at once"
        )
    return axes[0]


def _require_same(x: Variable, alone: Array, together: Array) -> None:
    if is_float(x.dtype):
        scale = float(np.abs(together[np.isfinite(together)]).max(initial=0))
        rounding = max(1e-3, 8 * float(np.spacing(x.dtype.type(1))))
        same = np.allclose(alone, together, 0, rounding * scale + 1e-6, equal_nan=True)
    else:
        same = np.array_equal(alone, together)
    if not same:
        raise ArgumentError(
            f"a row of {x} depends on the other rows of its batch, so batches would change it; "
            "run all rows at once"
        )
