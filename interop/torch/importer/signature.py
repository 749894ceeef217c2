"""The inputs, dims and outputs of an exported model, under the names that its author gave them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ....framework import Variable
from ....framework.declare import data
from ....framework.errors import DTypeError
from ....framework.types import dims
from ....framework.types.dims import Size
from ....framework.types.dtypes import INT64
from ..cells import Cell
from ..sizes import Symbols, as_number
from ..tensors import dtype_of, require_plain
from ..tracing import fake_mode_of


def fake_mode(exported: ExportedProgram) -> FakeTensorMode:
    return fake_mode_of(node.meta.get("val") for node in exported.graph.nodes) or FakeTensorMode()


def _paths(layout: Any) -> list[list[str]]:
    """For each leaf of a tree, the keys and positions that lead to it."""
    if layout.is_leaf():
        return [[]]
    children, keys = layout.children(), layout.context
    if isinstance(keys, type):
        keys = getattr(keys, "_fields", None)
    elif isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass's fields
        keys = keys[0]
    if not isinstance(keys, Sequence) or len(keys) != len(children):
        keys = range(len(children))
    return [
        [str(key), *rest]
        for key, child in zip(keys, children, strict=True)
        for rest in _paths(child)
    ]


def output_names(exported: ExportedProgram) -> list[str]:
    """`logits` for a dict's or a dataclass's item, `output.0` for a tuple's, or else `output`."""
    paths = _paths(exported.call_spec.out_spec)
    return [
        ".".join(path if path and not path[0].isdecimal() else ["output", *path]) for path in paths
    ]


def _arguments(exported: ExportedProgram) -> dict[str, Any]:
    """The example's leaves, as fakes, by name. Those inside an argument get names like `pair.0`."""
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    nodes = zip(exported.graph_signature.input_specs, exported.graph.nodes, strict=False)
    fakes = [node.meta.get("val") for spec, node in nodes if spec.kind is InputKind.USER_INPUT]
    found = {}
    for (side, key, *rest), fake in zip(_paths(exported.call_spec.in_spec), fakes, strict=True):
        if side == "0":
            key = names[int(key)] if int(key) < len(names) else f"input_{key}"
        found[".".join([key, *rest])] = fake
    return found


def assumptions(exported: ExportedProgram, symbols: Symbols) -> Iterator[tuple[Size | None, str]]:
    """What makes `forward` take the example's path: each a size that must be 0, and in words."""
    for size, bounds in exported.range_constraints.items():
        if (dim := symbols.get(size)) is None:
            continue
        low, high = bounds.lower, bounds.upper
        if isinstance(low, sympy.Integer) and low > 2:  # `torch.export` takes 2 for any size.
            yield dims.maximum(int(low) - dim, 0), f"{dim} >= {low}"
        if isinstance(high, sympy.Integer):
            yield dims.maximum(dim - int(high), 0), f"{dim} <= {high}"
    if (environment := fake_mode(exported).shape_env) is None:
        return
    # With `Dim.AUTO`, a branch on sizes leaves a guard, of which the graph shows nothing.
    names = {str(symbol): str(dim) for symbol, dim in symbols.items()}
    for guard in dict.fromkeys(environment.replace(x.expr) for x in environment.guards):
        if environment._maybe_evaluate_static(guard, axioms=()) is not sympy.true:  # by the bounds
            text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard))
            yield symbols.excess(guard), text


class Inputs:
    """Declares a model's inputs, once for both of its modes."""

    def __init__(self) -> None:
        self._declared: dict[str, Variable] = {}

    def symbols_for(self, exported: ExportedProgram) -> Symbols:
        """A named dim for each symbol that is the size of an input."""
        symbols, environment = Symbols(), fake_mode(exported).shape_env
        sizes = [
            (f"{name}.{axis}", size.node.expr)
            for name, fake in _arguments(exported).items()
            for axis, size in enumerate(getattr(fake, "shape", ()))
            if isinstance(size, torch.SymInt)
        ]
        chosen = {
            environment.replace(symbol): name
            for symbol, sources in (environment.var_to_sources.items() if environment else ())
            for source in sources
            if environment
            and (name := environment.source_name_to_debug_name.get(source.name, "")).isidentifier()
        }
        for name, size in sorted(sizes, key=lambda pair: not pair[1].is_Symbol):
            if symbols.size(size) is None:
                symbols[size] = dims.symbol(chosen.get(size, name))
        return symbols

    def declare(self, exported: ExportedProgram, symbols: Symbols) -> list[Any]:
        """The value of each argument. One that is no tensor keeps the example's value."""
        return [self._value(name, fake, symbols) for name, fake in _arguments(exported).items()]

    def _value(self, name: str, fake: Any, symbols: Symbols) -> Any:
        if isinstance(fake, torch.SymInt):
            return as_number(self._input(name, (), INT64))
        if not isinstance(fake, torch.Tensor):
            return fake
        try:
            require_plain(fake)
        except DTypeError as error:
            raise DTypeError(f"cannot import the input {name}: {error.message}") from None
        shape = [symbols.declare(x) for x in fake.shape]
        return Cell(self._input(name, shape, dtype_of(fake.dtype)))

    def _input(self, name: str, shape: Sequence[Any], dtype: Any) -> Variable:
        if name not in self._declared:
            self._declared[name] = data(name, shape, dtype)
        return self._declared[name]
