"""The base class of optimizers: gradients, accumulation, clipping, and sparse or dense updates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypedDict

from ... import ops
from ...compiler.transforms.loss_scale import skip_overflows
from ...framework import Parameter, Variable
from ...framework.autodiff.derivatives import append_backward
from ...framework.block import Objective
from ...framework.context import Role, building, building_with, current_block, warn_at_user_line
from ...framework.errors import ArgumentError, GradientError, ProgramError, ShapeError
from ...framework.hints import habits
from ...framework.hints.calls import Checked
from ...framework.hints.public import shows
from ...framework.op_functions import builds_ops
from ...framework.types.dims import product
from ...framework.types.dtypes import FLOAT64, DType, computing_dtype
from ..arguments import count, number
from ..naming import unused_prefix
from .schedules import momentum_schedule
from .sparse import SparseGradient, as_sparse, tables_in
from .update import Step, Update, widened

Schedule: TypeAlias = Callable[[Variable], "Variable | float"]
LearningRate: TypeAlias = "float | Variable | Schedule"
WeightDecay: TypeAlias = float | Callable[[Parameter], float]
Scalar: TypeAlias = "Variable | float"
Gradient: TypeAlias = "Variable | SparseGradient"
Pairs: TypeAlias = list[tuple[Parameter, Variable]]


class CommonOptions(TypedDict, total=False):
    """The keywords that every optimizer takes."""

    maximize: bool
    clip_grad_value: float | None
    clip_grad_norm: float | None
    accumulate_steps: int


class _RateFirst(Checked):
    """Explains a call that starts with the parameters, as those of PyTorch's optimizers do."""

    def __call__(cls, *args: Any, **kwargs: Any):
        if args and isinstance(args[0], (list, tuple, Iterator)):
            raise ArgumentError(
                "the learning rate comes first; give the parameters to minimize, as parameter_list"
            )
        return super().__call__(*args, **kwargs)


@shows("minimize", "apply_gradients")
@habits.explains("an optimizer", habits.OPTIMIZER, settable=True)
class Optimizer(metaclass=_RateFirst):
    """Adds the ops that train a program's parameters.

    `lr` is a number, a variable, or a schedule: a function of the number of updates so far.
    `weight_decay` is a number, or a function that gives one for each parameter. Gradients are
    averaged over `accumulate_steps` runs, then clipped by value, then by their global norm.

    Each of ours defines `rule(update, gradient, **scalars)`, which gives a parameter's next value.
    """

    decoupled_decay: ClassVar[bool] = False
    _takes_momentum: ClassVar[bool] = False  # `rule` has that keyword, for a schedule to set
    lazy_mode = False

    if TYPE_CHECKING:  # It has a signature of each optimizer's own.
        rule: ClassVar[Callable[..., Variable]]

    def __init__(
        self,
        lr: LearningRate,
        weight_decay: WeightDecay = 0.0,
        *,
        maximize: bool = False,
        clip_grad_value: float | None = None,
        clip_grad_norm: float | None = None,
        accumulate_steps: int = 1,
    ) -> None:
        self.lr = lr if isinstance(lr, Variable) or callable(lr) else number(lr, "lr", 0)
        self.weight_decay = (
            weight_decay if callable(weight_decay) else number(weight_decay, "weight_decay", 0)
        )
        self.maximize = bool(maximize)
        self.clip_grad_value = _limit(clip_grad_value, "clip_grad_value")
        self.clip_grad_norm = _limit(clip_grad_norm, "clip_grad_norm")
        self.accumulate_steps = count(accumulate_steps, "accumulate_steps")

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lr" and vars(self).get("_has_built"):
            raise ProgramError(
                "the learning rate is part of the program by now; to change it between steps, give "
                'the optimizer a schedule, or an input such as og.data("lr", [])'
            )
        if name == "lr" and momentum_schedule(value) and not self._takes_momentum:
            raise ArgumentError(
                f"{type(self).__name__} has no momentum to cycle; "
                "give OneCycleLR cycle_momentum=False"
            )
        super().__setattr__(name, value)

    def scalars(self, step: Step, lr: Scalar) -> dict[str, Scalar]:
        """The keywords of `rule` that all parameters share. They are computed once, in float64."""
        return {"lr": lr}

    def _scheduled_momentum(self, step: Step) -> dict[str, Scalar]:
        """The keyword `momentum` of `rule`, if the learning rate's schedule sets it."""
        if (schedule := momentum_schedule(self.lr)) is None:
            return {}
        return {"momentum": schedule(step.done).named(f"{step.prefix}momentum")}

    def skips_untouched_rows(self, weight_decay: float) -> bool:
        """Whether a row that has no gradient may be left alone."""
        return False

    def is_plain_descent(self) -> bool:
        """Whether the rule is `weight - lr * gradient`, so that repeated ids need no summing."""
        return False

    @builds_ops
    def minimize(
        self,
        loss: Variable | str,
        parameter_list: Iterable[Variable | str] | None = None,
        no_grad_set: Iterable[Variable | str] | None = None,
    ) -> Pairs:
        """Make each run of the program one step on `loss`. Gives the (parameter, gradient) pairs.

        It trains each trainable parameter, or each one in `parameter_list`. No gradient flows to
        or through `no_grad_set`.
        """
        block = current_block()
        if block.parent is not None:
            raise ProgramError("minimize cannot be called inside a branch or a loop")
        pairs = append_backward(loss, parameter_list, no_grad_set)
        if not pairs:
            raise GradientError(f"{loss} depends on no trainable parameter: nothing to minimize")
        self.apply_gradients(pairs)
        block.program.objectives.append(Objective(block.program.var(loss), tuple(pairs)))
        return pairs

    @builds_ops
    def apply_gradients(self, pairs: Sequence[tuple[Parameter, Variable]]) -> None:
        """Add the updates for (parameter, gradient) pairs, such as `append_backward` gives."""
        block, gradients = current_block(), _checked(pairs)
        decays = {parameter: self._decay_of(parameter) for parameter in gradients}
        prefix = unused_prefix(block.program, building.name_scope + type(self).__name__.lower())
        with building_with(role=Role.UPDATE, name_scope=prefix):
            self._apply(Step(prefix, self.accumulate_steps), gradients, decays)
        skip_overflows(block)
        self._has_built = True

    def _decay_of(self, parameter: Parameter) -> float:
        decay = self.weight_decay(parameter) if callable(self.weight_decay) else self.weight_decay
        return number(decay, f"the weight decay of {parameter.name}", 0)

    def _apply(
        self, step: Step, dense: dict[Parameter, Variable], decays: dict[Parameter, float]
    ) -> None:
        lr = self._learning_rate(step)
        gradients: dict[Parameter, Gradient] = {}
        for parameter, gradient in dense.items():
            may_skip = step.is_due is None and self.skips_untouched_rows(decays[parameter])
            sparse = as_sparse(gradient) if may_skip else None
            gradients[parameter] = sparse or step.accumulated(parameter, gradient)
        if self.lazy_mode:
            _warn_of_dense_tables([x for x, g in gradients.items() if isinstance(g, Variable)])
        scalars = self.scalars(step, lr)
        factor = self._norm_factor(step, gradients.values())

        @functools.cache
        def cast(value: Scalar, dtype: DType) -> Scalar:
            return ops.cast(value, dtype) if isinstance(value, Variable) else value

        for parameter, gradient in gradients.items():
            dtype, decay = computing_dtype(parameter.dtype), decays[parameter]
            rate, scale = cast(lr, dtype), None if factor is None else cast(factor, dtype)
            if isinstance(gradient, Variable):
                update, value = Update(step, parameter), gradient
            elif self.is_plain_descent() and self.clip_grad_value is None:
                change = self._clipped(widened(gradient.rows), scale) * -rate
                change = ops.cast(change, parameter.dtype)
                ops.assign(parameter, ops.index_add(parameter, 0, gradient.ids, change))
                continue
            else:
                update, value = Update(step, parameter, gradient.ids), gradient.totals()
            value = self._clipped(widened(value), scale)
            if decay and self.decoupled_decay:
                update.weight = update.weight * (1 - rate * decay)
            elif decay:
                value = value + decay * update.weight
            own = {name: cast(scalar, dtype) for name, scalar in scalars.items()}
            update.finish(self.rule(update, value, **own))

    def _learning_rate(self, step: Step) -> Scalar:
        lr = self.lr(step.done) if callable(self.lr) else self.lr
        if not isinstance(lr, Variable):
            return number(lr, "the learning rate", 0)
        if product(lr.shape) != 1:
            raise ShapeError(f"the learning rate must be one number, not {lr}")
        return ops.identity(ops.reshape(ops.cast(lr, FLOAT64), [])).named(f"{step.prefix}lr")

    def _norm_factor(self, step: Step, gradients: Iterable[Gradient]) -> Variable | None:
        """What brings the global norm down to its limit."""
        if self.clip_grad_norm is None:
            return None
        values = [
            self._limited(widened(g if isinstance(g, Variable) else g.sums)) for g in gradients
        ]
        squares = [ops.cast(ops.sum(value * value), FLOAT64) for value in values]
        norm = ops.sqrt(functools.reduce(operator.add, squares)).named(f"{step.prefix}grad_norm")
        return ops.minimum(self.clip_grad_norm / (norm + 1e-6), 1)

    def _limited(self, gradient: Variable) -> Variable:
        if (limit := self.clip_grad_value) is None:
            return gradient
        return ops.minimum(ops.maximum(gradient, -limit), limit)

    def _clipped(self, gradient: Variable, scale: Scalar | None) -> Variable:
        gradient = self._limited(gradient)
        if scale is not None:
            gradient = gradient * scale
        return -gradient if self.maximize else gradient


def _warn_of_dense_tables(parameters: Sequence[Parameter]) -> None:
    tables = tables_in(current_block())
    if names := [x.name for x in parameters if x in tables]:
        warn_at_user_line(
            f"lazy_mode does not apply to {', '.join(names)}, so every row moves in every step: "
            "a table's gradient is sparse only if it is just scaled and looked up, outside a branch"
        )


def _limit(value: float | None, what: str) -> float | None:
    return None if value is None else number(value, what, 0)


def _checked(pairs: Iterable[tuple[Parameter, Variable]]) -> dict[Parameter, Variable]:
    block, gradients = current_block(), {}
    for given, gradient in pairs:
        parameter, gradient = block.program.var(given), block.program.var(gradient)
        if not isinstance(parameter, Parameter):
            raise GradientError(f"{parameter} is not a parameter")
        if gradient.type != parameter.type:
            raise ShapeError(f"{gradient} cannot be the gradient of {parameter}")
        if parameter in gradients:
            raise ArgumentError(f"{parameter} is given two gradients; add them")
        if write := block.writes.get(parameter):
            raise ProgramError(
                f"{parameter} already has an update (built at {write.location}); add the losses "
                "and minimize once, or give each minimize its own parameter_list"
            )
        gradients[parameter] = gradient
    if not gradients:
        raise ArgumentError("there are no (parameter, gradient) pairs to apply")
    return gradients
