"""A run of ATen ops as one call of our kernels, which takes and gives PyTorch's tensors."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils import _pytree as pytree

from .... import ops
from ....framework import Block, Program
from ....framework.block import OpIds
from ....framework.context import building_with, without_collector
from ....framework.errors import DTypeError, ProgramError
from ....framework.liveness import all_ops
from ....framework.program import program_guard
from ....framework.types import dims
from ....framework.types.dtypes import BOOL, FLOAT64
from ....framework.types.shapes import TensorType
from ....ops.operands import as_variable
from ..cells import Cell, values_in
from ..sizes import Symbols, as_number
from ..tensors import dtype_of, require_plain
from ..tracing import location_of
from ..walk import Refusal, Walk
from .autograd import Routine
from .kernels import Call

Order = tuple[int, ...] | None  # a tensor's axes as they lie in memory, unless that is their order


class Segment:
    """It is of no use if any nodes are `left`: those must run in PyTorch, between segments."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        mode: FakeTensorMode,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.left: list[fx.Node] = []
        self.refusals: list[Refusal] = []
        self._walk = Walk(Symbols(), mode)
        self._sizes: dict[str, Callable[[Sequence[Any]], int]] = {}  # each reads the arguments
        self._fed: list[tuple[int, Order]] = []  # by the argument's position
        self._written: list[int] = []
        self._orders: list[Order] = []  # of the outputs, and then of the written arguments
        program = Program(default_dtype=dtype_of(torch.get_default_dtype()))
        self._block = Block(program, OpIds())
        with without_collector(), program_guard(program), building_with(block=self._block):
            self._build(nodes)
        self._routine = Routine(self._block)
        self._draws = any(op.random for op in self._block.ops)
        self._is_number = [not isinstance(x.meta["val"], torch.Tensor) for x in outputs]
        del self._walk

    def __call__(self, *arguments: Any) -> list[Any]:
        if self._written:
            self._require_apart(arguments)
        sizes = {name: read(arguments) for name, read in self._sizes.items()}
        seed = int(torch.randint(2**62, ())) if self._draws else 0
        tensors = [self._feed(arguments[at], at, order) for at, order in self._fed]
        found = [
            x if order is None else x.permute(np.argsort(order).tolist())
            for x, order in zip(self._routine(Call(sizes, seed), tensors), self._orders)  # noqa: B905
        ]
        for at, value in zip(self._written, found[len(self.outputs) :], strict=True):
            _write(arguments[at], value)
        return [x.item() if is_number else x for x, is_number in zip(found, self._is_number)]  # noqa: B905

    def _feed(self, x: Any, at: int, order: Order) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            return torch.from_numpy(np.array(x))
        if at in self._written and torch.is_grad_enabled():  # The gradient may need the old value.
            x = x.clone()
        return x if order is None else x.permute(order)

    def _require_apart(self, arguments: Sequence[Any]) -> None:
        """Dynamo does not check that the next call's tensors overlap as the first one's did."""
        spans = {at: _span(x) for at, x in enumerate(arguments) if _is_dense(x)}
        for at in self._written:
            start, end = spans[at]
            if sum(low < end and start < high for low, high in spans.values()) > 1:
                raise ProgramError(
                    "compiled code writes to a tensor that overlaps another of its arguments; "
                    "pass a clone of one"
                )

    # Building

    def _build(self, nodes: Sequence[fx.Node]) -> None:
        fakes = [x.meta.get("val") for x in self.inputs]
        self._declare_dims(fakes)
        values = {x: self._input(at, x, fakes[at]) for at, x in enumerate(self.inputs)}
        given = [*values.values()]
        shared = [given[at] for at in _sharing_memory(fakes)]
        for node in nodes:
            before = values_in(shared)
            values[node] = self._convert(node, *fx.map_arg((node.args, node.kwargs), values.get))
            if any(map(operator.is_not, before, values_in(shared))):  # Other cells would miss it.
                self.left.append(node)
        if self.left:
            return
        self._written = [at for at, x in enumerate(given) if isinstance(x, Cell) and x.was_written]
        for node in [*self.outputs, *(self.inputs[at] for at in self._written)]:
            self._output(values_in(values[node]), node.meta["val"])
        if self._walk.conditions:
            self._block.outputs.append(self._walk.guarded(ops.ones((), BOOL)))
        self._block.keep_only(self._block.outputs)

    def _declare_dims(self, fakes: Sequence[Any]) -> None:
        """A named dim for each size and number that the others do not give."""
        symbols, sizes = self._walk.symbols, []
        for at, fake in enumerate(fakes):
            if isinstance(fake, torch.Tensor):
                for axis, size in enumerate(fake.shape):
                    sizes.append((size, lambda xs, at=at, axis=axis: xs[at].shape[axis]))
            else:
                sizes.append((fake, operator.itemgetter(at)))
        symbolic = [pair for pair in sizes if isinstance(pair[0], torch.SymInt)]
        for size, read in sorted(symbolic, key=lambda pair: not pair[0].node.expr.is_Symbol):
            if symbols.size(size) is not None:
                continue
            dim = self._dim(lambda xs, read=read: max(read(xs), 0))
            if not statically_known_true(size >= 0):  # No dim is negative.
                dim -= self._dim(lambda xs, read=read: max(-read(xs), 0))
            symbols[size.node.expr] = dim

    def _dim(self, read: Callable[[Sequence[Any]], int]) -> dims.Size:
        self._sizes[name := f"size_{len(self._sizes)}"] = read
        return dims.symbol(name)

    def _input(self, at: int, node: fx.Node, fake: Any) -> Any:
        if isinstance(fake, torch.SymInt):
            return self._walk.symbols.size(fake)
        if isinstance(fake, (torch.SymFloat, torch.SymBool)):
            self._fed.append((at, None))
            dtype = FLOAT64 if isinstance(fake, torch.SymFloat) else BOOL
            return as_number(self._block.add_input(node.name, TensorType((), dtype)))
        if not isinstance(fake, torch.Tensor):
            is_attribute = node.op == "get_attr"
            return getattr(node.graph.owning_module, str(node.target)) if is_attribute else fake
        try:
            require_plain(fake)
        except DTypeError:  # Whatever reads it is refused.
            return Cell(ops.zeros(()))
        self._fed.append((at, order := _order_of(fake)))
        shape = tuple(self._walk.symbols.declare(fake.shape[i]) for i in order or range(fake.ndim))
        x = self._block.add_input(node.name, TensorType(shape, dtype_of(fake.dtype)))
        return Cell(x if order is None else ops.transpose(x, np.argsort(order).tolist()))

    def _convert(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        walk, start = self._walk, len(self._block.ops)
        found = walk.call(node, args, kwargs)
        read = [x.meta.get("val") for x in node.all_input_nodes]
        made = node.meta.get("val")
        for x in pytree.tree_leaves([made, *read]):
            if isinstance(x, torch.Tensor) and not x.is_cpu:
                walk.refusals[:] = [Refusal(node, f"it is on {x.device.type}", location_of(node))]
        # A size that depends on values would have to pass from a forward run to a backward one.
        binds = any(op.binds for op in all_ops(self._block.ops[start:]))
        if binds or walk.refusals or _new_sizes(made, read):
            self.left.append(node)
            self.refusals += walk.refusals
            walk.refusals.clear()
        return found

    def _output(self, value: Any, fake: Any) -> None:
        order = _order_of(fake) if isinstance(fake, torch.Tensor) else None
        x = ops.cast(value, FLOAT64) if isinstance(fake, torch.SymFloat) else as_variable(value)
        self._block.outputs.append(x if order is None else ops.transpose(x, order))
        self._orders.append(order)


def _new_sizes(made: Any, read: Sequence[Any]) -> bool:
    def unknown(tree: Any) -> set[Any]:
        sized = (x for x in pytree.tree_leaves(tree) if isinstance(x, (torch.Tensor, torch.SymInt)))
        return {symbol for x in sized for symbol in free_unbacked_symbols(x)}

    return not unknown(made) <= unknown(read)


def _sharing_memory(fakes: Sequence[Any]) -> list[int]:
    stored = {at: x.untyped_storage() for at, x in enumerate(fakes) if _is_dense(x)}
    counts = Counter(stored.values())
    return [at for at, storage in stored.items() if counts[storage] > 1]


def _is_dense(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def _order_of(fake: torch.Tensor) -> Order:
    return None if is_contiguous_or_false(fake) else fake.dim_order()


def _span(x: torch.Tensor) -> tuple[int, int]:
    """The address of the tensor's first byte, and of the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize * bool(x.numel())


def _write(x: torch.Tensor, value: torch.Tensor) -> None:
    """A parameter can only have been written through `detach`, which autograd does not see."""
    (x.detach() if x.is_leaf and x.requires_grad else x).copy_(value)
