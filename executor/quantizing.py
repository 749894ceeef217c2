"""`og.quantize`, which runs a program to calibrate it, and the report on what that did."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from ..framework.types.dtypes import Array, is_float, widened
from ..ops.neural.options import require_choice
from .executor import Executor

SMALLEST_RANGE = 1e-30  # One that is less says nothing, as when the feeds have no rows.
LARGE = 0.01  # of all state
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
    if activations is not None and (str(activations) != "int8" or not weights.startswith("int")):
        raise ArgumentError(
            f'activations is None, or "int8" with int8 or int4 weights, not {activations!r} '
            f"with {weights}"
        )
    if calibration is not None and activations is None:
        raise ArgumentError(
            'calibration gives the scales of activations, so it needs activations="int8"'
        )
    small = narrow_weights(program, weights)
    if activations is None:
        return small
    return round_inputs(small, {} if calibration is None else _ranges(small, calibration))


@contextmanager
def _observed(
    program: Program,
    variables: Sequence[Variable],
    reduce: Callable[[Variable], Variable] = ops.identity,
) -> Iterator[Callable[[Mapping[Any, Any]], list[Array]]]:
    """Gives what runs it in test mode, for what `reduce` makes of each. Its state is put back."""
    clone, executor = program.clone(for_test=True), Executor()
    with program_guard(clone):
        fetches = [reduce(clone.var(x.name)) for x in variables]
    before = {x.name: clone.scope[x].copy() for x in clone.global_block().writes}
    try:
        yield lambda feed: executor.run(clone, feed, fetches)
    finally:
        clone.scope.update(before)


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

    found = np.zeros((len(inputs), 2))
    with _observed(program, inputs, reach) as observe:
        for number, feed in enumerate(_each(feeds, "calibration")):
            found = np.maximum(found, np.reshape(observe(feed), found.shape))
            if not (are_finite := np.isfinite(found).all(1)).all():
                culprit = inputs[are_finite.argmin()]
                raise FeedError(f"{culprit} is not finite for feed {number} of the calibration")
    pairs = zip(inputs, found.tolist(), strict=True)
    return {x: (-below, above) for x, (below, above) in pairs if below + above > SMALLEST_RANGE}


@shows("before", "after", "left", "errors")
@dataclass(frozen=True)
class QuantizationReport:
    """Print it for a table."""

    before: int  # the bytes of state
    after: int
    left: list[str]  # the names of large parameters that are as wide as they were
    errors: dict[str, float]

    def __str__(self) -> str:
        lines = [f"state: {self.after:,} bytes, from {self.before:,}"]
        if self.left:
            lines.append(f"left as they were: {', '.join(self.left)}")
        if self.errors:
            lines.append("error of each layer's output, with that of the layers before it:")
        return "\n".join([*lines, *(f"{x:9.2%}  {name}" for name, x in self.errors.items())])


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
    before, after = (sum(map(_bytes, each.states())) for each in (program, quantized))
    left = [x.name for x in quantized.parameters() if x.ndim > 1 and _bytes(x) > LARGE * after]
    return QuantizationReport(
        before, after, left, {} if feeds is None else _errors(program, quantized, feeds)
    )


def _bytes(x: Variable) -> int:
    return x.type.count_bytes({})


def _errors(program: Program, quantized: Program, feeds: Feeds) -> dict[str, float]:
    names = _layer_outputs(quantized)
    squares = np.zeros((len(names), 2))  # of the differences, and of the originals
    with _observed(program, list(names)) as exact, _observed(quantized, list(names)) as near:
        for feed in _each(feeds, "feeds"):
            for total, x, y in zip(squares, map(widened, exact(feed)), near(feed), strict=True):
                difference = x - widened(y) if x.shape == y.shape else np.nan
                total += [np.square(z, dtype=float).sum() for z in (difference, x)]
    with np.errstate(all="ignore"):
        errors = np.where(squares[:, 0] == 0, 0, np.sqrt(squares[:, 0] / squares[:, 1]))
    return dict(zip(names.values(), errors.tolist(), strict=True))


def _layer_outputs(program: Program) -> dict[Variable, str]:
    block, names = program.global_block(), {}
    narrow = {x.op: x.name for x in layers_of(block) if x.is_narrow}
    for op in block.ops:
        if not narrow.keys().isdisjoint(all_ops([op])):
            for x in (x for x in op.outputs if is_float(x.dtype)):
                name = narrow.get(op, x.name)
                names[x] = f"{name} for {x.name}" if name in names.values() else name
    return names
