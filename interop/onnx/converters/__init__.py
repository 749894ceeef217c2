"""The converters, one file a family of ONNX ops. Importing this registers them all."""

from . import microsoft, precision
from .control import branches, loops, scans
from .math import draws, elementwise, matrices, quantization, reductions, signals, softmax
from .neural import activations, norms, recurrent, resizing, sampling, windows
from .tensor import scattering, selecting, sequences, shapes, slicing
