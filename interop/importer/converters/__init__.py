"""The converters, one file a family of ONNX ops. Importing this registers them all."""

from . import (
    control,
    draws,
    elementwise,
    layers,
    matrices,
    microsoft,
    norms,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    scattering,
    selecting,
    sequences,
    shapes,
    signals,
    slicing,
    softmax,
    windows,
)
