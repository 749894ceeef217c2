"""The functions that ask for derivatives. Each call is recorded, so a clone can derive it again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from ..block import Block, Derivative, GradientRequest
from ..context import Role, building_with, current_block, warn_at_user_line, without_collector
from ..errors import ArgumentError, Error, GradientError, NoGradientWarning, describe
from ..liveness import dependents
from ..op_functions import builds_ops
from ..registry import op_function_named
from ..types.dims import estimate, product
from ..types.dtypes import is_float
from ..variable import Parameter, State, Variable
from .backward import backpropagate
from .bodies import across_bodies, computed_outside
from .forward import push_forward

if TYPE_CHECKING:
    from ..operator import OperatorWithKernel

Variables: TypeAlias = Variable | str | Sequence[Variable | str]

# Whether the pass that is being built takes part in the loss scaling of mixed precision.
is_scaled_pass = ContextVar("is_scaled_pass", default=False)


@builds_ops
def gradients(
    targets: Variables,
    inputs: Variables,
    target_gradients: Any = None,
) -> list[Variable | None]:
    """The gradient of the sum of `targets` for each of `inputs`, or None where it is not reached.

    `target_gradients` weights the targets: one value or None for each.
    """
    seeds = _seeds(target_gradients, targets, "target_gradients", "targets")
    return _derive_anywhere(Derivative.GRAD, targets, seeds, inputs)


@builds_ops
def jvp(targets: Variables, inputs: Variables, tangents: Any) -> list[Variable]:
    """How fast each of `targets` changes while `inputs` move along their `tangents`.

    This is forward mode. A tangent that is None stands for ones. An unreached target gets zeros.
    """
    seeds = _seeds(tangents, inputs, "tangents", "inputs")
    return _derive_anywhere(Derivative.JVP, targets, seeds, inputs)  # pyright: ignore[reportReturnType]


@builds_ops
def jacobian(target: Variable | str, input: Variable | str) -> Variable:
    """The derivative of each element of `target` for each one of `input`.

    Its shape is `target.shape + input.shape`. It takes one batched pass: forward if the input has
    fewer elements than the target, and else backward.
    """
    targets, inputs = _variables([target], "the target"), _variables([input], "the input")
    if (outer := computed_outside(inputs)) is not None:
        raise GradientError(
            f"{outer} is computed outside this body from {inputs[0]}, for which a Jacobian is "
            "taken inside it; compute it inside, or take the Jacobian outside"
        )
    return derive(Derivative.JACOBIAN, targets, [None], inputs)[0]  # pyright: ignore[reportReturnType]


@builds_ops
def hessian(target: Variable | str, input: Variable | str) -> Variable:
    """The second derivatives, in the shape `target.shape + input.shape + input.shape`."""
    return jacobian(jacobian(target, input), input)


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
    derived = derive(Derivative.GRAD, [loss], [None], parameters, stopped)
    found = list(zip(parameters, derived, strict=True))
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


def _seeds(given: Any, seeded: Variables, what: str, whose: str) -> list[Variable | None]:
    """The values that a pass starts from: one, or None, for each of the `seeded` variables."""
    variables = _variables(seeded, whose)
    if given is None:
        given = [None] * len(variables)
    elif not isinstance(given, (list, tuple)) or (
        isinstance(seeded, (Variable, str)) and _is_one_array(given, variables[0])
    ):
        given = [given]
    if len(given) != len(variables):
        raise ArgumentError(f"got {len(given)} {what} for {len(variables)} {whose}")
    seeds: list[Variable | None] = []
    for seed, x in zip(given, variables, strict=True):
        if seed is not None and not isinstance(seed, Variable):
            seed = op_function_named("constant")(seed, x.dtype)
        if seed is not None and seed.ndim not in (0, x.ndim):
            one = what.removesuffix("s").replace("_", " ")
            raise GradientError(f"the {one} {seed} does not have the shape of {x}")
        seeds.append(None if seed is None else current_block().resolve(seed))
    return seeds


def _is_one_array(given: Sequence[Any], x: Variable) -> bool:
    """Whether a list is the seed of `x`, written as numbers, and not a list of seeds."""
    if len(given) != 1:
        return not any(isinstance(item, Variable | None) for item in given)
    depth, first = 1, given[0]
    while isinstance(first, list | tuple) and first:
        depth, first = depth + 1, first[0]
    return x.shape[:1] == (1,) and depth == x.ndim and isinstance(first, Real)


def _derive_anywhere(
    kind: Derivative, targets: Variables, seeds: Sequence[Variable | None], inputs: Variables
) -> list[Variable | None]:
    """Like `derive`, but inside a body it also follows the paths that run outside."""
    ends, starts = _variables(targets, "targets"), _variables(inputs, "inputs")
    if computed_outside(starts) is None:
        return derive(kind, ends, seeds, starts)
    return across_bodies(derive, kind, ends, seeds, starts)


def derive(
    kind: Derivative,
    targets: Sequence[Variable],
    seeds: Sequence[Variable | None],
    inputs: Sequence[Variable],
    stopped: Collection[Variable] = (),
    names: Sequence[str] = (),
) -> list[Variable | None]:
    """Add derivatives to the current block, and record the request.

    With `names` it repeats a recorded request: `stopped` is complete, and each result gets its
    name. Only a gradient that is asked for the first time may be None.
    """
    block, build = current_block(), op_function_named
    start = len(block.ops)
    stopped = [x for x in block.vars.values() if x in stopped or (x.stop_gradient and not names)]
    request = GradientRequest(kind, tuple(targets), tuple(seeds), tuple(inputs), (), tuple(stopped))
    results: list[Variable | None] = []
    scaling = is_scaled_pass.set(_is_scaled(request, block))
    try:
        with without_collector(), building_with(role=Role.BACKWARD):
            found = _walk(request, block.ops[:start])
            for at, (x, result) in enumerate(zip(request.subjects, found, strict=True)):
                if result is None and (names or kind is not Derivative.GRAD):
                    result = build("full")(x.shape, 0, x.dtype)
                if result is not None:  # A variable of its own, which a test clone can replace.
                    result = build("identity")(result)
                    block.relabel(result, names[at] if names else f"{x.name}@{kind.name}")
                results.append(result)
    except Error:
        block.remove(block.ops[start:], start)
        raise
    finally:
        is_scaled_pass.reset(scaling)
    block.keep_only([x for x in results if x is not None], start)
    if (request := request.giving(results)).results:
        block.requests.append(request)
    return results


def _is_of_loss(request: GradientRequest) -> bool:
    """Whether it is what training takes: the gradient of one number, for state."""
    return (
        request.kind is Derivative.GRAD
        and all(product(x.shape) == 1 for x in request.targets)
        and any(isinstance(x, State) for x in request.inputs)
    )


def _is_scaled(request: GradientRequest, block: Block) -> bool:
    """A derivative of a scaled gradient is scaled too, or its cotangents would underflow."""
    if _is_of_loss(request):
        return True
    scaled = [x for earlier in block.requests if _is_of_loss(earlier) for x in earlier.results]
    return bool(scaled) and not dependents(block.ops, scaled).isdisjoint(request.targets)


def _walk(request: GradientRequest, ops: Sequence[OperatorWithKernel]) -> list[Variable | None]:
    build, stopped = op_function_named, set(request.stopped)
    if request.kind is Derivative.JACOBIAN:
        return [_jacobian(ops, request.targets[0], request.inputs[0], stopped)]
    seeds = [
        build("full")(x.shape, 1, x.dtype)
        if seed is None
        else build("expand")(build("cast")(seed, x.dtype), x.shape)
        for x, seed in zip(request.seeded, request.seeds, strict=True)
    ]
    walk = push_forward if request.kind is Derivative.JVP else backpropagate
    return walk(ops, request.seeded, seeds, request.subjects, stopped)


def _jacobian(
    ops: Sequence[OperatorWithKernel], target: Variable, x: Variable, stopped: Collection[Variable]
) -> Variable:
    """A pass gives one row or one column, so it is batched over the side with fewer elements."""
    build, rows, columns = op_function_named, product(target.shape), product(x.shape)
    is_forward = estimate(columns) < estimate(rows)
    walk, start, end = (push_forward, x, target) if is_forward else (backpropagate, target, x)

    def line(seed: Variable) -> Variable:
        (found,) = walk(ops, [start], [seed], [end], stopped)
        return build("full")(end.shape, 0, end.dtype) if found is None else found

    lines = build("over_basis")(line, start.type)
    if is_forward:
        lines = build("movedim")(lines, 0, -1)
    return build("cast")(build("reshape")(lines, target.shape + x.shape), x.dtype)
