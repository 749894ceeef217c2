"""Nodes that are more than a function of their inputs: control flow, modes and assertions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ... import ops
from ...framework import Variable
from ...framework.block import trace
from ...framework.context import current_block
from ...framework.liveness import dependents
from ...framework.rewrite import replay_ops
from ...framework.types.dtypes import BOOL
from ...ops.control.markers import CustomGradient
from ...ops.tensor.checks import check
from .cells import Cell, values_in

if TYPE_CHECKING:
    from .walk import Walk


def _cells(values: Sequence[Any]) -> list[Any]:
    return [Cell(x) if isinstance(x, Variable) and x.exact is None else x for x in values]


def _function(walk: Walk, module: fx.GraphModule, *captured: Any) -> Callable[..., list[Any]]:
    """A graph as the body of a branch or a loop. Its assertions hold only where it runs."""

    def body(*given: Variable) -> list[Any]:
        outer, walk.conditions = walk.conditions, []
        found = values_in(pytree.tree_leaves(walk.run(module, [*_cells(given), *captured])))
        found = [walk.guarded(x) if isinstance(x, Variable) else x for x in found]
        walk.conditions = outer
        return found

    return body


def _cond(
    walk: Walk,
    node: fx.Node,
    pred: Any,
    if_true: fx.GraphModule,
    if_false: fx.GraphModule,
    operands: Sequence[Any],
) -> list[Any]:
    branches = (_function(walk, branch, *operands) for branch in (if_true, if_false))
    return _cells(ops.cond(ops.cast(values_in(pred), BOOL), *branches))


def _while_loop(
    walk: Walk,
    node: fx.Node,
    test: fx.GraphModule,
    step: fx.GraphModule,
    carried: Sequence[Any],
    captured: Sequence[Any],
) -> list[Any]:
    holds, body = (_function(walk, module, *captured) for module in (test, step))
    return _cells(ops.while_loop(lambda *xs: holds(*xs)[0], body, values_in(carried)))


def _scan(
    walk: Walk,
    node: fx.Node,
    step: fx.GraphModule,
    init: Sequence[Any],
    xs: Sequence[Any],
    captured: Sequence[Any],
) -> list[Any]:
    def body(
        carries: Sequence[Variable], slices: Sequence[Variable]
    ) -> tuple[list[Any], list[Any]]:
        found = _function(walk, step, *captured)(*carries, *slices)
        return found[: len(init)], found[len(init) :]

    carries, ys = ops.scan(body, values_in(init), values_in(xs))
    return _cells([*carries, *ys])


def _map(
    walk: Walk, node: fx.Node, step: fx.GraphModule, xs: Sequence[Any], captured: Sequence[Any]
) -> list[Any]:
    return _scan(walk, node, step, [], xs, captured)


def _set_grad_enabled(walk: Walk, node: fx.Node, enabled: bool) -> None:
    walk.records_gradients = enabled


def _with_grad_enabled(
    walk: Walk, node: fx.Node, enabled: bool, body: fx.GraphModule, *operands: Any
) -> Any:
    before, walk.records_gradients = walk.records_gradients, enabled
    found = walk.run(body, operands)
    walk.records_gradients = before
    return found


def _with_autocast(walk: Walk, node: fx.Node, *arguments: Any) -> Any:
    """Each result is cast to PyTorch's dtype anyway."""
    _device, _dtype, _enabled, _caches, body, *operands = arguments
    return walk.run(body, operands)


def _assert(
    walk: Walk, node: fx.Node, holds: Any, message: str = "an assertion of the model failed"
) -> None:
    fake = node.all_input_nodes[0].meta.get("val") if node.all_input_nodes else None
    excess = walk.symbols.excess(fake.node.expr) if isinstance(fake, torch.SymBool) else None
    if excess is not None:
        walk.require(excess, message)
    elif isinstance(holds := values_in(holds), Variable):
        valid = ops.all(holds)
        walk.conditions.append(lambda x: check(x, valid, message))


def _custom_gradient(walk: Walk, node: fx.Node, *lists: Sequence[Any]) -> list[Any]:
    """Lift the ops that read the stand-ins for cotangents into a rule. See `functions.py`."""
    results, seeds, inputs, gradients = values_in(lists)
    block = current_block()
    changed = dependents(block.ops, seeds)
    inner = [op for op in block.ops if not changed.isdisjoint(op.inputs)]
    read = [*(x for op in inner for x in op.inputs), *gradients]
    saved = [x for x in dict.fromkeys(read) if x not in changed and x not in {*results, *inputs}]
    operands = [*results, *inputs, *saved]

    def rule(*given: Variable) -> list[Variable]:
        values = dict(zip([*seeds, *operands], given, strict=True))
        return replay_ops(inner, values, gradients)

    traced = trace(rule, [(x.name, x.type) for x in [*seeds, *operands]], block.ids)
    return _cells(CustomGradient(rule=traced, results=len(results))(*operands))


# Each takes the walk, the node, and the node's arguments, with cells for its tensors.
NESTED: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "_set_grad_enabled": _set_grad_enabled,
    "wrap_with_set_grad_enabled": _with_grad_enabled,
    "wrap_with_autocast": _with_autocast,
    "aten._assert_scalar": _assert,
    "aten._assert_async": _assert,
    "opgraph.custom_gradient": _custom_gradient,
    **dict.fromkeys(
        [
            *("_enter_autocast", "_exit_autocast", "aten._assert_tensor_metadata"),
            *("aten.sym_constrain_range", "aten.sym_constrain_range_for_size"),
            *("profiler._record_function_enter_new", "profiler._record_function_exit"),
        ],
        lambda *_, **__: None,
    ),
}
