"""Evaluating a program batch by batch, to the results of one run on all rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..executor.executor import Executor
from ..framework import Program, Variable
from ..framework.errors import ArgumentError, FeedError
from ..framework.liveness import dependents
from ..framework.types.dims import Dim, symbols_of
from ..framework.types.dtypes import Array, is_float
from .terminal import note


def run_in_batches(
    executor: Executor, program: Program, feed: Mapping[str, Array], names: Sequence[str], size: int
) -> list[Array]:
    """Join the batches' results. A result that batches would change is refused."""
    inputs = _batch_axes([program.var(name) for name in feed])
    count = _row_count(inputs, feed)
    symbols = symbols_of(x.shape[axis] for x, axis in inputs.items())
    fetches = [program.var(name) for name in names]
    ops = program.global_block().ops
    varying = dependents(ops, inputs, symbols)
    drawn = dependents(ops, (x for op in ops if op.random for x in op.outputs), ())
    axes = {x: _joining_axis(x, symbols) for x in fetches if x in varying}

    def run(start: int, stop: int) -> dict[Variable, Array]:
        found = executor.run(program, _batch(feed, inputs, start, stop), names)
        return dict(zip(fetches, found, strict=True))

    parts = [run(0, size)]
    if count > size:
        rows = max(size, 2)
        together = parts[0] if rows == size else run(0, rows)
        for row in (0, rows - 1):
            for x, alone in run(row, row + 1).items():
                if x in axes and x not in drawn:
                    _require_same(x, alone, _rows(together[x], axes[x], row, row + 1))
    parts += [run(start, start + size) for start in range(size, count, size)]
    return [
        np.concatenate([part[x] for part in parts], axes[x]) if x in axes else parts[0][x]
        for x in fetches
    ]


def batches_of(program: Program, feed: Mapping[str, Array], size: int) -> list[dict[str, Array]]:
    inputs = _batch_axes([program.var(name) for name in feed])
    return [_batch(feed, inputs, at, at + size) for at in range(0, _row_count(inputs, feed), size)]


def _batch(
    feed: Mapping[str, Array], axes: Mapping[Variable, int], start: int, stop: int
) -> dict[str, Array]:
    return {**feed, **{x.name: _rows(feed[x.name], axis, start, stop) for x, axis in axes.items()}}


def with_rows(program: Program, feed: Mapping[str, Array], names: Sequence[str]) -> list[str]:
    """Those of the default fetches that have a batch axis, or all if none has."""
    inputs = _batch_axes([program.var(name) for name in feed])
    sizes = {x.shape[axis] for x, axis in inputs.items()}
    kept = [name for name in names if not sizes.isdisjoint(program.var(name).shape)] or list(names)
    if dropped := [name for name in names if name not in kept]:
        note(f"--batch-size leaves out what has no batch axis: {', '.join(dropped)}")
    return kept


def _rows(array: Array, axis: int, start: int, stop: int) -> Array:
    return array[(*[slice(None)] * axis, slice(start, stop))]


def _batch_axes(inputs: Sequence[Variable]) -> dict[Variable, int]:
    """The dim `batch` or, if no input has it, each input's first dim if that has a name."""
    axes = {x: x.shape.index("batch") for x in inputs if "batch" in x.shape} or {
        x: 0 for x in inputs if x.shape and isinstance(x.shape[0], Dim)
    }
    if not axes:
        raise ArgumentError(
            "--batch-size needs a fed input with the dim `batch`, or with a named first dim"
        )
    return axes


def _row_count(inputs: Mapping[Variable, int], feed: Mapping[str, Array]) -> int:
    for x in inputs:
        if feed[x.name].ndim != x.ndim:
            raise FeedError(f"the input {x} was fed the shape {list(feed[x.name].shape)}")
    counts = {x.name: feed[x.name].shape[axis] for x, axis in inputs.items()}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise FeedError(f"the feeds need as many rows each, but {found}")
    return max(counts.values())


def _joining_axis(x: Variable, symbols: frozenset[str]) -> int:
    axes = [axis for axis, size in enumerate(x.shape) if symbols & symbols_of([size])]
    if len(axes) != 1 or x.shape[axes[0]] not in symbols:
        raise ArgumentError(
            f"{x} has no single batch axis, so the batches' results cannot be joined; fetch a "
            "value that has one for each row, or leave out --batch-size"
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
            "leave out --batch-size"
        )
