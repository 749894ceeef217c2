"""The op that scales gradients on their way into float16, and back on their way out."""

from __future__ import annotations

from ...framework import Gradients, Variable, register
from ...framework.autodiff.derivatives import is_scaled_pass
from ...framework.errors import ShapeError
from ...framework.lowering import Builder, Value
from ...framework.types.dtypes import Array, ArrayModule
from ...framework.types.shapes import TensorType
from ..families import ViewOp
from ..operands import require_dtype


@register
class ScaleGradient(ViewOp):
    """The same value, for which a loss's gradient is multiplied, or with `inverse` divided.

    Other derivatives pass unchanged: they start from seeds of about 1, which the scale would
    overflow, and no skipped step would make up for that.
    """

    type = "scale_gradient"
    is_elementwise = True
    inverse: bool = False

    def infer(self, x: Variable, scale: Variable) -> TensorType:
        if scale.ndim:
            raise ShapeError(f"scale_gradient scales by one number, not by {scale}")
        return TensorType(x.shape, require_dtype(self.type, "f", x, scale))

    def kernel(self, xp: ArrayModule, x: Array, scale: Array) -> Array:
        return x

    def grad(self, g: Variable, out: Variable, x: Variable, scale: Variable) -> Gradients:
        # The gradient of this gradient crosses the same border the other way.
        scaled = g * (1 / scale if self.inverse else scale) if is_scaled_pass.get() else g
        return ScaleGradient(inverse=not self.inverse)(scaled, scale), None

    def lower(self, b: Builder, x: Value, scale: Value) -> Value:
        return x
