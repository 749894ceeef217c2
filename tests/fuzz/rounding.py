"""The model of rounding: how far from its float64 value each primitive can take an element.

It is interval arithmetic on the primitives, whose reference kernels do the computing. The bound
holds for every order of summing, and is 0 where nothing can round, as in sums of whole numbers.
"""

import itertools
from dataclasses import dataclass
from functools import reduce

import numpy as np

import opgraph as og
from opgraph.framework.types.dtypes import (
    FLOAT32,
    computing_dtype,
    converted,
    float_limits,
    is_float,
)
from opgraph.ops.control.blocks import ControlFlowOp
from opgraph.ops.math.elementwise import ElementwiseOp

UNKNOWN = np.nan  # the radius of an element that may be anything. Arithmetic hands it on.
LONGEST_CHAIN = 1024  # of float32 additions in a sum or a matrix product, since those are blocked
FUNCTION_ROUNDINGS = 16  # 8 units in the last place, for `exp` and its kin
CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "divide", "sqrt", "cast", "remainder"}
NOT_ROUNDED = {"negative", "abs", "maximum", "minimum", "floor", "ceil", "round", "trunc"}


class Undecided(Exception):
    """Rounding may decide which branch is taken, how long a dim is, or whether a check fails."""


def wide(array):
    array = np.asarray(array)
    return converted(array, np.dtype("float64")) if is_float(array.dtype) else array


@dataclass(frozen=True)
class Ball:
    """A tensor whose elements lie within `radius` of `mid`. What is not a finite float is either
    certain or unknown. Control flow handles it as it does an array."""

    mid: np.ndarray
    radius: np.ndarray

    @staticmethod
    def of(mid, radius=0.0):
        return Ball(wide(mid), np.broadcast_to(radius, np.shape(mid)))

    @property
    def size(self):
        """The largest magnitude of each finite element, and 0 for the others."""
        return np.where(np.isfinite(self.mid), np.abs(self.mid), 0) + self.radius

    @property
    def may_be_zero(self):
        """Where its sign is in doubt."""
        return (self.radius > 0) & (self.radius >= np.abs(self.mid))

    def certain(self):
        if self.radius.any():
            raise Undecided
        return self.mid

    def __bool__(self):
        return bool(self.certain())

    def __getitem__(self, key):
        return Ball(self.mid[key], self.radius[key])

    def __setitem__(self, key, ball):
        self.mid[key], self.radius[key] = ball.mid, ball.radius

    def copy(self):
        return self


def distance(x, y):
    """0 between two NaNs or equal infinities, and unknown between others that are not finite."""
    with np.errstate(all="ignore"):
        gap = np.abs(x - y) if x.dtype.kind == "f" else np.inf
    return np.where((x == y) | ((x != x) & (y != y)), 0, np.where(gap < np.inf, gap, UNKNOWN))


def unit(dtype):
    """The relative error of one rounding. The float64 run itself makes those of float64 too."""
    return float(float_limits(dtype).eps) * (2 if dtype.itemsize == 8 else 0.501)


def _rounded(op, mid, spread, roundings=0, size=None):
    """The ball of a result that takes `roundings` of numbers up to `size`, and is stored."""
    if not is_float(dtype := op.outputs[0].dtype):
        return Ball.of(mid, np.where(spread == 0, 0, UNKNOWN))
    inner, narrow = computing_dtype(dtype), min(dtype, FLOAT32, key=lambda t: t.itemsize)
    limits, magnitude = float_limits(dtype), np.abs(mid)
    size = magnitude + spread if size is None else size
    spread = spread + roundings * (
        unit(inner) * size + float(float_limits(inner).smallest_subnormal) * (size != 0)
    )
    stored = unit(dtype) * (magnitude + spread) + float(limits.smallest_subnormal)
    radius = spread + stored * ((spread != 0) | (wide(converted(mid, narrow)) != mid))
    if not np.all(magnitude + radius < float(limits.max)):
        overflows = magnitude - radius > float(limits.max) * (1 + 2 * unit(dtype))
        radius = np.where(magnitude + radius < float(limits.max), radius, UNKNOWN)
        mid, radius = np.where(overflows, mid * np.inf, mid), np.where(overflows, 0, radius)
    return Ball.of(mid, radius)


def _unless_finite(mid, spread, ball):
    """Rounding does nothing to a NaN or an infinity."""
    return Ball.of(ball.mid, np.where(np.isfinite(mid), ball.radius, np.where(spread, UNKNOWN, 0)))


def in_float64(op, *arrays):
    if op.type == "cast" and is_float(op.dtype):
        return arrays[0].astype("float64")
    try:
        found = op.kernel(np, *op.arguments(arrays))
    except np.linalg.LinAlgError:
        raise og.RunError(f"the matrix {op.failure}") from None
    return [np.asarray(x) for x in found] if op.gives_tuple else np.asarray(found)


# The rules. Each takes the op and the balls of its inputs.


def elementwise(op, *inputs):
    """Between its jumps and turns, a function has its extremes at the corners."""
    mid = in_float64(op, *(x.mid for x in inputs))
    spread = sum(0 * x.radius for x in inputs)
    if any(x.radius.any() for x in inputs):
        ends = [
            (x.mid - x.radius, x.mid + x.radius)
            if x.mid.dtype.kind == "f" and x.radius.any()
            else (x.mid,)
            for x in inputs
        ]
        moves = (distance(in_float64(op, *corner), mid) for corner in itertools.product(*ends))
        spread = reduce(np.maximum, moves, spread)
        spread = np.where(_turns(op, inputs[0], inputs[-1], spread), UNKNOWN, spread)
        spread = spread + inputs[0].radius if op.type in ("sin", "cos") else spread
    if op.type in NOT_ROUNDED:
        return Ball.of(mid, spread)
    roundings = 0 if op.type in CORRECTLY_ROUNDED else FUNCTION_ROUNDINGS
    return _unless_finite(mid, spread, _rounded(op, mid, spread, roundings))


def _turns(op, x, y, spread):
    """Where the corners may miss what happens between them."""
    match op.type:
        case "divide" | "floor_divide":
            return y.may_be_zero
        case "remainder":
            moves = x.radius + y.radius * (np.abs(x.mid / y.mid) + 1)
            return np.maximum(spread, moves) > np.abs(y.mid) / 4
        case "pow" | "atan2":
            return x.may_be_zero | y.may_be_zero
        case "tan":
            return x.radius >= np.abs(np.cos(x.mid))
        case "cast" if not is_float(op.dtype):
            return x.may_be_zero if op.dtype == bool else x.radius >= 1
    return False


def equality(op, x, y):
    """The very same ball on both sides is one number, as in `x != x` and `x == max(x)`."""
    reach, same = x.radius + y.radius, (x.mid == y.mid) & (x.radius == y.radius)
    near = (reach > 0) & (distance(x.mid, y.mid) <= reach) & ~same
    return Ball.of(in_float64(op, x.mid, y.mid), np.where(near, UNKNOWN, 0 * reach))


def moved(op, *inputs):
    mids = in_float64(op, *(x.mid for x in inputs))
    plain = op.with_attributes(value=0) if op.type == "pad_axis" else op
    radii = in_float64(plain, *(x.radius for x in inputs))
    return list(map(Ball.of, mids, radii)) if op.gives_tuple else Ball.of(mids, radii)


def where(op, condition, x, y):
    either = distance(x.mid, y.mid) + x.radius + y.radius
    radius = np.where(condition.radius == 0, np.where(condition.mid, x.radius, y.radius), either)
    return Ball.of(np.where(condition.mid, x.mid, y.mid), radius)


def check(op, x, valid):
    return Ball.of(in_float64(op, x.mid, valid.certain()), x.radius)


def gather(op, x, index):
    mid, radius = (in_float64(op, part, index.mid) for part in (x.mid, x.radius))
    after = (1,) * (x.mid.ndim - op.axis - 1) * op.whole
    return Ball.of(mid, radius + index.radius.reshape(index.mid.shape + after))


def scatter(op, x, index, updates):
    def kernel(x, updates):
        return in_float64(op, x, index.mid, updates)

    if op.mode in ("add", "multiply"):
        ball = (_added if op.mode == "add" else _multiplied)(op, kernel, x, updates)
    else:
        widest = op if op.mode == "replace" else op.with_attributes(mode="maximum")
        radius = in_float64(widest, x.radius, index.mid, updates.radius)
        ball = Ball.of(kernel(x.mid, updates.mid), radius * (1 if widest is op else 2))
    return Ball.of(ball.mid, ball.radius + index.radius.sum())


def are_whole(*balls):
    return all(np.all((x.mid == np.rint(x.mid)) | (x.mid != x.mid)) for x in balls)


def _sum_ball(op, mid, spread, size, additions, whole):
    """Each addition errs by a rounding of at most the sum of the terms' magnitudes."""
    if op.type != "scatter" and op.outputs[0].dtype.itemsize < 8:
        additions = np.minimum(additions, LONGEST_CHAIN)
    additions = np.where(whole & (spread == 0) & (size <= 2**24), 0, np.maximum(additions, 0))
    if is_float(dtype := op.outputs[0].dtype):
        spread = np.where(size < float(float_limits(computing_dtype(dtype)).max), spread, UNKNOWN)
    return _unless_finite(mid, 0 * spread, _rounded(op, mid, spread, additions, size))


def _added(op, kernel, *inputs):
    mid, spread = kernel(*(x.mid for x in inputs)), kernel(*(x.radius for x in inputs))
    sizes = [x.size for x in inputs]
    terms = kernel(*(np.sign(size) for size in sizes))
    return _sum_ball(op, mid, spread, kernel(*sizes), terms - 1, are_whole(*inputs))


def contract(op, x, y):
    def times(a, b):
        return in_float64(op, np.asarray(a, "float64"), np.asarray(b, "float64"))

    a, b = x.size, y.size
    spread = times(a, y.radius) + times(x.radius, b) if x.radius.any() or y.radius.any() else 0.0
    if np.isinf(x.mid).any() or np.isinf(y.mid).any():
        signless = times(np.isinf(x.mid), y.may_be_zero) + times(x.may_be_zero, np.isinf(y.mid))
        spread = np.where(signless, UNKNOWN, spread)
    terms = times(np.sign(a), np.sign(b))
    return _sum_ball(op, in_float64(op, x.mid, y.mid), spread, times(a, b), terms, are_whole(x, y))


def _multiplied(op, kernel, *inputs):
    """Whether a part of a product overflows or underflows depends on the order."""
    mid, size = kernel(*(x.mid for x in inputs)), kernel(*(x.size for x in inputs))
    if not is_float(dtype := op.outputs[0].dtype):
        return Ball.of(mid, 0 * kernel(*(1 + x.radius for x in inputs)))
    limits, factors = float_limits(computing_dtype(dtype)), sum(x.mid.size for x in inputs)
    peak = kernel(*(np.maximum(np.abs(x.mid) + x.radius, 1) for x in inputs))
    spread = np.abs(size - np.abs(mid))
    if not are_whole(*inputs) or any(x.radius.any() for x in inputs) or np.any(peak > 2**24):
        spread = spread + factors * (
            unit(computing_dtype(dtype)) * size + peak * float(limits.smallest_subnormal)
        )
    return _rounded(op, mid, np.where(peak < float(limits.max), spread, UNKNOWN))


def extreme(op, x):
    """The ball of the winner, if no other element comes close to it."""
    mid = in_float64(op, x.mid)
    if not x.radius.any():
        return Ball.of(mid)
    best = mid if op.keepdims else np.expand_dims(mid, op.axes)
    widest = x.radius.max(op.axes, keepdims=True)
    own = np.where(x.mid == best, x.radius, 0).max(op.axes, keepdims=True) + 0 * widest
    rivals = (distance(x.mid, best) <= x.radius + own) & (x.radius + own > 0)
    contested = 2 * np.where(rivals, x.radius, 0).max(op.axes, keepdims=True) + own
    alone = (rivals & (x.mid != best)).sum(op.axes, keepdims=True) == 0
    alone &= (x.mid == best).sum(op.axes, keepdims=True) == 1
    return Ball.of(mid, np.where(alone, own, contested).reshape(mid.shape))


def argsort(op, x):
    order = in_float64(op, x.mid)
    mid, radius = (np.take_along_axis(part, order, -1) for part in (x.mid, x.radius))
    reach = radius[..., 1:] + radius[..., :-1]
    near = (reach > 0) & (distance(mid[..., 1:], mid[..., :-1]) <= reach)
    return Ball.of(order, np.where(near, UNKNOWN, 0 * reach).sum(-1, keepdims=True))


def by_library(op, *inputs):
    """LAPACK's result is exact for inputs that are a few roundings off, so it tries those."""
    if not all(np.isfinite(x.mid + x.radius).all() for x in inputs):
        raise Undecided
    generator, rounding = np.random.default_rng(0), unit(computing_dtype(op.inputs[0].dtype))

    def results(arrays):
        found = in_float64(op, *arrays)
        return found if op.gives_tuple else [found]

    def shaken(x):
        reach = x.radius + 8 * rounding * np.abs(x.mid).max((-2, -1), keepdims=True, initial=0)
        return x.mid + reach * generator.uniform(-1, 1, x.mid.shape)

    mids, tries = (
        results([x.mid for x in inputs]),
        [results(list(map(shaken, inputs))) for _ in range(6)],
    )
    spreads = (
        np.max([distance(x, mid) for x in own], 0) for mid, *own in zip(mids, *tries, strict=True)
    )
    margin = 4 * max(inputs[0].mid.shape[-2:])  # Errors may all have one sign.
    balls = [
        _rounded(op, mid, margin * spread, 4) for mid, spread in zip(mids, spreads, strict=True)
    ]
    return balls if op.gives_tuple else balls[0]


def _by_kernel(rule):
    return lambda op, x: rule(op, lambda array: in_float64(op, array), x)


RULES = {
    **dict.fromkeys(["sum", "cumsum", "fold"], _by_kernel(_added)),
    **dict.fromkeys(["prod", "cumprod"], _by_kernel(_multiplied)),
    **dict.fromkeys(["max", "min"], extreme),
    **dict.fromkeys(["equal", "not_equal"], equality),
    **{rule.__name__: rule for rule in (where, check, gather, scatter, contract, argsort)},
    "cast": elementwise,
    "unpack_nibbles": lambda op, x: Ball.of(in_float64(op, x.mid), x.radius.repeat(2, -1) * 256),
}


def rule_for(op):
    """None for an op that needs no rule, since it only runs other ops or takes no floats."""
    if isinstance(op, (og.CompositeOp, ControlFlowOp)) or not op.inputs or not op.outputs:
        return None
    if op.calls_library:
        return by_library
    if op.type in RULES or isinstance(op, ElementwiseOp):
        return RULES.get(op.type, elementwise)
    assert op.only_moves, f"{op.type} needs a rule for its rounding, in {__file__}"
    return moved
