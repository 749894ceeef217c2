"""Gradients that are zero but for some rows, as an embedding table's is."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from .. import ops
from ..framework.dims import product
from ..framework.dtypes import INT64
from ..framework.variable import Variable
from ..ops.arithmetic import Add
from ..ops.creation import Full, Identity, iota
from ..ops.indexed import Scatter


@dataclass(frozen=True, eq=False)
class SparseGradient:
    """A table of zeros with `rows[i]` added to row `ids[i]`. An id may repeat.

    What updates read of it is named `name.ids`, `.rows`, `.sums` and `.totals`, so that a Trainer
    can put a changed gradient in its place, in a loaded program too.
    """

    name: str
    ids: Variable
    rows: Variable

    @cached_property
    def groups(self) -> Variable:
        """For each id, its rank among the distinct ones."""
        order = ops.argsort(self.ids)
        ordered = ops.gather(self.ids, 0, order)
        previous = ops.gather(ordered, 0, ops.maximum(iota(order.shape[0]) - 1, 0))
        ranks = ops.cumsum(ops.cast(ordered != previous, INT64), 0)
        return ops.scatter(ops.zeros(order.shape, INT64), 0, order, ranks)

    @cached_property
    def sums(self) -> Variable:
        """One row for each distinct id, then zeros. It has the norm of the dense gradient."""
        zeros = ops.zeros(self.rows.shape, self.rows.dtype)
        return _marked(ops.index_add(zeros, 0, self.groups, self.rows), f"{self.name}.sums")

    def totals(self) -> Variable:
        """For each id, its row of the dense gradient."""
        return _marked(ops.index_select(self.sums, 0, self.groups), f"{self.name}.totals")


def _marked(x: Variable, name: str) -> Variable:
    x.block.relabel(x, name)
    return x


def as_sparse(gradient: Variable) -> SparseGradient | None:
    """The ids and rows of a gradient that only adds whole rows to zeros, or else None."""
    ids: list[Variable] = []
    rows: list[Variable] = []
    pending, scatters = [gradient], []
    while pending:
        term = pending.pop()
        op = term.op
        if term.type != gradient.type:
            return None
        if isinstance(op, (Identity, Add)):
            pending.extend(reversed(op.inputs))
        elif isinstance(op, Scatter) and op.whole and op.axis == 0 and op.mode == "add":
            pending.append(op.inputs[0])
            scatters.append(op)
        elif not (isinstance(op, Full) and op.value == 0):
            return None
    for op in scatters:
        _, index, updates = op.inputs
        ids.append(ops.reshape(index, [product(index.shape)]))
        rows.append(ops.reshape(updates, [product(index.shape), *gradient.shape[1:]]))
    if not scatters:
        return None
    all_ids, all_rows = (ops.concat(x) if len(x) > 1 else ops.identity(x[0]) for x in (ids, rows))
    name = gradient.name
    return SparseGradient(name, _marked(all_ids, f"{name}.ids"), _marked(all_rows, f"{name}.rows"))
