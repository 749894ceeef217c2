"""Scalar expressions: what is computed for one element, such as `exp(x[i, j] - top[i])`.

They are immutable and hash-consed: building an expression that exists already gives that same
object. So common subexpressions are found by identity, and a kernel computes each of them once.
Build them with the functions of this module, which also fold constants where that changes no bit.

No arithmetic is done in float16 or bfloat16. Such a value can be read, selected and stored, and for
anything else it is cast to float32 and back.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ...framework import lowering
from ...framework.lowering import Combiner
from ...framework.types.dtypes import BOOL, FLOAT32, INT64, DType, converted, is_float, is_half
from ...framework.types.dtypes import Number as PythonNumber
from .index import Index, Loaded, Quotient, Remainder, Var, combine
from .sizes import typical

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

# Every scalar function that a back end must offer, with its rough cost in additions.
COSTS = {
    **dict.fromkeys(COMPARISONS, 1),
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "abs", "maximum", "minimum"), 1),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "where"), 1),
    **dict.fromkeys(("bitwise_left_shift", "bitwise_right_shift", "shift_right_logical"), 1),
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "cast", "bitcast", "multiply_add"), 1),
    **dict.fromkeys(("divide", "sqrt"), 6),
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "tanh", "erf", "erfc"), 20),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "pow", "atan2"), 100),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 40),
    **dict.fromkeys(("sinh", "cosh", "asinh", "acosh", "atanh"), 40),
}
_FOLDED = frozenset(
    [*COMPARISONS, "add", "subtract", "multiply", "divide", "negative", "bitwise_and", "bitwise_or"]
)


@dataclass(frozen=True, eq=False)
class Expr:
    """One element's worth of computation. Build them with the functions below."""

    dtype: DType
    operands: tuple[Expr, ...] = field(init=False, repr=False)
    indices: tuple[Index, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        """Sort its fields' parts by kind, so that code which only walks need know no subclass."""
        parts = [x for own in vars(self).values() for x in (own if type(own) is tuple else [own])]
        vars(self)["operands"] = tuple([x for x in parts if isinstance(x, Expr)])
        vars(self)["indices"] = tuple([x for x in parts if isinstance(x, Index)])

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(x.variables for x in (*self.operands, *self.indices)))

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        """The operands, and the expressions that its indices load."""
        return (*self.operands, *loaded_values(self.indices))

    @cached_property
    def height(self) -> int:
        """How deeply a function that recurses on it will."""
        return max((child.height + 1 for child in self.children), default=0)


@dataclass(frozen=True, eq=False)
class Number(Expr):
    value: PythonNumber


@dataclass(frozen=True, eq=False)
class Position(Expr):
    """An index as an int64."""

    index: Index


@dataclass(frozen=True, eq=False)
class Read(Expr):
    """An element of a stage, by an index for each axis; later of a buffer, by one flat index."""

    source: Any
    at: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    function: str
    arguments: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Guard(Expr):
    """`value` where no condition is negative. Elsewhere it is `otherwise`, and reads nothing."""

    conditions: tuple[Index, ...]
    value: Expr
    otherwise: Expr


@dataclass(frozen=True, eq=False)
class Reduction(Expr):
    """`value` combined over a loop of its own, in order, for as long as it `proceeds`."""

    combiner: Combiner
    var: Var
    value: Expr
    proceeds: Expr | None

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(x.variables for x in self.operands)) - {self.var}


@dataclass(frozen=True, eq=False)
class Checked(Expr):
    """`value` where it is `valid`. Elsewhere it is 0, and the run fails after this kernel."""

    valid: Expr
    value: Expr


E = TypeVar("E", bound=Expr)
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


def _intern(cls: type[E], *fields: Any, key: object = None) -> E:
    identity = (cls, *fields) if key is None else (cls, key)
    if (found := _interned.get(identity)) is None:
        found = _interned[identity] = cls(*fields)
    return found


def number(value: PythonNumber, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        rounded = converted(np.asarray(value), dtype)
    return _intern(Number, dtype, rounded.item(), key=(dtype, rounded.tobytes()))


def neutral(combiner: Combiner, dtype: DType) -> Expr:
    return number(lowering.neutral(combiner, dtype), dtype)


def position(index: Index) -> Expr:
    if not index.terms and isinstance(index.offset, int):
        return number(index.offset, INT64)
    return _intern(Position, INT64, index)


def read(source: Any, indices: Iterable[Index]) -> Read:
    return _intern(Read, source.dtype, source, tuple(indices))


def reduction(combiner: Combiner, var: Var, value: Expr, proceeds: Expr | None = None) -> Expr:
    return _intern(Reduction, value.dtype, combiner, var, value, proceeds)


def checked(valid: Expr, value: Expr) -> Expr:
    return value if _is(valid, True) else _intern(Checked, value.dtype, valid, value)


def guard(conditions: Iterable[Index], value: Expr, otherwise: Expr) -> Expr:
    open_ = [condition for condition in conditions if not condition.at_least(0)]
    if any(condition.below(0) for condition in open_):
        return otherwise
    if not open_ or value is otherwise:
        return value
    if (
        isinstance(value, Guard)
        and value.otherwise is otherwise
        and not loaded_values(value.indices)
    ):
        open_, value = [*open_, *value.conditions], value.value
    return _intern(Guard, value.dtype, tuple(dict.fromkeys(open_)), value, otherwise)


def cast(x: Expr, dtype: DType, function: str = "cast") -> Expr:
    if x.dtype == dtype:
        return x
    if isinstance(x, Number) and function == "cast" and (is_float(dtype) or not is_float(x.dtype)):
        return number(x.value, dtype)
    if function == "cast" and (is_half(dtype) or is_half(x.dtype)):
        if narrowed(x).dtype == dtype:
            return narrowed(x)
        if FLOAT32 not in (dtype, x.dtype):
            return cast(cast(x, FLOAT32), dtype)
    return _intern(Apply, dtype, function, (x,))


def widened(x: Expr) -> Expr:
    """`x` in the dtype that it is computed in."""
    return cast(x, FLOAT32) if is_half(x.dtype) else x


def narrowed(x: Expr) -> Expr:
    """The half that `x` is the widening of, or else `x`."""
    widens = isinstance(x, Apply) and x.function == "cast" and is_half(x.operands[0].dtype)
    return x.operands[0] if widens else x


def _is(x: Expr, value: PythonNumber) -> bool:
    return isinstance(x, Number) and x.value == value


def apply(function: str, *operands: Expr) -> Expr:
    """A scalar function, simplified only in ways that keep every bit, of NaN and -0.0 too."""
    if function not in COSTS:
        raise KeyError(f"there is no scalar function {function!r}")
    dtype, x, y = BOOL if function in COMPARISONS else operands[-1].dtype, operands[0], operands[-1]
    if is_half(y.dtype) and function != "where":
        return cast(apply(function, *map(widened, operands)), dtype)
    if function in _FOLDED and all(isinstance(operand, Number) for operand in operands):
        with np.errstate(all="ignore"):
            arrays = [np.asarray(n.value, n.dtype) for n in operands if isinstance(n, Number)]
            return number(getattr(np, function)(*arrays).item(), dtype)
    if function == "where" and (isinstance(x, Number) or operands[1] is y):
        return y if _is(x, False) else operands[1]
    if function == "multiply" and (_is(x, 1) or _is(y, 1)):
        return y if _is(x, 1) else x
    if function == "divide" and isinstance(y, Number):
        mantissa, exponent = math.frexp(y.value)
        if abs(mantissa) == 0.5 and abs(exponent) < 100:  # The reciprocal is exact.
            return apply("multiply", x, number(1 / y.value, dtype))
    return _intern(Apply, dtype, function, operands)


def fused_add(total: Expr, term: Expr) -> Expr:
    """Their sum. A `term` that is a product of floats is not rounded first."""
    if isinstance(term, Apply) and term.function == "multiply" and is_float(term.dtype):
        return apply("multiply_add", *term.arguments, total)
    return apply("add", total, term)


def loaded_values(indices: Iterable[Index]) -> list[Expr]:
    return [atom.value for index in indices for atom in index.atoms() if isinstance(atom, Loaded)]


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct expression under `roots`, parents and first operands first."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        if (x := stack.pop()) not in seen:
            seen.add(x)
            yield x
            stack += x.children[::-1]


def reads_of(roots: Iterable[Expr]) -> list[Read]:
    return [x for x in walk(roots) if isinstance(x, Read)]


def cost_of(roots: Iterable[Expr]) -> int:
    """Roughly how many additions one evaluation is worth."""
    total = 0
    for x in walk(roots):
        if isinstance(x, Apply):
            total += COSTS[x.function]
        elif isinstance(x, Reduction):
            total += typical(x.var.extent) * (cost_of([x.value]) + 2)
        elif isinstance(x, (Guard, Checked)):
            total += 2
    return total


class Rewriter:
    """Replaces variables by indices, and reads by whatever `on_read` gives, simplifying anew."""

    def __init__(
        self,
        variables: Mapping[Var, Index],
        on_read: Callable[[Any, Sequence[Index]], Expr] | None = None,
    ) -> None:
        self._variables = variables
        self._on_read = on_read
        self._done: dict[Any, Any] = {}

    def index(self, index: Index) -> Index:
        if index not in self._done:
            parts = []
            for atom, scale in index.terms.items():
                if isinstance(atom, Var):
                    new = self._variables.get(atom) or atom.index
                elif isinstance(atom, Quotient):
                    new = self.index(atom.dividend) // atom.divisor
                elif isinstance(atom, Remainder):
                    new = self.index(atom.dividend) % atom.divisor
                else:
                    new = Index({Loaded(self(atom.value), atom.size): 1})
                parts.append((new, scale))
            self._done[index] = combine(parts, index.offset)
        return self._done[index]

    def __call__(self, x: Expr) -> Expr:
        if self._on_read is None and x.variables.isdisjoint(self._variables):
            return x
        if x not in self._done:
            self._done[x] = self._rebuild(x)
        return self._done[x]

    def _rebuild(self, x: Expr) -> Expr:
        indices = [self.index(index) for index in x.indices]
        match x:
            case Read():
                return (self._on_read or read)(x.source, indices)
            case Position():
                return position(indices[0])
            case Apply(function="cast" | "bitcast"):
                return cast(self(x.operands[0]), x.dtype, x.function)
            case Apply():
                return apply(x.function, *map(self, x.operands))
            case Guard():
                return guard(indices, self(x.value), self(x.otherwise))
            case Reduction():
                return reduction(x.combiner, x.var, *map(self, x.operands))
            case Checked():
                return checked(self(x.valid), self(x.value))
        return x
