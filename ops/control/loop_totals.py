"""Sums over a loop's trips, such as a weight's gradient, computed after the loop.

A recurrent weight's gradient is the sum of one small matrix product for each trip, which is slow.
If the loop stacks the operands instead, one large product after it gives the same sum. A linear op
on such a sum moves out of the loop with it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...framework import OperatorWithKernel, Variable
from ...framework.rewrite import copy_op
from ...framework.types.dims import Size, estimate, is_at_most, product
from ..linalg.contraction import Contract, contract
from ..math.elementwise import where
from ..reduce.reduction import Sum, sum
from ..tensor.creation import Full, constant
from ..tensor.indexed import Scatter
from ..tensor.views import Reshape, transpose
from .residuals import Trip

LARGEST_STACKED = 1 << 14  # in elements, of a value that is stacked only to be summed


class Totals:
    """Decides how each of `values` is summed over all trips: in the loop, or after it.

    The loop must stack the `stacked` values, and add up the `accumulated` ones in carries.
    """

    def __init__(self, trip: Trip, values: Sequence[Variable], may_stack: bool = True) -> None:
        self.trip = trip
        # For each value whose op runs after the loop: the positions of the inputs that it takes
        # summed, and those that it takes stacked. Any other input is the same on every trip.
        self.after: dict[Variable, tuple[Sequence[int], Sequence[int]]] = {}
        for op in trip.ops if may_stack else ():
            if all(map(trip.can_stack, (*op.inputs, *op.outputs))) and (form := self._form(op)):
                self.after[op.outputs[0]] = form
        summed, stacked = dict.fromkeys(values), {}
        self.ops: list[OperatorWithKernel] = []
        for op in reversed(trip.ops):
            if op.outputs and op.outputs[0] in summed and op.outputs[0] in self.after:
                self.ops.append(op)
                sums, stacks = self.after[op.outputs[0]]
                summed.update(dict.fromkeys(op.inputs[position] for position in sums))
                stacked.update(dict.fromkeys(op.inputs[position] for position in stacks))
        self.ops.reverse()
        self.stacked: list[Variable] = list(stacked)
        self.accumulated = [x for x in summed if x not in self.after]

    def _form(self, op: OperatorWithKernel) -> tuple[Sequence[int], Sequence[int]] | None:
        """How `op` would run after the loop, if it can and if that saves work."""
        if not op.symbols.isdisjoint(self.trip.binders):
            return None
        saves = any(x in self.after for x in op.inputs)
        fixed = [x in self.trip.outside for x in op.inputs]
        if isinstance(op, Full) and op.value == 0:
            return (), ()
        if isinstance(op, Contract):
            return ([fixed.index(False)], ()) if fixed.count(True) == 1 else ((), (0, 1))
        if isinstance(op, Scatter) and op.whole and op.mode == "add":
            return (0,), (1, 2)
        if not saves:
            return ((), (0,)) if isinstance(op, Sum) and self._may_stack(op.inputs[0]) else None
        for group in op.linear_inputs if len(op.outputs) == 1 and not op.can_fail else ():
            if all(is_fixed or at in group for at, is_fixed in enumerate(fixed)):
                return group, ()
        return None

    def _may_stack(self, x: Variable) -> bool:
        """A small value costs less to store than to sum on each trip. A product stacks its own."""
        operands = (y for op in self.trip.ops if isinstance(op, Contract) for y in op.inputs)
        return estimate(product(x.shape)) <= LARGEST_STACKED or any(x is y for y in operands)

    def build(
        self,
        length: Size,
        accumulated: Mapping[Variable, Variable],
        stacks: Mapping[Variable, Variable],
        outside: Mapping[Variable, Variable],
    ) -> dict[Variable, Variable]:
        """Add the ops that follow the loop, and give each value's sum."""
        totals = dict(accumulated)
        for op in self.ops:
            sums, stacked = self.after[op.outputs[0]]
            inputs = [
                (totals if position in sums else stacks if position in stacked else outside)[x]
                for position, x in enumerate(op.inputs)
            ]
            total = _over_trips(op, inputs) if stacked else copy_op(op, inputs)[0]
            if len(sums) + len(stacked) < len(inputs) and not is_at_most(1, length):
                # Without a trip the sum is 0, even if the factor that was taken out is infinite.
                total = where(constant(length) > 0, total, 0)
            totals[op.outputs[0]] = total
        return totals


def _over_trips(op: OperatorWithKernel, inputs: Sequence[Variable]) -> Variable:
    """`op` on inputs that have the trips as one more axis, summed over that axis too."""
    if isinstance(op, Contract):
        (first, second, result), trip = op.labels, op.spare_label
        return contract(f"{trip}{first},{trip}{second}->{result}", *inputs)
    if isinstance(op, Scatter):
        base, index, updates = inputs
        order = [*range(1, op.axis + 1), 0, *range(op.axis + 1, updates.ndim)]
        return op(base, index, transpose(updates, order) if op.axis else updates)
    assert isinstance(op, Sum)
    total = sum(inputs[0], [0, *(axis + 1 for axis in op.axes)])
    return Reshape(shape=op.outputs[0].shape)(total) if op.keepdims else total
