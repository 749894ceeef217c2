"""The ops that onnxruntime's optimizers leave in a model, most in the domain `com.microsoft`."""

from . import attention, fused, grouped_query, heads, norms, quantized
