"""Activation functions, and the gated units."""

from __future__ import annotations

import math

from ...framework import CompositeOp, Gradients, Variable, op_function, register
from ...framework.types.shapes import as_axis
from ..math.arithmetic import maximum, minimum
from ..math.elementwise import where
from ..math.exponential import erf, exp, expm1, log1p
from ..operands import Operand, as_float, as_variable, require_dtype
from ..reduce.reduction import sum
from ..tensor.joining import split_axis
from ..tensor.views import reshape
from .options import as_real, float_inputs, require_choice, require_shape
from .spatial import per_channel

# GELU's approximation is x * sigmoid(_LINEAR * (x + GELU_CUBIC * x**3)).
_LINEAR, GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


@register
class Relu(CompositeOp):
    type = "relu"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "if", x)
        return maximum(x, 0)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return where(out <= 0, 0, g)  # By `out`, so that `x` need not be stored.


@op_function
def relu(x: Operand) -> Variable:
    """`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0."""
    return Relu()(as_variable(x))


@register
class Sigmoid(CompositeOp):
    type = "sigmoid"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return 1 / (1 + exp(-x))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * (1 - out) * out


@op_function
def sigmoid(x: Operand) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return Sigmoid()(as_float(x))


@register
class LogSigmoid(CompositeOp):
    type = "logsigmoid"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return minimum(x, 0) - log1p(exp(-abs(x)))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return g * sigmoid(-x)


@op_function
def logsigmoid(x: Operand) -> Variable:
    """`log(sigmoid(x))`, exact in both tails."""
    return LogSigmoid()(as_variable(x))


@register
class Silu(CompositeOp):
    type = "silu"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return x * sigmoid(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        gate = sigmoid(x)
        return g * gate * (1 + x * (1 - gate))


@op_function
def silu(x: Operand) -> Variable:
    """`x * sigmoid(x)`."""
    return Silu()(as_variable(x))


@register
class Gelu(CompositeOp):
    """`x` times the standard normal distribution function of `x`, or its tanh approximation."""

    type = "gelu"
    approximate: str = "none"

    def _gate(self, x: Variable) -> Variable:
        if self.approximate == "none":
            return 0.5 + 0.5 * erf(x * math.sqrt(0.5))
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
        return sigmoid(x * (_LINEAR + _LINEAR * GELU_CUBIC * (x * x)))

    def decompose(self, x: Variable) -> Variable:
        require_choice(self.approximate, "approximate", "none", "tanh")
        require_dtype(self.type, "f", x)
        return x * self._gate(x)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        gate = self._gate(x)
        if self.approximate == "none":
            slope = exp(-0.5 * (x * x)) * (2 * math.pi) ** -0.5
        else:
            slope = gate * (1 - gate) * (_LINEAR + 3 * _LINEAR * GELU_CUBIC * (x * x))
        return g * (gate + x * slope)


@op_function
def gelu(x: Operand, approximate: str = "none") -> Variable:
    """`x` times the standard normal distribution function of `x`. `approximate` may be "tanh"."""
    return Gelu(approximate=approximate)(as_variable(x))


@register
class Softplus(CompositeOp):
    type = "softplus"
    beta: float = 1.0
    threshold: float = 20.0

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        scaled = x * as_real(self.beta, "beta")
        linear = scaled > as_real(self.threshold, "threshold")
        return where(linear, x, log1p(exp(scaled)) / self.beta)

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        scaled = x * self.beta
        return where(scaled > self.threshold, g, g * sigmoid(scaled))


@op_function
def softplus(x: Operand, beta: float = 1.0, threshold: float = 20.0) -> Variable:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    return Softplus(beta=beta, threshold=threshold)(as_variable(x))


@register
class LeakyRelu(CompositeOp):
    type = "leaky_relu"
    negative_slope: float = 0.01

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return where(x > 0, x, x * as_real(self.negative_slope, "negative_slope"))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        signed = out if self.negative_slope > 0 else x  # By `out`, `x` need not be stored.
        return where(signed > 0, g, g * self.negative_slope)


@op_function
def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Variable:
    """`x` where it is positive, else `negative_slope * x`."""
    return LeakyRelu(negative_slope=negative_slope)(as_variable(x))


@register
class Prelu(CompositeOp):
    type = "prelu"

    def slopes(self, x: Variable, weight: Variable) -> Variable:
        """The weight, made to broadcast against `x`."""
        return reshape(weight, ()) if weight.shape in ((), (1,)) else per_channel(weight, x)

    def decompose(self, x: Variable, weight: Variable) -> Variable:
        require_dtype(self.type, "f", x, weight)
        if weight.shape not in ((), (1,)):
            channels = x.shape[1] if x.ndim > 1 else 1
            require_shape(self, weight, (channels,), f"one slope, or one for each channel of {x}")
        return where(x > 0, x, x * self.slopes(x, weight))

    def grad(self, g: Variable, out: Variable, x: Variable, weight: Variable) -> Gradients:
        slopes = self.slopes(x, weight)
        shared = [axis for axis in range(x.ndim) if axis != 1 or not slopes.ndim]
        for_weight = sum(where(x > 0, 0, g * x), shared)
        return where(x > 0, g, g * slopes), reshape(for_weight, weight.shape)


@op_function
def prelu(x: Operand, weight: Operand) -> Variable:
    """`x` where it is positive, else `weight * x`, with one weight or one for each of axis 1."""
    return Prelu()(*float_inputs(x, weight, required=2))


@register
class Elu(CompositeOp):
    type = "elu"
    alpha: float = 1.0

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return where(x > 0, x, as_real(self.alpha, "alpha") * expm1(x))

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        # The inner `where` keeps an overflow on the other side out of the second derivative.
        return g * where(x > 0, 1, self.alpha * exp(where(x > 0, 0, x)))


@op_function
def elu(x: Operand, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return Elu(alpha=alpha)(as_variable(x))


def _ramp(x: Variable) -> Variable:
    return minimum(maximum(x + 3, 0), 6)


@register
class Hardsigmoid(CompositeOp):
    type = "hardsigmoid"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return _ramp(x) / 6

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return where((x > -3) & (x < 3), g * (1 / 6), 0)


@op_function
def hardsigmoid(x: Operand) -> Variable:
    """`x / 6 + 1 / 2`, clipped to lie from 0 to 1."""
    return Hardsigmoid()(as_variable(x))


@register
class Hardswish(CompositeOp):
    type = "hardswish"

    def decompose(self, x: Variable) -> Variable:
        require_dtype(self.type, "f", x)
        return x * _ramp(x) / 6

    def grad(self, g: Variable, out: Variable, x: Variable) -> Gradients:
        return where(x <= -3, 0, where(x >= 3, g, g * (x * (1 / 3) + 0.5)))


@op_function
def hardswish(x: Operand) -> Variable:
    """`x * hardsigmoid(x)`."""
    return Hardswish()(as_variable(x))


class GatedOp(CompositeOp):
    axis: int = -1

    def halves(self, x: Variable) -> tuple[Variable, ...]:
        require_dtype(self.type, "f", x)
        size = x.shape[as_axis(self.axis, x.ndim)]
        what = f"{self.type} cannot halve axis {self.axis} of {x}, whose size is odd"
        self.require_equal(size, size // 2 * 2, what)
        return split_axis(x, self.axis, [size // 2] * 2)


@register
class Glu(GatedOp):
    """The first half along `axis`, gated by the sigmoid of the second."""

    type = "glu"

    def decompose(self, x: Variable) -> Variable:
        value, gate = self.halves(x)
        return value * sigmoid(gate)


@op_function
def glu(x: Operand, axis: int = -1) -> Variable:
    """The first half of `x` along `axis`, times the sigmoid of the second."""
    return Glu(axis=axis)(as_variable(x))


@register
class Swiglu(GatedOp):
    """The SiLU of the first half along `axis`, times the second."""

    type = "swiglu"

    def decompose(self, x: Variable) -> Variable:
        gate, value = self.halves(x)
        return silu(gate) * value


@op_function
def swiglu(x: Operand, axis: int = -1) -> Variable:
    """The SiLU of the first half of `x` along `axis`, times the second: the gate comes first."""
    return Swiglu(axis=axis)(as_variable(x))
