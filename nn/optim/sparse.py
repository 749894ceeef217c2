"""Gradients that are zero but for some rows, as an embedding table's is."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from ... import ops
from ...framework import Block, OperatorWithKernel, Variable
from ...framework.context import Role
from ...framework.types.dims import product
from ...framework.types.dtypes import INT64
from ...ops.math.arithmetic import Add
from ...ops.tensor.creation import Full, Identity, iota
from ...ops.tensor.indexed import Gather, Scatter

_Scalings: TypeAlias = tuple[OperatorWithKernel, ...]  # each scales its first input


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
    terms = _scattered_terms(gradient)
    if not terms:
        return None
    ids: list[Variable] = []
    rows: list[Variable] = []
    for scatter, later in terms:
        _, index, updates = scatter.inputs
        ids.append(ops.reshape(index, [product(index.shape)]))
        rows.append(ops.reshape(updates, [product(index.shape), *gradient.shape[1:]]))
        for op in later:
            rows[-1] = op(rows[-1], *(_rows_of(x, ids[-1], gradient) for x in op.inputs[1:]))
    all_ids, all_rows = (ops.concat(x) if len(x) > 1 else ops.identity(x[0]) for x in (ids, rows))
    name = gradient.name
    return SparseGradient(name, _marked(all_ids, f"{name}.ids"), _marked(all_rows, f"{name}.rows"))


def _scattered_terms(gradient: Variable) -> list[tuple[Scatter, _Scalings]] | None:
    """The scatters whose sum is `gradient`, each with the ops that then scale it."""
    terms: list[tuple[Scatter, _Scalings]] = []
    pending: list[tuple[Variable, _Scalings]] = [(gradient, ())]
    while pending:
        term, later = pending.pop()
        op = term.op
        if term.shape != gradient.shape:
            return None
        if isinstance(op, (Identity, Add)):
            pending.extend((x, later) for x in reversed(op.inputs))
        elif isinstance(op, Scatter) and op.whole and op.axis == 0 and op.mode == "add":
            pending.append((op.inputs[0], later))
            terms.append((op, later))
        elif op and op.is_elementwise and (0,) in op.linear_inputs:  # A row of zeros stays one.
            pending.append((op.inputs[0], (op, *later)))
        elif not (isinstance(op, Full) and op.value == 0):
            return None
    return terms


def _rows_of(factor: Variable, ids: Variable, table: Variable) -> Variable:
    """What a factor that broadcasts to the table's shape is at the rows `ids`."""
    has_rows = factor.ndim == table.ndim and factor.shape[0] != 1
    return ops.index_select(factor, 0, ids) if has_rows else factor


def tables_in(block: Block) -> set[Variable]:
    """The state that is looked up by ids, itself or after ops that read no input."""
    found: set[Variable] = set()

    def visit(ops: Iterable[OperatorWithKernel], made_of: dict[Variable, set[Variable]]) -> None:
        for op in ops:
            if isinstance(op, Gather) and op.whole and op.axis == 0:
                found.update(made_of.get(op.inputs[0], ()))
            for inner in op.blocks():  # A block's last inputs are its op's last inputs.
                pairs = zip(reversed(inner.inputs), reversed(op.inputs), strict=False)
                visit(inner.ops, {x: made_of[outer] for x, outer in pairs if outer in made_of})
            if all(x in made_of for x in op.inputs):
                sources = set().union(*(made_of[x] for x in op.inputs))
                made_of.update(dict.fromkeys(op.outputs, sources))

    forward = (op for op in block.ops if op.role is Role.FORWARD)
    visit(forward, {x: {x} for x in block.program.states()})
    return found
