"""The operators, one file a family. Importing this registers them all."""

from . import checks as checks
from .activations import *
from .adaptive_pooling import *
from .arithmetic import *
from .attention import *
from .class_losses import *
from .branches import *
from .comparison import *
from .contraction import *
from .convolution import *
from .creation import *
from .dense import *
from .elementwise import *
from .exponential import *
from .indexed import *
from .joining import *
from .logic import *
from .loops import *
from .normalization import *
from .pooling import *
from .probabilities import *
from .random import *
from .reduction import *
from .regularization import *
from .state import *
from .views import *
from .windows import *
