"""Models of one node that onnxruntime's optimizers may leave, and their feeds."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

SIZES = {"b": 2, "s": 3, "past": 2, "total": 5, "k": 4}
STANDARD_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization", "MemcpyFromHost")
OWN_TYPES = {"mean": "float32", "factor": "float32", "lengths": "int32"}


class Fed:
    """An input of the model. Each name in `shape` is a dim; without `value` it is random."""

    def __init__(self, shape, value=None, dtype="int32"):
        self.shape = [int(size) if size.isdigit() else size for size in shape.split()]
        self.value = None if value is None else np.asarray(value, dtype)


def _declared(name, dtype, shape=None):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


class Case:
    """An input is a `Fed`, a tuple for a weight of that shape, an array, or None."""

    def __init__(self, op_type, *inputs, outputs="y", sizes=(), **attributes):
        self.op_type, self.inputs, self.attributes = op_type, inputs, attributes
        self.outputs = ["" if name == "-" else name for name in outputs.split()]
        self.fetches = [name for name in self.outputs if name]
        self.names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
        self.weights = [f"in{i}" for i, x in enumerate(inputs) if isinstance(x, tuple)]
        self.sizes = SIZES | dict(sizes)

    def arrays(self, dtype="float32"):
        """Every input's value. The floats are those that a float16 can hold."""
        rng, arrays = np.random.default_rng(0), {}
        for name, x in zip(self.names, self.inputs, strict=True):
            value = x.value if isinstance(x, Fed) else x
            if x is not None and not isinstance(value, np.ndarray):
                value = rng.normal(0, 0.7, value or [self.sizes.get(n, n) for n in x.shape])
            if value is not None:
                is_float = value.dtype.kind == "f"
                arrays[name] = value.astype("float16").astype(dtype) if is_float else value
        return arrays

    def build(self, dtype="float32"):
        """The model and its feed."""
        arrays, pairs = self.arrays(dtype), zip(self.names, self.inputs, strict=True)
        shapes = {name: x.shape for name, x in pairs if isinstance(x, Fed)}
        domain = "" if self.op_type in STANDARD_DOMAIN else "com.microsoft"
        graph = helper.make_graph(
            [
                helper.make_node(
                    self.op_type, self.names, self.outputs, domain=domain, **self.attributes
                )
            ],
            "fused",
            [_declared(name, arrays[name].dtype, shape) for name, shape in shapes.items()],
            [_declared(name, OWN_TYPES.get(name, dtype)) for name in self.fetches],
            [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in shapes],
        )
        opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        return model, {name: arrays[name] for name in shapes}

    def expected(self):
        """What onnxruntime gives in float32."""
        model, feed = self.build()
        return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
