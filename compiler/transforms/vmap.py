"""`vmap`: a function of one row, applied to all rows at once.

The op keeps the function as it was written, and decomposes into batched primitives. Whatever is
derived from it, be it a gradient, a test clone or mixed precision, is derived for one row and then
batched, so that every op's own rules hold under `vmap` too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ... import ops
from ...framework import Block, CompositeOp, OperatorWithKernel, Variable, op_function, register
from ...framework.autodiff.backward import differentiate_block
from ...framework.autodiff.forward import Tangents
from ...framework.block import trace
from ...framework.clone import block_for_test
from ...framework.context import current_block
from ...framework.errors import ArgumentError, ProgramError
from ...framework.hints.calls import checked
from ...framework.op_functions import builds_ops
from ...framework.types.dims import Size, product
from ...framework.types.shapes import TensorType, as_axis, as_int, as_size
from ...ops.control.blocks import ControlFlowOp, drop_unused, set_outputs, trace_tree
from ...ops.control.residuals import described
from ...ops.control.tangents import pushed_by, with_tangents
from ...ops.control.trees import layout, leaves, tree_like
from ...ops.operands import as_variable
from .batching import batched


@register
class Vmap(ControlFlowOp, CompositeOp):  # pyright: ignore[reportIncompatibleVariableOverride]
    """Applies `function` to each of `rows` rows of its first `mapped` inputs, and to the others.

    The results are stacked, but the last `summed` are added up. With `same_draws`, all rows draw
    what the function would by itself.
    """

    type = "vmap"
    function: Block
    rows: Size
    mapped: int
    summed: int = 0
    same_draws: bool = False

    @property
    def binds(self) -> None:
        """No dim that the function binds can leave it."""

    def blocks(self) -> Sequence[Block]:
        return OperatorWithKernel.blocks(self)

    def infer(self, *inputs: Variable) -> tuple[TensorType, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        self.rows, mapped = as_size(self.rows), inputs[: self.mapped]
        for x in mapped:
            self.require_equal(x.shape[0], self.rows, f"vmap takes {self.rows} rows, not {x}")
        types = [*map(_row_type, mapped), *(x.type for x in inputs[self.mapped :])]
        self.check_block(self.function, "the function of vmap", types)
        if not (0 <= self.mapped <= len(inputs) and 0 <= self.summed <= len(self.function.outputs)):
            raise ProgramError(
                f"vmap cannot map {self.mapped} inputs and sum {self.summed} results"
            )
        self.body = self._traced(self.decompose)
        return tuple(x.type for x in self.body.outputs)

    def decompose(self, *inputs: Variable) -> list[Variable]:
        return batched(self.function, inputs, self.rows, self.summed, self.same_draws)

    def test_form(self, *inputs: Variable) -> Sequence[Variable]:
        return self.with_blocks(block_for_test)(*inputs)

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        """A stacked result has a mapped cotangent, and a shared input has a summed gradient."""
        given = {at: g for at, g in enumerate(cotangents) if g is not None}
        stacked = [at for at in given if at < len(cotangents) - self.summed]
        shared, reached = [at for at in given if at not in stacked], list[int]()

        def in_order(seeds: Any, inputs: Sequence[Variable]) -> list[Variable]:
            return [*(seeds[at] for at in stacked), *inputs, *(seeds[at] for at in shared)]

        def build(*values: Variable) -> list[Variable]:
            start, end = len(stacked), len(values) - len(shared)
            seeds = dict(zip(given, values[:start] + values[end:], strict=True))
            each = [seeds.get(at) for at in range(len(cotangents))]
            found = differentiate_block(self.function, values[start:end], each, wanted)
            reached.extend(at for at, g in enumerate(found) if g is not None)
            return [g for g in found if g is not None]

        taken = described(in_order(self.function.outputs, self.function.inputs))
        block = trace(build, taken, current_block().ids)
        block.keep_only(block.outputs)
        summed = sum(at >= self.mapped for at in reached)
        op = self.with_attributes(function=block, mapped=len(stacked) + self.mapped, summed=summed)
        gradients = dict(zip(reached, op(*in_order(given, self.inputs)), strict=True))
        return [gradients.get(at) for at in range(len(self.inputs))]

    def push_tangents(self, tangents: Tangents, wanted: Sequence[bool]) -> Tangents:
        takes = [t is not None for t in tangents]
        op = self.with_blocks(lambda function: with_tangents(function, takes, wanted))
        op.mapped += sum(takes[: self.mapped])
        op.summed += sum(wanted[len(wanted) - self.summed :])
        return pushed_by(op, tangents, takes, wanted)


def _row_type(x: Variable) -> TensorType:
    return TensorType(x.shape[1:], x.dtype)


def _mapped(function: Callable[..., Any], xs: Sequence[Variable], same_draws: bool = False) -> Any:
    """The tree that `function` gives for one row of each of `xs`, with all rows in each leaf."""
    block, tree = trace_tree(function, [(x.name, _row_type(x)) for x in xs], "the function of vmap")
    for state, write in block.writes.items():
        raise ProgramError(
            f"vmap cannot assign {state}, since each row would give it another value. Return the "
            "value and assign it outside; for batch norm, use test mode or a group norm",
            write.location,
        )
    set_outputs(block, leaves(tree), [None] * len(leaves(tree)))
    if not block.requests:  # A clone derives those again from their targets.
        drop_unused(block)
    op = Vmap(function=block, rows=xs[0].shape[0], mapped=len(xs), same_draws=same_draws)
    return tree_like(tree, op(*xs, *block.captures))


@op_function
def over_basis(function: Callable[[Variable], Variable], type: TensorType) -> Variable:
    """A linear function of each tensor that has a single 1, with the results stacked."""
    if (count := product(type.shape)) == 1:
        return ops.unsqueeze(function(ops.ones(type.shape, type.dtype)), 0)
    basis = ops.reshape(ops.eye(count, dtype=type.dtype), (count, *type.shape))
    return _mapped(function, [basis], same_draws=True)


def _axis_of_each_leaf(axes: Any, tree: Any, what: str) -> list[int | None]:
    """`axes` is an axis or None for all of the tree, or has such a thing for each of its parts."""
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        axes, tree = ([side[key] for key in sorted(tree, key=repr)] for side in (axes, tree))
    if not isinstance(axes, (tuple, list, dict)):
        return [None if axes is None else as_int(axes, f"each of {what}")] * len(leaves(tree))
    if isinstance(axes, dict) or not isinstance(tree, (tuple, list)) or len(axes) != len(tree):
        raise ArgumentError(f"vmap has the {what} {axes}, which do not fit {layout(tree)}")
    return [
        axis for pair in zip(axes, tree, strict=True) for axis in _axis_of_each_leaf(*pair, what)
    ]


def _moved(x: Variable, source: int, target: int) -> Variable:
    source, target = as_axis(source, x.ndim), as_axis(target, x.ndim)
    return x if source == target else ops.movedim(x, source, target)


@checked
def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies `fn` to each row of its arguments, and stacks the results.

    `in_axes` says along which axis each argument has its rows, or None to pass it as it is: one for
    all, or one for each. `out_axes` says where the results get them. Keywords have no rows.
    """
    if not callable(fn):
        raise ArgumentError(f"vmap takes a function, not {fn!r}; call it as vmap(fn)(x)")

    @builds_ops
    def vmap(*args: Any, **kwargs: Any) -> Any:
        given, axes = leaves(args), _axis_of_each_leaf(in_axes, args, "in_axes")
        xs = {
            at: _moved(as_variable(x), axis, 0)
            for at, (x, axis) in enumerate(zip(given, axes, strict=True))
            if axis is not None
        }
        if not xs:
            raise ArgumentError("vmap needs an argument whose in_axes is not None")

        def on_one_row(*row: Variable) -> Any:
            values = dict(enumerate(given)) | dict(zip(xs, row, strict=True))
            return fn(*tree_like(args, values.values()), **kwargs)

        found = _mapped(on_one_row, list(xs.values()))
        if None in (axes := _axis_of_each_leaf(out_axes, found, "out_axes")):
            raise ArgumentError("every result of vmap gets rows, so out_axes cannot be None")
        pairs = zip(leaves(found), axes, strict=True)
        return tree_like(found, [_moved(y, 0, axis) for y, axis in pairs])  # pyright: ignore[reportArgumentType]

    return vmap
