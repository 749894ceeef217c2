"""Programs, their parts, and what can be done with them without knowing any one operator.

The floors above import the names of those parts from here.
"""

from .block import Block
from .composite import CompositeOp
from .op_functions import op_function
from .operator import Gradients, OperatorWithKernel
from .program import Program
from .registry import register
from .variable import Data, Parameter, State, Variable
