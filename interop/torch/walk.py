"""Builds the ops for a graph of ATen ops, one node after another."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from ... import ops
from ...framework import Variable
from ...framework.context import building, building_with
from ...framework.errors import Error, Location, ProgramError, ShapeError
from ...framework.types.dims import Size
from ...framework.types.dtypes import BOOL, is_float
from ...ops.tensor.checks import Check
from . import converters  # noqa: F401
from .cells import Cell, ViewCell, unrecorded, values_in
from .nested import NESTED
from .sizes import ARITHMETIC, Symbols
from .table import Converter, Result, Storage, converter_for, name_of
from .tensors import dtype_of, require_plain, share_memory, to_array
from .tracing import decomposition_of, location_of, traced

# Without autograd these still give the tensor itself, with its gradient, if they change nothing.
_MAY_GIVE_SELF = ("aten.contiguous", "aten.to", "aten.type_as")


@dataclass(frozen=True)
class Refusal:
    """A node that could not be converted."""

    node: fx.Node
    reason: str  # empty if we simply lack the op
    location: Location | None

    @property
    def name(self) -> str:
        return name_of(self.node.target)

    def __str__(self) -> str:
        where = f" at {self.location}" if self.location else ""
        return f"{self.name}{where}{f': {self.reason}' if self.reason else ''}"


class Walk:
    """One conversion. It goes on past a node that it must refuse, so that all can be listed.

    A tensor's node becomes a `Cell`, and a number's a number, a dim or a weakly typed variable.
    """

    def __init__(self, symbols: Symbols, mode: FakeTensorMode) -> None:
        self.symbols, self.mode = symbols, mode
        self.refusals: list[Refusal] = []
        self.records_gradients = True
        self.conditions: list[Callable[[Variable], Variable]] = []  # each guards a result
        self._expanding: list[OpOverload] = []

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """What the graph returns, given a value for each placeholder."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(found, torch.Tensor)
                values[node] = Cell(ops.constant(to_array(found))) if is_tensor else found
            elif node.op == "call_function":
                values[node] = self.call(node, *fx.map_arg((node.args, node.kwargs), values.get))
        return fx.map_arg(module.graph.output_node().args[0], values.get)

    def require(self, excess: Size, message: str) -> None:
        """Let a run go ahead only if `excess` is 0."""
        if excess != 0:
            self.conditions.append(
                lambda x: Check(message=message, zero=excess)(x, ops.ones((), BOOL))
            )

    def guarded(self, x: Variable) -> Variable:
        """`x`, which a run gives only if the graph's assertions hold."""
        for condition in self.conditions:
            x = condition(x)
        return x

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The value of one node, given those of its arguments."""
        place = {"location": location_of(node) or building.location, "name_scope": _scope_of(node)}
        with nullcontext() if self._expanding else building_with(**place):
            try:
                return self._apply(node, args, kwargs)
            except Error as error:
                self.refusals.append(Refusal(node, error.message, building.location))
                return pytree.tree_map(self._stand_in, node.meta.get("val"))

    def _apply(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op, fake = node.target, node.meta.get("val")
        if op is operator.getitem:
            return None if args[0] is None else args[0][args[1]]
        if isinstance(fake, torch.SymInt) and (size := self.symbols.size(fake)) is not None:
            return size
        if nested := NESTED.get(name_of(op)):
            return nested(self, node, *args, **kwargs)
        if op in ARITHMETIC:
            return ARITHMETIC[op](*args)
        if not isinstance(op, OpOverload):
            raise ProgramError("")
        for x in pytree.tree_leaves([fake, *(x.meta.get("val") for x in node.all_input_nodes)]):
            if isinstance(x, torch.Tensor):
                require_plain(x)
        refusal = ProgramError("")
        if converter := converter_for(op):
            try:
                return self._convert(converter, node, op, _by_name(op, args, kwargs))
            except Error as error:
                if not converter.decomposes:
                    raise
                refusal = error
        return self._expand(node, op, pytree.tree_leaves((args, kwargs)), refusal)

    def _convert(
        self, converter: Converter, node: fx.Node, op: OpOverload, given: dict[str, Any]
    ) -> Any:
        fake, records = node.meta.get("val"), self.records_gradients
        arguments = {k: x if k in converter.cells else values_in(x) for k, x in given.items()}
        arguments |= {k: dtype_of(x) for k, x in given.items() if isinstance(x, torch.dtype)}
        source = next(iter(given), "")

        def build(**changes: Variable) -> Any:
            used = arguments | changes
            found = converter(
                op, used, result=partial(self._result, fake), storage=partial(self._storage, node)
            )
            if not changes:
                _require_used_results(node, found)
                found = self._fitted(found, fake)
            if records or (name_of(op) in _MAY_GIVE_SELF and found is used[source]):
                return found
            return pytree.tree_map_only(Variable, _detached, found)

        found, targets, base = build(), _written(op, given), given.get(source)
        if targets:
            for cell, value in zip(targets, pytree.tree_leaves(found), strict=True):
                cell.write(value if records else unrecorded(cell.read(), value))
            return targets[0] if len(targets) == 1 else targets
        if not isinstance(base, Cell) or not (_may_alias(op) or found is base.read()):
            return _cells(found, fake)
        if isinstance(found, Variable):
            is_alias = partial(self._is_alias, node, op)
            return ViewCell(found, base, lambda x: build(**{source: x}), is_alias)
        return [
            ViewCell(part, base, lambda x, at=at: build(**{source: x})[at], lambda: True)
            for at, part in enumerate(found)
        ]

    def _result(self, fake: Any) -> Result:
        first = pytree.tree_leaves(fake)[0]
        return Result(tuple(map(self.symbols.size, first.shape)), dtype_of(first.dtype))

    def _storage(self, node: fx.Node) -> Storage:
        fake = node.all_input_nodes[0].meta["val"]
        sizes: list[Any] = [self.symbols.size(x) for x in (fake.storage_offset(), *fake.stride())]
        if any(size is None for size in sizes):
            raise ShapeError("the strides of its input are not known")
        return Storage(tuple(sizes[1:]), sizes[0])

    def _fitted(self, found: Any, fake: Any) -> Any:
        """A converter's results in PyTorch's dtypes. Their shapes must be PyTorch's."""
        if isinstance(fake, (tuple, list)):
            return [self._fitted(*pair) for pair in zip(found, fake, strict=True)]
        if not isinstance(fake, torch.Tensor) or found is None:
            return found
        sizes = list(zip(found.shape, fake.shape, strict=False))
        if found.ndim != fake.ndim or any(type(a) is type(b) is int and a != b for a, b in sizes):
            raise ShapeError(
                f"it gives {found.type}, where PyTorch has the shape {list(fake.shape)}"
            )
        for ours, theirs in sizes:
            if isinstance(theirs, torch.SymInt) and self.symbols.size(theirs) is None:
                self.symbols[theirs.node.expr] = ours
        found = ops.cast(found, dtype_of(fake.dtype))
        return found if found.exact is None else ops.identity(found)

    def _is_alias(self, node: fx.Node, op: OpOverload) -> bool:
        """Whether the node's result is a view. For `reshape` and its kin, the strides decide."""
        if torch.Tag.inplace_view in op.tags or (_may_alias(op) and not op._can_decompose()):
            return True
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        with self.mode:
            return share_memory(args[0], pytree.tree_leaves(op(*args, **kwargs))[0])

    def _expand(self, node: fx.Node, op: OpOverload, values: Sequence[Any], refusal: Error) -> Any:
        """Convert PyTorch's decomposition of the node, or raise `refusal`."""
        if (function := decomposition_of(op)) is None or op in self._expanding:
            raise refusal
        leaves, layout = pytree.tree_flatten((node.args, node.kwargs))
        places = [at for at, x in enumerate(leaves) if isinstance(x, fx.Node)]

        def decomposed(*fakes: Any) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(places, fakes, strict=True))
            args, kwargs = pytree.tree_unflatten(given.values(), layout)
            return pytree.tree_leaves(function(*args, **kwargs))

        guards = self.mode.shape_env.guards if self.mode.shape_env else []
        known, start = len(guards), len(self.refusals)
        try:
            module = traced(decomposed, [leaves[at].meta["val"] for at in places], self.mode)
        except Exception as error:  # It needs values, say, or takes only some arguments.
            raise refusal from error
        self._expanding.append(op)
        try:
            found = self.run(module, [values[at] for at in places])
        finally:
            self._expanding.pop()
        if inner := self.refusals[start:]:
            del self.refusals[start:]
            lacking = f"it needs {inner[0].name}" if inner[0].name != name_of(op) else ""
            raise ProgramError(refusal.message or inner[0].reason or lacking)
        for guard in guards[known:]:
            self._assume(guard.expr, op)
        is_single = not isinstance(node.meta.get("val"), (tuple, list))
        return found[0] if is_single and found else found

    def _assume(self, condition: Any, op: OpOverload) -> None:
        """A decomposition has branched on sizes. Tests against 0 and 1 only choose strides."""
        excess = self.symbols.excess(condition)
        if excess is not None and condition.rel_op != "!=":
            remedy = "import the model with an example of these sizes"
            self.require(excess, f"{name_of(op)} was converted for other sizes; {remedy}")

    def _stand_in(self, fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return self.symbols.declare(fake) if isinstance(fake, torch.SymInt) else ops.zeros(())
        try:
            return Cell(ops.zeros([*map(self.symbols.declare, fake.shape)], dtype_of(fake.dtype)))
        except Error:  # Whatever reads it is refused for its dtype.
            return Cell(ops.zeros(()))


def _detached(x: Variable) -> Variable:
    return ops.stop_gradient(x) if is_float(x.dtype) else x


def _require_used_results(node: fx.Node, found: Any) -> None:
    """A converter may give None for a result that only PyTorch's own backward pass reads."""
    for user in node.users:
        at: Any = user.args[1] if user.target is operator.getitem and user.users else None
        if at is not None and found[at] is None:
            raise ProgramError(f"its result {at} is not supported")


def _cells(found: Any, fake: Any) -> Any:
    if isinstance(found, list):
        return [_cells(*pair) for pair in zip(found, fake, strict=True)]
    return Cell(found) if isinstance(fake, torch.Tensor) and found is not None else found


def _by_name(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        x.name: args[at] if at < len(args) else kwargs.get(x.name, x.default_value)
        for at, x in enumerate(op._schema.arguments)
    }


def _may_alias(op: OpOverload) -> bool:
    return bool(op._schema.arguments and op._schema.arguments[0].alias_info)


def _written(op: OpOverload, given: dict[str, Any]) -> list[Cell]:
    """The cells that get the op's results. `t_` and its kin only make a view, under a new node."""
    if torch.Tag.inplace_view in op.tags:
        return []
    written = (
        x for at, x in enumerate(op._schema.arguments) if x.is_out or (x.is_write and not at)
    )
    return pytree.tree_leaves([given[x.name] for x in written])


def _scope_of(node: fx.Node) -> str:
    """The path of the module that made the node, such as `layer1.0.`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return f"{paths[-1]}." if paths and paths[-1] else ""
