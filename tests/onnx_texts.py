"""Small ONNX models written as text, and their import held to onnxruntime."""

import numpy as np
import onnx
import onnxruntime

import opgraph as og


def model_of(text, opset=21, **initializers):
    """`text` is a graph in ONNX's syntax, from its signature on, and perhaps functions."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph '
    model = onnx.parser.parse_model(header + text)
    for name, value in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def imported(model, path):
    path.write_bytes(model.SerializeToString())
    return og.from_onnx(path)


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def assert_agrees(exe, program, model, *feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for feed in feeds:
        feed = {name: np.asarray(value) for name, value in feed.items()}
        ours = exe.run(program, feed, [output.name for output in model.graph.output])
        for mine, theirs in zip(ours, session.run(None, feed), strict=True):
            np.testing.assert_allclose(mine, theirs, 1e-5, 1e-5, strict=True)
