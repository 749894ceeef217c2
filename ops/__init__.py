"""The operators, one file a family. Importing this registers them all."""

from . import checks as checks
from .activations import *
from .adaptive_pooling import *
from .aliases import *
from .aligned import *
from .arithmetic import *
from .attention import *
from .axes import *
from .branches import *
from .class_losses import *
from .collectives import *
from .comparison import *
from .contraction import *
from .convolution import *
from .creation import *
from .cumulative import *
from .dense import *
from .distributions import *
from .elementwise import *
from .embeddings import *
from .exponential import *
from .indexed import *
from .indexing import *
from .interpolation import *
from .joining import *
from .logic import *
from .loops import *
from .losses import *
from .matrices import *
from .normalization import *
from .ordering import *
from .padding import *
from .piecewise import *
from .pooling import *
from .powers import *
from .probabilities import *
from .random import *
from .ranges import *
from .reduction import *
from .regularization import *
from .rounding import *
from .state import *
from .statistics import *
from .summation import *
from .trigonometry import *
from .views import *
from .windows import *

# The functions alone: without this, the names of the modules above would be exported too.
__all__ = sorted(name for name, value in globals().items() if callable(value))  # pyright: ignore[reportUnsupportedDunderAll]
