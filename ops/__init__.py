"""The operators, one file a family. Importing this registers them all."""

from .aliases import *
from .control.branches import *
from .control.loops import *
from .linalg.contraction import *
from .linalg.dense import *
from .linalg.einsum import *
from .linalg.matrices import *
from .math.aligned import *
from .math.arithmetic import *
from .math.comparison import *
from .math.elementwise import *
from .math.exponential import *
from .math.logic import *
from .math.piecewise import *
from .math.powers import *
from .math.rounding import *
from .math.trigonometry import *
from .neural.activations import *
from .neural.adaptive_pooling import *
from .neural.attention import *
from .neural.class_losses import *
from .neural.convolution import *
from .neural.dropout import *
from .neural.embeddings import *
from .neural.interpolation import *
from .neural.losses import *
from .neural.normalization import *
from .neural.pooling import *
from .neural.softmax import *
from .reduce.collectives import *
from .reduce.cumulative import *
from .reduce.ordering import *
from .reduce.reduction import *
from .reduce.statistics import *
from .tensor import checks as checks
from .tensor.axes import *
from .tensor.creation import *
from .tensor.distributions import *
from .tensor.indexed import *
from .tensor.indexing import *
from .tensor.joining import *
from .tensor.padding import *
from .tensor.random import *
from .tensor.ranges import *
from .tensor.state import *
from .tensor.views import *
from .tensor.windows import *

# The functions alone: without this, the names of the modules above would be exported too.
__all__ = sorted(name for name, value in globals().items() if callable(value))  # pyright: ignore[reportUnsupportedDunderAll]
