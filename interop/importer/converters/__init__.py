"""The converters, one file a family of ONNX ops. Importing this registers them all."""

from . import elementwise, layers, reductions, shapes, slicing, windows
