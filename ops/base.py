"""The framework's names that nearly every file of ops needs, in one import."""

from ..framework.composite import CompositeOp
from ..framework.op_functions import op_function
from ..framework.operator import Gradients, OperatorWithKernel
from ..framework.registry import register
from ..framework.variable import Variable

__all__ = ["CompositeOp", "Gradients", "OperatorWithKernel", "Variable", "op_function", "register"]
