"""ONNX in and out. The `onnx` library is an extra, and is imported only when a model is used."""
