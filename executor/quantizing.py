"""`og.quantize`, which runs a program to calibrate it, and the report on what that did."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import ops
from ..compiler.transforms.codes import FORMATS
from ..compiler.transforms.layers import layers_of
from ..compiler.transforms.quantize import narrow_weights, round_inputs, rounded_layers
from ..framework import Program, Variable
from ..framework.errors import ArgumentError, FeedError
from ..framework.hints.calls import checked
from ..framework.hints.public import shows
from ..framework.liveness import all_ops
from ..framework.program import program_guard, require_program
from ..framework.types.dtypes import Array, is_float
from ..ops.neural.options import require_choice
from .executor import Executor

Feeds = Iterable[Mapping[Any, Any]]


@checked
def quantize(
    program: Program,
    weights: str = "int8",
    activations: str | None = None,
    calibration: Feeds | None = None,
) -> Program:
    """A test-mode copy of `program` whose large weights are int8, int4, bfloat16 or float16.

    With `activations="int8"`, the inputs of those layers are rounded to 8 bits too: each row by its
    own range, or by the range that they had for the feeds in `calibration`. The copy has state of
    its own. Its narrow weights are frozen, but gradients pass through them.
    """
    require_program(program, "quantize")
    require_choice(weights, "weights", *FORMATS)
    if activations is not None and (activations != "int8" or not weights.startswith("int")):
        raise ArgumentError(
            f'activations is None, or "int8" with int8 or int4 weights, not {activations!r} '
            f"with {weights}"
        )
    if calibration is not None and not activations:
        raise ArgumentError(
            'calibration gives the scales of activations, so it needs activations="int8"'
        )
    small = narrow_weights(program, weights)
    if not activations:
        return small
    return round_inputs(small, {} if calibration is None else _ranges(small, calibration))


def _observer(
    program: Program,
    variables: Sequence[Variable],
    reduce: Callable[[Variable], Variable] = ops.identity,
) -> Callable[[Mapping[Any, Any]], list[Array]]:
    """Runs the program in test mode for what `reduce` makes of each variable. No state changes."""
    clone, executor = program.clone(for_test=True), Executor()
    clone.global_block().remove(list(clone.global_block().writes.values()))
    with program_guard(clone):
        fetches = [reduce(clone.var(x.name)) for x in variables]
    return lambda feed: executor.run(clone, feed, fetches)


def _each(feeds: Feeds, what: str) -> Iterator[Mapping[Any, Any]]:
    if isinstance(feeds, Mapping) or not isinstance(feeds, Iterable):
        raise ArgumentError(
            f'{what} must be several feeds, as [{{"x": xs}}] is, not a {type(feeds).__name__}'
        )
    count = 0
    for count, feed in enumerate(feeds, 1):  # noqa: B007
        yield feed
    if not count:
        raise ArgumentError(f"{what} has no feed")


def _ranges(program: Program, feeds: Feeds) -> dict[Variable, tuple[float, float]]:
    """The least and the greatest of each layer's input, or 0. Those in loops cannot be seen."""
    block = program.global_block()
    inputs = list(dict.fromkeys(x.op.inputs[0] for x in rounded_layers(block) if x.op in block.ops))

    def reach(x: Variable) -> Variable:
        values = ops.pad(ops.flatten(x), [0, 1])
        return ops.stack([-ops.min(values), ops.max(values)])

    observe, found = _observer(program, inputs, reach), np.zeros((len(inputs), 2))
    for number, feed in enumerate(_each(feeds, "calibration")):
        found = np.maximum(found, np.reshape(observe(feed), found.shape))
        for x in (x for x, ends in zip(inputs, found, strict=True) if not np.isfinite(ends).all()):
            raise FeedError(f"{x} is not finite for feed {number} of the calibration")
    return {x: (-below, above) for x, (below, above) in zip(inputs, found.tolist(), strict=True)}


@shows("before", "after", "errors")
@dataclass(frozen=True)
class QuantizationReport:
    """The bytes of state `before` and `after`, and the relative `errors`. Print it for a table."""

    before: int
    after: int
    errors: dict[str, float]

    def __str__(self) -> str:
        lines = [f"state: {self.after:,} bytes, from {self.before:,}"]
        lines += ["error of each layer's output, with that of the layers before it:"] * bool(
            self.errors
        )
        return "\n".join(
            [*lines, *(f"{error:9.2%}  {name}" for name, error in self.errors.items())]
        )


@checked
def quantization_report(
    program: Program, quantized: Program, feeds: Feeds | None = None
) -> QuantizationReport:
    """What quantizing saved and, given `feeds`, how far each layer's output is from the original.

    An error is the norm of the difference over that of the original. It goes by the name of the
    layer's weight. A branch or a loop counts as one layer, and goes by the names of its results.
    """
    for each in (program, quantized):
        require_program(each, "quantization_report")
    before, after = (
        sum(x.type.count_bytes({}) for x in each.states()) for each in (program, quantized)
    )
    if feeds is None:
        return QuantizationReport(before, after, {})
    names = _layer_outputs(quantized)
    exact, near = (_observer(each, list(names)) for each in (program, quantized))
    squares = np.zeros((len(names), 2))
    for feed in _each(feeds, "feeds"):
        for total, x, y in zip(squares, exact(feed), near(feed), strict=True):
            if x.shape != y.shape:  # A loop took another number of trips.
                total += np.nan
                continue
            total += [np.square(z, dtype=float).sum() for z in (x - y, x)]
    errors = (
        0.0 if not wrong else (wrong / whole) ** 0.5 if whole else np.inf
        for wrong, whole in squares.tolist()
    )
    return QuantizationReport(before, after, dict(zip(names.values(), errors, strict=True)))


def _layer_outputs(program: Program) -> dict[Variable, str]:
    block, names = program.global_block(), {}
    narrow = {x.op: x.name for x in layers_of(block) if x.is_narrow}
    for op in block.ops:
        if not narrow.keys().isdisjoint(all_ops([op])):
            for x in (x for x in op.outputs if is_float(x.dtype)):
                name = narrow.get(op, x.name)
                names[x] = f"{name} for {x.name}" if name in names.values() else name
    return names
