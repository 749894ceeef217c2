"""The backward pass: derives gradients by adding forward ops to the program."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from .block import Block, GradientRequest
from .context import (
    Role,
    building,
    building_with,
    current_block,
    warn_at_user_line,
    without_collector,
)
from .errors import ArgumentError, Error, GradientError, NoGradientWarning, describe
from .op_functions import builds_ops
from .registry import op_function_named
from .rewrite import replay
from .types.dims import product
from .types.dtypes import is_float
from .variable import Parameter, Variable

if TYPE_CHECKING:
    from .operator import OperatorWithKernel

Variables: TypeAlias = Variable | str | Sequence[Variable | str]


@builds_ops
def gradients(
    targets: Variables,
    inputs: Variables,
    target_gradients: Any = None,
) -> list[Variable | None]:
    """The gradient of the sum of `targets` for each of `inputs`, or None where it is not reached.

    `target_gradients` weights the targets: one value or None for each.
    """
    target_list = _variables(targets, "targets")
    if target_gradients is None:
        seeds = [None] * len(target_list)
    elif isinstance(target_gradients, (list, tuple)):
        seeds = list(target_gradients)
    else:
        seeds = [target_gradients]
    if len(seeds) != len(target_list):
        raise ArgumentError(f"got {len(seeds)} target_gradients for {len(target_list)} targets")
    seeds = [_as_seed(seed, target) for seed, target in zip(seeds, target_list, strict=True)]
    return derive(target_list, seeds, _variables(inputs, "inputs"))


@builds_ops
def append_backward(
    loss: Variable | str,
    parameter_list: Iterable[Variable | str] | None = None,
    no_grad_set: Iterable[Variable | str] | None = None,
) -> list[tuple[Parameter, Variable]]:
    """The gradient of `loss` for each trainable parameter, or each one in `parameter_list`.

    No gradient flows to or through `no_grad_set`. A parameter that `loss` does not depend on is
    left out, and named in a `NoGradientWarning`.
    """
    (loss,) = _variables([loss], "the loss")
    if product(loss.shape) != 1:
        raise GradientError(f"the loss must be one number, not {loss}; take its og.mean or og.sum")
    program = loss.program

    def find(given: Iterable[Variable | str]) -> list[Variable]:
        return list(map(program.var, [given] if isinstance(given, (Variable, str)) else given))

    stopped = set(() if no_grad_set is None else find(no_grad_set))
    listed = program.parameters() if parameter_list is None else find(parameter_list)
    parameters: list[Parameter] = []
    for x in dict.fromkeys(listed):
        if not isinstance(x, Parameter):
            raise GradientError(f"{x} is not a parameter; use og.gradients for other variables")
        if x.trainable and not x.stop_gradient and x not in stopped:
            parameters.append(x)
    found = list(zip(parameters, derive([loss], [None], parameters, stopped), strict=True))
    if missing := [parameter.name for parameter, gradient in found if gradient is None]:
        warn_at_user_line(
            f"{loss.name} gives no gradient to the trainable {', '.join(missing)}: "
            "it does not depend on them, or only through stop_gradient or integers",
            NoGradientWarning,
        )
    return [(parameter, gradient) for parameter, gradient in found if gradient is not None]


def _variables(given: Variables, what: str) -> list[Variable]:
    listed = list(given) if isinstance(given, (list, tuple)) else [given]
    variables = []
    for item in listed:
        x = current_block().program.var(item) if isinstance(item, str) else item
        if not isinstance(x, Variable):
            raise ArgumentError(f"expected a variable or its name for {what}, not {describe(x)}")
        if not is_float(x.dtype):
            raise GradientError(f"only floats have gradients, and {x} is none; cast it first")
        variables.append(current_block().resolve(x))
    return variables


def _as_seed(seed: Any, target: Variable) -> Variable | None:
    if seed is None:
        return None
    if not isinstance(seed, Variable):
        seed = op_function_named("constant")(seed, target.dtype)
    if seed.ndim and seed.ndim != target.ndim:
        raise GradientError(f"the target gradient {seed} does not have the shape of {target}")
    return current_block().resolve(seed)


def derive(
    targets: Sequence[Variable],
    seeds: Sequence[Variable | None],
    inputs: Sequence[Variable],
    stopped: Collection[Variable] = (),
    names: Sequence[str] = (),
) -> list[Variable | None]:
    """Add gradients to the current block, and record the request.

    With `names` it repeats a recorded request: `stopped` is complete, and every input gets a
    gradient of that name, zeros if it is not reached.
    """
    block, build = current_block(), op_function_named
    _refuse_paths_outside(block, inputs)
    start = len(block.ops)
    stopped = [x for x in block.vars.values() if x in stopped or (x.stop_gradient and not names)]
    results: list[Variable | None] = []
    try:
        with without_collector(), building_with(role=Role.BACKWARD):
            cotangents = [
                build("full")(x.shape, 1, x.dtype)
                if seed is None
                else build("expand")(build("cast")(seed, x.dtype), x.shape)
                for x, seed in zip(targets, seeds, strict=True)
            ]
            found = backpropagate(block.ops[:start], targets, cotangents, inputs, set(stopped))
            for position, (x, gradient) in enumerate(zip(inputs, found, strict=True)):
                if gradient is None and names:
                    gradient = build("full")(x.shape, 0, x.dtype)
                if gradient is not None:  # A variable of its own, which a test clone can replace.
                    gradient = build("identity")(gradient)
                    block.relabel(gradient, names[position] if names else f"{x.name}@GRAD")
                results.append(gradient)
    except Error:
        block.remove(block.ops[start:], start)
        raise
    reached = [(x, g) for x, g in zip(inputs, results, strict=True) if g is not None]
    block.keep_only([g for _, g in reached], start)
    if reached:
        reached_inputs, outputs = zip(*reached, strict=True)
        block.requests.append(
            GradientRequest(tuple(targets), tuple(seeds), reached_inputs, outputs, tuple(stopped))
        )
    return results


def _refuse_paths_outside(block: Block, inputs: Sequence[Variable]) -> None:
    """Inside a body, a gradient for an outer variable would miss the paths that run outside."""
    while block.parent is not None:
        inputs = [outer for outer, inner in block.captures.items() if inner in set(inputs)]
        after = downstream(block.parent.ops, inputs, ())
        for outer in block.captures:
            if outer.op and not after.isdisjoint(outer.op.inputs):
                raise GradientError(
                    f"{outer} is computed outside this body from a variable whose gradient is "
                    "taken inside it; compute it inside, or take the gradient outside"
                )
        block = block.parent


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
            gradient = _fit(gradient, x)
            totals[x] = totals[x] + gradient if x in totals else gradient

    for target, cotangent in zip(targets, cotangents, strict=True):
        contribute(target, cotangent)
    with building_with(location=None, name_scope=""):
        for op in reversed(ops):
            if totals.keys().isdisjoint(op.outputs) or active.isdisjoint(op.inputs):
                continue
            building.location, building.name_scope = op.location, op.name_scope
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
        is_marked = any(x.exact is not None or x.stop_gradient for x in known)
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


def _fit(gradient: Variable, x: Variable) -> Variable:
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


def differentiate_block(
    block: Block,
    inputs: Sequence[Variable],
    cotangents: Sequence[Variable | None],
    wanted: Sequence[bool],
) -> list[Variable | None]:
    """Copy a closed block onto `inputs`, and give the gradient for each one that is `wanted`."""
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
    stopped = {x for op in ops for x in op.outputs if x.stop_gradient}
    asked = [x for x, want in zip(uses, wanted, strict=True) if want]
    found = dict(zip(asked, backpropagate(ops, outputs, cotangents, asked, stopped), strict=True))
    return [found.get(x) for x in uses]
