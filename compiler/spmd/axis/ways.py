"""The ways in which an op can run on split values, as its declarations give them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from ....framework import OperatorWithKernel
from ....framework.lowering import Combiner
from ....framework.types.dtypes import BOOL
from ....ops.families import AxisOp
from ....ops.reduce.reduction import ReduceOp
from ....ops.tensor.creation import Full
from ....ops.tensor.indexed import Gather, IndexedOp
from ....ops.tensor.views import Reshape
from .placement import PARTIAL, WHOLE, Placement, Split


class Way(NamedTuple):
    """What an op's inputs must be, and what its outputs then are."""

    needs: Sequence[Placement]
    gives: Placement
    changes: Mapping[str, Any] = {}  # to its attributes
    combiner: Combiner | None = None  # If it is no sum, this makes one of the ranks' results.
    masks: bool = False  # Each rank looks up or writes only the indices that lie in its part.


def whole_way(op: OperatorWithKernel) -> Way:
    return Way([WHOLE] * len(op.inputs), WHOLE)


def way_from(op: OperatorWithKernel, at: int, split: Split) -> Way | None:
    """The way in which its input `at` stays split as it is."""
    if isinstance(op, Reshape):
        after = split.reshaped(op.inputs[0].shape, op.shape)
        return after and Way([split], after)
    if isinstance(op, IndexedOp) and (at, split.axis) == (0, op.axis):
        if split.outer(op.inputs[0].shape) != 1 or op.inputs[0].dtype == BOOL:
            return None
        gives = PARTIAL if isinstance(op, Gather) else split
        return Way([split, *[WHOLE] * (len(op.inputs) - 1)], gives, masks=True)
    if isinstance(op, AxisOp) and split.axis == op.axis:
        return _in_whole_rounds(op, split)
    labels = op.axis_labels()
    return labels and _by_label(op, labels.inputs[at][split.axis], split)


def way_to(op: OperatorWithKernel, split: Split) -> Way | None:
    """The way in which its outputs come out split."""
    if isinstance(op, Reshape):
        before = split.reshaped(op.shape, op.inputs[0].shape)
        return before and Way([before], split)
    if isinstance(op, Full):
        return Way([], split)
    if isinstance(op, AxisOp | IndexedOp) and not isinstance(op, Gather) and split.axis == op.axis:
        return way_from(op, 0, split)
    labels = op.axis_labels()
    if labels is None or len(op.outputs) > 1 or split.axis >= len(labels.output):
        return None
    return _by_label(op, labels.output[split.axis], split)


def _by_label(op: OperatorWithKernel, label: Hashable, split: Split) -> Way | None:
    labels = op.axis_labels()
    if label is None or labels is None:
        return None
    sides = [*zip(op.inputs, labels.inputs, strict=True), (op.outputs[0], labels.output)]
    found = [split.on(list(own).index(label)) if label in own else None for _, own in sides]
    if len({x.shape[own.axis] for (x, _), own in zip(sides, found, strict=True) if own}) > 1:
        return None
    needs: list[Placement] = [x or WHOLE for x in found[:-1]]
    if found[-1]:
        return Way(needs, found[-1])
    if labels.combiner == "add":  # What the terms are added onto must count only once.
        group = next(x for x in op.linear_inputs if any(found[at] for at in x))
        return Way(
            [PARTIAL if at in group and x is WHOLE else x for at, x in enumerate(needs)], PARTIAL
        )
    if not isinstance(op, ReduceOp):
        return None
    changes = {"allow_empty": True} if "allow_empty" in op.attributes else {}
    return Way(needs, WHOLE, changes, labels.combiner)


def _in_whole_rounds(op: AxisOp, split: Split) -> Way | None:
    """Cutting and joining along a split axis need nothing sent, if each piece has all parts."""
    if (names := op.run_lengths()) is None:
        return None

    def own(value: Any) -> Any:
        return tuple(map(own, value)) if isinstance(value, tuple) else split.own_size(value)

    changes = {name: own(getattr(op, name)) for name in names}
    lengths = own(tuple(x.shape[op.axis] for x in (*op.inputs, *op.outputs)))
    if None in (*lengths, *changes.values()):
        return None
    return Way([split] * len(op.inputs), split, changes)
