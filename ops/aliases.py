"""The other names that PyTorch and NumPy have for ops."""

from .math.arithmetic import divide, multiply, negative, subtract
from .math.comparison import equal, greater, greater_equal, less, less_equal, not_equal
from .math.piecewise import abs, clip
from .math.trigonometry import acos, acosh, asin, asinh, atan, atan2, atanh
from .reduce.reduction import max, min
from .tensor.axes import movedim
from .tensor.joining import concat
from .tensor.views import expand, transpose

__all__ = [
    "absolute",
    "amax",
    "amin",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "broadcast_to",
    "cat",
    "clamp",
    "concatenate",
    "div",
    "eq",
    "ge",
    "gt",
    "le",
    "lt",
    "moveaxis",
    "mul",
    "ne",
    "neg",
    "permute",
    "sub",
    "true_divide",
]

sub, mul, div, true_divide, neg = subtract, multiply, divide, divide, negative
eq, ne, lt, le, gt, ge = equal, not_equal, less, less_equal, greater, greater_equal
absolute, clamp, amax, amin = abs, clip, max, min
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
cat, concatenate = concat, concat
permute, moveaxis, broadcast_to = transpose, movedim, expand
