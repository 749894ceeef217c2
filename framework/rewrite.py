"""The one way to copy a graph. Every pass, clone and gradient that needs a copy is a rule on it.

A rule is called for each op in order, with the new variables that the op's inputs have become. It
builds what replaces the op and returns the results, or returns None to keep the op. For example:

    def drop_double_negations(graph):
        def rule(op, inputs):
            if isinstance(op, Negative) and isinstance(inputs[0].op, Negative):
                return inputs[0].op.inputs

        return rewrite(graph, rule, nested=drop_double_negations)

The rewriter does the rest. What a rule builds gets the op's source line, role, stage and name
scope, and its results get the old names. An op that is kept also keeps its id, and so its draws.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from .block import Block, OpIds
from .context import Role, building, building_with, current_block
from .liveness import needed_ops
from .operator import OperatorWithKernel
from .variable import Variable

T = TypeVar("T")

Values: TypeAlias = dict[Variable, Variable]  # what each old variable has become
Rule: TypeAlias = Callable[[OperatorWithKernel, list[T]], Sequence[T] | None]
Pass: TypeAlias = Callable[[Block], Block]


def rewrite(source: Block, rule: Rule[Variable] | None = None, nested: Pass | None = None) -> Block:
    """A new graph of what `rule` makes of the needed ops. `nested` is applied to inner blocks."""
    block, values = empty_like(source)
    rewrite_ops(block, needed_ops(source.ops, source.outputs), values, rule, nested)
    return close(block, [values[x] for x in source.outputs])


def prune(source: Block, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Block:
    """The graph of the ops that lead from `inputs` to `outputs`, and to the writes of state."""
    block, values = empty_like(source, inputs)
    rewrite_ops(block, needed_ops(source.ops, outputs), values)
    block.outputs = [values[x] for x in outputs]
    return block


def replay(
    source: Block, inputs: Sequence[Variable], rule: Rule[Variable] | None = None
) -> list[Variable]:
    """Copy a closed block's ops into the current block, on `inputs`, and give its outputs."""
    given = dict(zip(source.inputs, map(current_block().resolve, inputs), strict=True))
    return replay_ops(source.ops, given, source.outputs, rule)


def replay_ops(
    ops: Sequence[OperatorWithKernel],
    given: Mapping[Variable, Variable],
    outputs: Sequence[Variable],
    rule: Rule[Variable] | None = None,
) -> list[Variable]:
    """Copies of `outputs` in the current block, made by `ops` from the `given` values."""
    values = dict(given)
    rewrite_ops(current_block(), needed_ops(ops, outputs, given), values, rule, replayed=True)
    return [values[x] for x in outputs]


def empty_like(
    source: Block, inputs: Sequence[Variable] | None = None, ids: OpIds | None = None
) -> tuple[Block, Values]:
    """A block without ops that takes the inputs of `source`, or `inputs`, and their values."""
    # New ops take no id that a kept one has, and so do not repeat its draws.
    block = Block(current_block().program if ids else source.program, ids or replace(source.ids))
    block.counters = dict(source.counters)  # New names take none that a later op brings along.
    taken = source.inputs if inputs is None else inputs
    values = {x: block.add_input(x.name, x.type) for x in taken}
    for old, new in values.items():
        new.shards = old.shards
    return block, values


def close(block: Block, outputs: Iterable[Variable]) -> Block:
    """Give the block its outputs, and drop the ops that they do not need."""
    block.outputs = list(outputs)
    block.keep_only(block.outputs)
    return block


def rewrite_ops(
    block: Block,
    ops: Iterable[OperatorWithKernel],
    values: dict[Variable, T],
    rule: Rule[T] | None = None,
    nested: Pass | None = None,
    replayed: bool = False,
) -> None:
    """Add to `block` what `rule` makes of `ops`, and to `values` what their outputs become.

    `replayed` ops are part of something else, so they get new names and the caller's role, unless
    they are of a gradient.
    """
    role, scope, calls = building.role, building.name_scope, building.recomputed_in
    stage = building.stage
    with building_with(
        block=block, role=role, location=None, name_scope=scope, recomputed_in=calls, stage=stage
    ):
        for op in ops:
            building.location = op.location
            building.recomputed_in = calls * replayed + op.recomputed_in
            building.stage = stage if replayed and op.pipeline_stage is None else op.pipeline_stage
            if replayed:
                building.role = op.role if op.role is Role.BACKWARD else role
            else:
                building.role, building.name_scope = op.role, op.name_scope
            inputs: list[Any] = [values[x] for x in op.inputs]
            start, results = len(block.ops), rule(op, inputs) if rule else None
            if results is None:
                results = copy_op(op.with_blocks(nested) if nested else op, inputs, not replayed)
            elif len(block.ops) > start:
                _pass_on(op, results, set(block.ops[start:]), not replayed)
            for old, new in zip(op.outputs, results, strict=True):
                values.setdefault(old, new)  # pyright: ignore[reportArgumentType]


def _pass_on(
    op: OperatorWithKernel, results: Sequence[object], new_ops: set[OperatorWithKernel], named: bool
) -> None:
    """Give what a rule has built the names of the op's outputs, and their marks."""
    pairs = {new: old for old, new in zip(op.outputs[::-1], results[::-1], strict=True)}
    for new, old in pairs.items():
        if isinstance(new, Variable) and new.op in new_ops:
            new.stop_gradient = old.stop_gradient
            if old.shards and new.ndim == old.ndim:
                new.shards = old.shards
            if named and new.name != old.name:
                new.block.relabel(new, old.name)


def copy_op(
    op: OperatorWithKernel, inputs: Sequence[Variable], named: bool = False, **changes: Any
) -> tuple[Variable, ...]:
    """Add a copy of the op to the current block. Its outputs keep their types, unchecked."""
    block, copy = current_block(), op.with_attributes(role=building.role, **changes)
    copy.inputs, copy.recomputed_in = tuple(map(block.resolve, inputs)), building.recomputed_in
    copy.pipeline_stage = building.stage
    names = [block.free_name(x.name) for x in op.outputs] if named else ()
    block.append(copy, [x.type for x in op.outputs], names)
    for position, old in enumerate(op.outputs):
        if old.stop_gradient:
            copy.outputs[position].stop_gradient = True
        if old.shards:
            copy.outputs[position].shards = old.shards
    return copy.outputs


def rebuild_op(
    op: OperatorWithKernel, inputs: Sequence[Variable], **changes: Any
) -> tuple[Variable, ...]:
    """Like `copy_op`, for inputs or attributes that change the op's types. It infers them again."""
    copy = op.with_attributes(recomputed_in=building.recomputed_in, **changes)
    copy.pipeline_stage = building.stage
    copy.attach(current_block(), op.arguments(inputs))
    return copy.outputs
