"""The backward pass: derives gradients by adding forward ops to the program."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..block import Block
from ..context import OF_GRADIENT, building, building_with, current_block
from ..errors import Error, GradientError
from ..registry import op_function_named
from ..rewrite import replay
from ..types.dtypes import is_float
from ..variable import Variable

if TYPE_CHECKING:
    from ..operator import OperatorWithKernel


def downstream(
    ops: Iterable[OperatorWithKernel], inputs: Iterable[Variable], stopped: Collection[Variable]
) -> set[Variable]:
    """The float variables that change with `inputs`."""
    active = {x for x in inputs if x not in stopped}
    for op in ops:
        if not active.isdisjoint(op.inputs):
            active.update(x for x in op.outputs if is_float(x.dtype) and x not in stopped)
    return active


def backpropagate(
    ops: Sequence[OperatorWithKernel],
    targets: Sequence[Variable],
    cotangents: Sequence[Variable | None],
    inputs: Sequence[Variable],
    stopped: Collection[Variable] = (),
) -> list[Variable | None]:
    """Walk `ops` backwards from `targets`, applying each op's rule and summing fan-out."""
    active = downstream(ops, inputs, stopped)
    totals: dict[Variable, Variable] = {}
    rules = _Rules()

    def contribute(x: Variable, gradient: Variable | None) -> None:
        if gradient is not None and x in active:
            gradient = fitted(gradient, x)
            totals[x] = totals[x] + gradient if x in totals else gradient

    for target, cotangent in zip(targets, cotangents, strict=True):
        contribute(target, cotangent)
    calls = building.recomputed_in
    with building_with(location=None, name_scope="", recomputed_in=calls, stage=None):
        for op in reversed(ops):
            if totals.keys().isdisjoint(op.outputs) or active.isdisjoint(op.inputs):
                continue
            building.location, building.name_scope = op.location, op.name_scope
            building.stage = op.pipeline_stage
            building.recomputed_in = calls + (OF_GRADIENT,) * (len(op.recomputed_in) > len(calls))
            incoming = list(map(totals.get, op.outputs))
            try:
                found = rules.apply(op, incoming, [x in active for x in op.inputs])
                for x, gradient in zip(op.inputs, found, strict=True):
                    contribute(x, gradient)
            except Error as error:
                op.blame(error)
                raise
    return [totals.get(x) for x in inputs]


class _Derivation(NamedTuple):
    """What a rule built of the `given` variables, while it took the op ids in `ids`."""

    given: Sequence[Variable]
    ops: Sequence[OperatorWithKernel]
    results: Sequence[Variable | None]
    ids: range

    def can_repeat(self) -> bool:
        known = {*self.given, *(x for op in self.ops for x in op.outputs)}
        used = [*(x for op in self.ops for x in op.inputs), *self.results]
        is_closed = all(x is None or x in known for x in used)
        is_marked = any(x.exact is not None or x.stop_gradient or x.shards for x in known)
        is_plain = all(op.follows_from_types and len(op.outputs) == 1 for op in self.ops)
        return is_closed and is_plain and not is_marked

    def repeat(self, given: Sequence[Variable]) -> list[Variable | None]:
        """The same ops, with the names and ids that building them now would give."""
        values, block = dict(zip(self.given, given, strict=True)), current_block()
        shift, location, scope = (
            block.ids.count - self.ids.start,
            building.location,
            building.name_scope,
        )
        block.ids.count += len(self.ids)
        for op in self.ops:
            inputs, (old,) = tuple(map(values.__getitem__, op.inputs)), op.outputs
            op = op.with_attributes(
                id=op.id + shift, inputs=inputs, location=location, name_scope=scope
            )
            op.recomputed_in, op.pipeline_stage = building.recomputed_in, building.stage
            block.append(op, (old.type,))
            values[old] = op.outputs[0]
        return [None if x is None else values[x] for x in self.results]


class _Rules:
    """Applies gradient rules in one backward pass, and copies what one would only build again.

    Most of a model's ops are elementwise, and repeat an earlier one on other variables of the same
    types. To copy the ops of the earlier one's gradient takes half the time that building does.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, _Derivation] = {}

    def apply(
        self, op: OperatorWithKernel, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        """What `op.backward` gives."""
        block = current_block()
        given = [*op.inputs, *op.outputs, *[g for g in cotangents if g is not None]]
        types = [id(x.type) for x in given if x.exact is None and x.block is block]
        are_distinct = len(types) == len(set(given)) == len(given)
        is_bare = op.is_elementwise and not op.attribute_names and op.location is not None
        if not (are_distinct and is_bare) or block.ids.parent is not None:  # Those ids are hashed.
            return op.backward(cotangents, wanted)
        key = type(op), *types, *wanted
        if derivation := self._known.get(key):
            return derivation.repeat(given)
        start, taken = len(block.ops), block.ids.count
        results = op.backward(cotangents, wanted)
        derivation = _Derivation(given, block.ops[start:], results, range(taken, block.ids.count))
        if op.follows_from_types and derivation.can_repeat():
            self._known[key] = derivation
        return results


def fitted(gradient: Variable, x: Variable) -> Variable:
    """Give a gradient the shape and dtype of `x`, summing over the axes where `x` was broadcast."""
    if isinstance(gradient, Variable) and gradient.type is x.type:
        return gradient
    if not isinstance(gradient, Variable) or gradient.ndim < x.ndim:
        raise GradientError(f"the rule gave {gradient!r} as the gradient of {x}")
    extra = gradient.ndim - x.ndim
    sizes = list(zip((1,) * extra + x.shape, gradient.shape, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a not in (1, b) for a, b in sizes):
        raise GradientError(f"the rule gave {gradient} as the gradient of {x}")
    if axes := [axis for axis, (a, b) in enumerate(sizes) if axis < extra or (a == 1 and b != 1)]:
        gradient = op_function_named("sum")(gradient, axes)
    if gradient.shape != x.shape:
        gradient = op_function_named("reshape")(gradient, x.shape)
    return op_function_named("cast")(gradient, x.dtype)


def copy_block(
    block: Block, inputs: Sequence[Variable]
) -> tuple[list[Variable], list[OperatorWithKernel], list[Variable], set[Variable]]:
    """Copy a closed block onto `inputs`. Gives the copy's inputs, ops, outputs and stops."""
    here = current_block()
    inputs = [here.resolve(x) for x in inputs]
    # One variable may be passed twice, and each use has a gradient of its own.
    uses = [
        op_function_named("identity")(x) if any(x is y for y in inputs[:position]) else x
        for position, x in enumerate(inputs)
    ]
    start = len(here.ops)
    outputs = replay(block, uses)  # The copies keep their ids, and so their draws.
    ops = here.ops[start:]
    return uses, ops, outputs, {x for op in ops for x in op.outputs if x.stop_gradient}


def differentiate_block(
    block: Block,
    inputs: Sequence[Variable],
    cotangents: Sequence[Variable | None],
    wanted: Sequence[bool],
) -> list[Variable | None]:
    """Copy a closed block onto `inputs`, and give the gradient for each one that is `wanted`."""
    uses, ops, outputs, stopped = copy_block(block, inputs)
    asked = [x for x, want in zip(uses, wanted, strict=True) if want]
    found = dict(zip(asked, backpropagate(ops, outputs, cotangents, asked, stopped), strict=True))
    return [found.get(x) for x in uses]
