"""The converters, one file a family of ONNX ops. Importing this registers them all."""

from . import control, elementwise, layers, recurrent, reductions, shapes, slicing, windows
