"""The operators, one file a topic. Importing this registers them all.

Each op is a class, followed by the public function that builds it. A class has a docstring only
where it has more to say than its function does.
"""

# isort: off
from .control import markers
from .control.branches import cond
from .control.loops import scan, while_loop
from .control.recompute import recompute
from .language.cache import cached_attention
from .language.positions import rotary_embedding
from .language.tokens import sample_token
from .linalg import narrow as _narrow
from .linalg.contraction import matmul
from .linalg.dense import linear
from .linalg.distances import cdist, cosine_similarity, normalize
from .linalg.einsum import einsum, tensordot
from .linalg.matrices import bmm, diag, diagonal, dot, mm, outer, trace
from .math.aligned import elementwise_add, elementwise_div, elementwise_mul, elementwise_sub
from .math.arithmetic import add, divide, maximum, minimum, multiply, negative, subtract
from .math.comparison import equal, greater, greater_equal, less, less_equal, not_equal
from .math.elementwise import where
from .math.exponential import erf, erfc, exp, expm1, log, log1p, sqrt
from .math.logic import bitwise_and, bitwise_not, bitwise_or, bitwise_xor
from .math.logic import bitwise_left_shift, bitwise_right_shift
from .math.logic import logical_and, logical_not, logical_or, logical_xor
from .math.piecewise import abs, clip, lerp, masked_fill, nan_to_num, sign
from .math.piecewise import isclose, isfinite, isinf, isnan
from .math.powers import exp2, log2, log10, logaddexp, pow, reciprocal, rsqrt, square
from .math.rounding import ceil, floor, floor_divide, fmod, frac, remainder, round, trunc
from .math.trigonometry import acos, acosh, asin, asinh, atan, atan2, atanh
from .math.trigonometry import cos, cosh, sin, sinh, tan, tanh
from .neural.activations import elu, gelu, glu, hardsigmoid, hardswish, leaky_relu
from .neural.activations import logsigmoid, prelu, relu, sigmoid, silu, softplus, swiglu
from .neural.adaptive_pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from .neural.adaptive_pooling import adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d
from .neural.attention import scaled_dot_product_attention
from .neural.class_losses import cross_entropy, nll_loss
from .neural.convolution import conv1d, conv2d, conv3d, conv_weight
from .neural.convolution import conv_transpose1d, conv_transpose2d, conv_transpose3d
from .neural.ctc import ctc_loss
from .neural.dropout import dropout
from .neural.embeddings import embedding, embedding_bag
from .neural.interpolation import interpolate, pixel_shuffle, pixel_unshuffle
from .neural.losses import binary_cross_entropy, binary_cross_entropy_with_logits
from .neural.losses import huber_loss, kl_div, l1_loss, mse_loss, smooth_l1_loss
from .neural.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from .neural.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from .neural.sampling import affine_grid, grid_sample
from .neural.softmax import log_softmax, softmax
from .reduce.collectives import all_gather, all_reduce, broadcast, reduce_scatter
from .reduce.counting import bincount, unique
from .reduce.cumulative import cumprod, cumsum, logcumsumexp, prod
from .reduce.ordering import argmax, argmin, argsort, sort, topk
from .reduce.quantiles import median, quantile
from .reduce.reduction import max, mean, min, sum
from .reduce.searching import bucketize, searchsorted
from .reduce.statistics import all, any, count_nonzero, logsumexp, norm, std, var
from .special.bessel import i0
from .special.gamma import digamma, lgamma
from .special.normal import erfinv, ndtri
from .tensor import checks
from .tensor.axes import flatten, flip, movedim, narrow, squeeze, swapaxes, unflatten, unsqueeze
from .tensor.creation import cast, constant, full, full_like, identity
from .tensor.creation import ones, ones_like, stop_gradient, zeros, zeros_like
from .tensor.distributions import bernoulli, multinomial, normal, rand_like, randint
from .tensor.distributions import randint_like, randn, randn_like, randperm, uniform
from .tensor.indexed import gather, index_add, index_select, scatter, scatter_add, scatter_reduce
from .tensor.indexing import masked_select, nonzero
from .tensor.joining import chunk, concat, split, stack, unbind
from .tensor.padding import pad, repeat_interleave, roll, tile
from .tensor.random import rand
from .tensor.ranges import arange, eye, linspace, meshgrid, one_hot, tril, triu
from .tensor.state import assign, next_value
from .tensor.views import broadcast_tensors, expand, reshape, transpose
from .tensor.windows import fold, unfold

# The other names that PyTorch and NumPy have for them.
sub, mul, div, true_divide, neg = subtract, multiply, divide, divide, negative
eq, ne, lt, le, gt, ge = equal, not_equal, less, less_equal, greater, greater_equal
absolute, clamp, amax, amin = abs, clip, max, min
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
cat, concatenate = concat, concat
permute, moveaxis, broadcast_to = transpose, movedim, expand

# The functions alone: without this, the names of the modules above would be exported too.
__all__ = sorted(name for name, value in globals().items() if callable(value))  # pyright: ignore[reportUnsupportedDunderAll]
