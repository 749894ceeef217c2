"""The operators, one file a family. Importing this registers them all."""

from . import checks as checks
from .arithmetic import *
from .comparison import *
from .contraction import *
from .creation import *
from .elementwise import *
from .exponential import *
from .indexed import *
from .joining import *
from .logic import *
from .loops import *
from .random import *
from .reduction import *
from .state import *
from .views import *
from .windows import *
