"""Losses over classes, and the base class of all losses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.autodiff.backward import differentiate_block
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Size, product
from ...framework.types.dtypes import INT32, INT64, is_float
from ...framework.types.shapes import as_int, replaced
from ..math.elementwise import where
from ..operands import Operand, as_indices, as_variable, require_dtype
from ..reduce.reduction import sum
from ..tensor.checks import check
from ..tensor.creation import as_array, cast, iota
from ..tensor.indexed import gather, index_select
from ..tensor.views import along, reshape
from .options import as_real, float_inputs, given, require_choice, require_shape
from .softmax import log_softmax, log_total, peak_along, softmax


class LossOp(CompositeOp):
    """A loss, whose `input_gradient(g, *inputs)` is the rule for its first input, the prediction.

    Targets and weights seldom need a gradient, and get theirs from the decomposition.
    """

    reductions: ClassVar[tuple[str, ...]] = ("mean", "sum", "none")
    reduction: str = "mean"

    if TYPE_CHECKING:
        input_gradient: ClassVar[Callable[..., Variable]]

    def reduced(self, losses: Variable, count: Variable | Size) -> Variable:
        """The result, where a mean divides by `count`."""
        require_choice(self.reduction, "reduction", *self.reductions)
        return losses if self.reduction == "none" else self.averaged(sum(losses), count)

    def averaged(self, value: Variable, count: Variable | Size) -> Variable:
        return value if self.reduction in ("sum", "none") else value / count

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        found: list[Variable | None] = [None] * len(wanted)
        if any(wanted[1:]):
            found = differentiate_block(self.body, self.inputs, cotangents, [False, *wanted[1:]])
        if wanted[0]:
            g, *inputs = self.for_computing([cotangents[0], *self.inputs])
            found[0] = self.input_gradient(g, *self.arguments(inputs))
        return found


def _class_axis(x: Variable) -> int:
    if not x.ndim:
        raise ShapeError(f"the scores must be [classes] or [batch, classes, ...], not {x}")
    return min(x.ndim - 1, 1)


def _along_classes(vector: Variable, x: Variable) -> Variable:
    return along(vector, x, _class_axis(x))


class _Labels:
    """Checked class labels and their weights, with an axis of 1 where the scores have classes."""

    def __init__(
        self, op: ClassLossOp, x: Variable, target: Variable, weight: Variable | None
    ) -> None:
        self.x, self.axis = x, _class_axis(x)
        self.classes = x.shape[self.axis]
        target = reshape(target, replaced(x.shape, self.axis, 1))
        self.counts = target != op.ignore_index
        valid = ~self.counts | ((target >= 0) & (target < self.classes))
        message = f"the target {{value}} is not one of the {{0}} classes, nor {op.ignore_index}"
        target = check(target, valid, f"{message}, the ignore_index", self.classes)
        self.index = where(self.counts, target, 0)
        self.weight = None if weight is None else index_select(weight, 0, self.index)
        counted = sum(self.counts if self.weight is None else self.masked(self.weight))
        self.total = cast(counted, x.dtype)

    def masked(self, value: Variable) -> Variable:
        return where(self.counts, value, 0)

    def weighted(self, value: Variable) -> Variable:
        return value if self.weight is None else value * self.weight

    def picked(self) -> Variable:
        return gather(self.x, self.axis, self.index)

    def hits(self) -> Variable:
        """Where the scores are those of the labelled class. In 32 bits it fills whole vectors."""
        return _along_classes(cast(iota(self.classes), INT32), self.x) == cast(self.index, INT32)


class ClassLossOp(LossOp):
    ignore_index: int = -100

    def validate(self, x: Variable, target: Variable, weight: Variable | None) -> None:
        if target.ndim > x.ndim:
            raise ShapeError(f"{self.type} takes scores and then labels, not {x} and then {target}")
        axis = _class_axis(x)
        require_dtype(self.type, "f", *given(x, weight))
        require_shape(self, weight, (x.shape[axis],), "class weights")
        as_int(self.ignore_index, "ignore_index")
        if target.dtype == INT64:
            require_shape(self, target, replaced(x.shape, axis), f"labels for axis {axis} of {x}")
        else:
            require_shape(self, target, x.shape, "integer labels, or probabilities")
            require_dtype(self.type, "f", x, target)

    def over_labels(self, losses: Variable, labels: _Labels) -> Variable:
        losses = reshape(labels.masked(losses), replaced(losses.shape, labels.axis))
        return self.reduced(losses, labels.total)

    def per_label(self, g: Variable, labels: _Labels) -> Variable:
        """The gradient of each label's loss. It is 0 for an ignored one, even if all are."""
        g = reshape(g, labels.index.shape) if g.ndim else g
        return labels.masked(self.averaged(g, labels.total))


@register
class NllLoss(ClassLossOp):
    """The negated log-probability of the labelled class."""

    type = "nll_loss"

    def decompose(self, x: Variable, target: Variable, weight: Variable | None) -> Variable:
        require_dtype("the target of nll_loss", "i", target)
        self.validate(x, target, weight)
        labels = _Labels(self, x, target, weight)
        return self.over_labels(labels.weighted(-labels.picked()), labels)

    def input_gradient(
        self, g: Variable, x: Variable, target: Variable, weight: Variable | None
    ) -> Variable:
        labels = _Labels(self, x, target, weight)
        return where(labels.hits(), -labels.masked(labels.weighted(self.per_label(g, labels))), 0)


@op_function
def nll_loss(
    x: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Variable:
    """`cross_entropy` against class labels, for an `x` that holds log-probabilities already."""
    scores, factors = float_inputs(x, weight)
    labels = as_indices(target, "class labels")
    return NllLoss(ignore_index=ignore_index, reduction=reduction)(scores, labels, factors)


@register
class CrossEntropy(ClassLossOp):
    """The cross-entropy of the softmax of logits, against class labels or probabilities."""

    type = "cross_entropy"
    label_smoothing: float = 0.0

    def decompose(self, x: Variable, target: Variable, weight: Variable | None) -> Variable:
        self.validate(x, target, weight)
        axis, smoothing = _class_axis(x), as_real(self.label_smoothing, "label_smoothing", 0, 1)
        if is_float(target.dtype):
            if self.ignore_index >= 0:
                raise ArgumentError("ignore_index applies to class labels, not to probabilities")
            losses = -sum(log_softmax(x, axis) * self._masses(x, target, weight), axis)
            return self.reduced(losses, product(losses.shape))
        labels, peak = _Labels(self, x, target, weight), peak_along(x, axis)
        normalizer = log_total(x - peak, axis)
        losses = labels.weighted(normalizer - (labels.picked() - peak))
        if smoothing:
            spread = sum((normalizer - (x - peak)) * self._evenly(x, weight), axis, keepdims=True)
            losses = (1 - smoothing) * losses + spread
        return self.over_labels(losses, labels)

    def _evenly(self, x: Variable, weight: Variable | None) -> Variable:
        """The weight that smoothing gives to each class."""
        share = cast(self.label_smoothing, x.dtype) / x.shape[_class_axis(x)]
        return share if weight is None else share * _along_classes(weight, x)

    def _masses(self, x: Variable, target: Variable, weight: Variable | None) -> Variable:
        """Probabilities, weighted and smoothed."""
        masses = target if weight is None else target * _along_classes(weight, x)
        if self.label_smoothing:
            return masses * (1 - self.label_smoothing) + self._evenly(x, weight)
        return masses

    def input_gradient(
        self, g: Variable, x: Variable, target: Variable, weight: Variable | None
    ) -> Variable:
        axis, smoothing = _class_axis(x), self.label_smoothing
        chances = softmax(x, axis)
        if is_float(target.dtype):
            masses, rows = self._masses(x, target, weight), replaced(x.shape, axis, 1)
            g = self.averaged(reshape(g, rows) if g.ndim else g, product(rows))
            return g * (chances * sum(masses, axis, keepdims=True) - masses)
        labels = _Labels(self, x, target, weight)
        g = self.per_label(g, labels)
        sharp = where(labels.hits(), chances - 1, chances)
        if not smoothing:
            return labels.weighted(g) * sharp
        evenly = self._evenly(x, weight)
        spread = chances * (smoothing if weight is None else sum(evenly)) - evenly
        return labels.weighted(g * (1 - smoothing)) * sharp + g * spread


@op_function
def cross_entropy(
    x: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Variable:
    """The cross-entropy of the logits `x`, which are [classes] or [batch, classes, ...].

    `target` holds integer labels and lacks the axis of classes, or probabilities in the shape of
    `x`. `weight` has a factor for each class; a mean over labels divides by the sum of theirs.
    """
    scores, factors = float_inputs(x, weight)
    if not isinstance(target, Variable) and is_float(as_array(target).dtype):
        target = cast(target, scores.dtype)
    target = as_variable(target)
    if not is_float(target.dtype):
        target = as_indices(target, "class labels")
    return CrossEntropy(
        ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )(scores, target, factors)
