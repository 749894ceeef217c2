"""opgraph: build a static program of ops, differentiate it, and run it as fused native kernels."""

import sys as _sys

from . import nn
from .compiler.transforms.adapters import add_adapters
from .compiler.transforms.amp import amp
from .compiler.transforms.vmap import vmap
from .executor.debug.divergence import compare_executors
from .executor.debug.gradient_check import check_gradients
from .executor.debug.numerics import check_numerics
from .executor.executor import Executor
from .executor.function import function
from .executor.quantizing import quantization_report, quantize
from .executor.saving import save
from .framework.autodiff.derivatives import append_backward, gradients, hessian, jacobian, jvp
from .framework.block import Block
from .framework.composite import CompositeOp
from .framework.context import default_main_program, name_scope
from .framework.declare import create_global_var, create_parameter, data
from .framework.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    FeedError,
    FileError,
    GradientError,
    NoGradientWarning,
    NotFoundError,
    ProgramError,
    RunError,
    ShapeError,
)
from .framework.hints import habits as _habits
from .framework.io.files import load, load_state
from .framework.operator import OperatorWithKernel
from .framework.program import Program, program_guard
from .framework.registry import register
from .framework.runtime.kernels import register_kernel
from .framework.runtime.place import CPUPlace, CUDAPlace
from .framework.runtime.scope import Scope
from .framework.types.dims import Dim
from .framework.types.shapes import TensorType
from .framework.variable import Parameter, Variable
from .interop.native import export
from .interop.onnx.exporter import to_onnx
from .interop.onnx.importer import from_onnx
from .interop.torch import from_torch, to_state_dict
from .nn import distributed, initializer
from .nn.optim import optimizers as optimizer
from .nn.training.callbacks import Callback, Checkpoint, EarlyStopping
from .nn.training.metrics import Metric
from .nn.training.monitor import GradientMonitor, GradientWarning
from .nn.training.trainer import Trainer
from .ops import *
from .ops.linalg import public as linalg

# These live elsewhere, but `import opgraph.optimizer` works too.
_sys.modules[f"{__name__}.distributed"] = distributed
_sys.modules[f"{__name__}.initializer"] = initializer
_sys.modules[f"{__name__}.linalg"] = linalg
_sys.modules[f"{__name__}.optimizer"] = optimizer

_habits.explain_module(_sys.modules[__name__], "og", _habits.PACKAGE)
_habits.explain_module(nn, "og.nn", _habits.LAYERS)
_habits.explain_module(nn.utils, "og.nn.utils", _habits.UTILITIES)
_habits.explain_module(optimizer, "og.optimizer", _habits.OPTIMIZERS)
_habits.explain_module(initializer, "og.initializer", {})
_habits.explain_module(linalg, "og.linalg", _habits.LINEAR_ALGEBRA)
_habits.explain_module(distributed, "og.distributed", _habits.DISTRIBUTED)

__version__ = "0.2.0"

# All that is imported above, without the folders that it comes from. It is one expression, since
# pyright would take a literal list for the whole, and report every other name as private.
_MODULES = ("distributed", "initializer", "linalg", "nn", "optimizer")
__all__ = [k for k, x in globals().items() if k in _MODULES or (callable(x) and k[0] != "_")]  # pyright: ignore[reportUnsupportedDunderAll]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
