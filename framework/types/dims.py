"""Sizes that are known only at run time: named dims and arithmetic on them.

A `Dim` is a polynomial in normal form, so equal expressions compare equal. Arithmetic that comes
out constant gives a plain `int`; `Size` is either.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

from ..errors import ShapeError
from ..hints.public import shows
from ..registry import op_function_named

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"
Factor: TypeAlias = "str | Call"
Monomial: TypeAlias = "tuple[Factor, ...]"

MOST_TERMS = 1000


@dataclass(frozen=True)
class Call:
    """A factor that is no polynomial."""

    function: Literal["floordiv", "min", "max"]
    left: Size
    right: Size

    @cached_property
    def text(self) -> str:
        if self.function != "floordiv":
            return f"{self.function}({self.left}, {self.right})"
        left, right = (
            str(side) if isinstance(side, int) or side.name else f"({side})"
            for side in (self.left, self.right)
        )
        return f"({left}//{right})"

    def __str__(self) -> str:
        return self.text


@shows("name")
class Dim:
    """A size that depends on named dims. A bare name equals its string: `dim == "batch"`."""

    __slots__ = ("_hash", "name", "symbols", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        (monomial, coefficient), alone = terms[0], len(terms) == 1
        bare = alone and coefficient == 1 and len(monomial) == 1
        self.name: str | None = monomial[0] if bare and isinstance(monomial[0], str) else None
        self._hash = hash(self.name or terms)
        self.symbols: frozenset[str] = frozenset().union(
            *(
                {factor} if isinstance(factor, str) else symbols_of((factor.left, factor.right))
                for monomial, _ in terms
                for factor in monomial
            )
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self.terms == other.terms
        return self.name == other if isinstance(other, str) else NotImplemented

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text = "*".join([*factors, *map(str, monomial)])
            parts.append(f"- {text}" if coefficient < 0 else f"+ {text}")
        text = " ".join(parts)
        return text[2:] if text[0] == "+" else f"-{text[2:]}"

    def __add__(self, other: Any) -> Size:
        if not isinstance(other, _SIZES):
            return self._as_value("add", self, other)
        return _sum(self, other)

    def __mul__(self, other: Any) -> Size:
        if not isinstance(other, _SIZES):
            return self._as_value("multiply", self, other)
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Any) -> Size:
        if isinstance(other, _SIZES):
            return self + other * -1
        return self._as_value("subtract", self, other)

    def __rsub__(self, other: Any) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if not isinstance(other, _SIZES):
            return self._as_value("floor_divide", self, other)
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        if not isinstance(other, _SIZES):
            return self._as_value("floor_divide", other, self)
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        if not isinstance(other, _SIZES):
            return self._as_value("remainder", self, other)
        return self - self // other * other

    def __rmod__(self, other: int) -> Size:
        if not isinstance(other, _SIZES):
            return self._as_value("remainder", other, self)
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return op_function_named("divide")(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return op_function_named("divide")(other, self)

    def __pow__(self, other: Any) -> Any:
        is_reciprocal = isinstance(other, (int, np.integer)) and other < 0  # a float in Python
        return op_function_named("pow")(self, float(other) if is_reciprocal else other)

    def __rpow__(self, other: Any) -> Any:
        return op_function_named("pow")(other, self)

    def _unknown(self, *_: object) -> Any:
        raise ShapeError(
            f"the dim {self} is known only at run time, so Python cannot use it as a number; "
            "pass it to an op as a size or an operand, or declare the input with a fixed size"
        )

    __int__ = __float__ = __index__ = _unknown

    def _compare(self, other: object) -> Any:
        return self._unknown() if isinstance(other, (*_SIZES, float)) else NotImplemented

    __lt__ = __le__ = __gt__ = __ge__ = _compare

    @staticmethod
    def _as_value(function: str, left: Any, right: Any) -> Any:
        """With a float or an array the result is no size, so the dim becomes a value."""
        if any(isinstance(side, (float, np.floating, np.ndarray)) for side in (left, right)):
            return op_function_named(function)(left, right)
        return NotImplemented


_SIZES = (int, np.integer, Dim)


def _terms(size: Size | np.integer[Any]) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), int(size)),) if size else ()


# The compiler asks the same few questions about the same few sizes over and over.
_remembered = lru_cache(maxsize=4096)


@_remembered
def _sum(dim: Dim, other: Size | np.integer[Any]) -> Size:
    total = dict(dim.terms)
    for monomial, coefficient in _terms(other):
        total[monomial] = total.get(monomial, 0) + coefficient
    return from_terms(total)


@_remembered
def _product(dim: Dim, other: Size | np.integer[Any]) -> Size:
    if (count := len(dim.terms) * len(_terms(other))) > 20 * MOST_TERMS:
        raise ShapeError(
            f"a product of sizes is too long: it has {count:,} terms, and the limit is "
            f"{MOST_TERMS:,}; give the inputs fixed sizes"
        )
    total: dict[Monomial, int] = {}
    for first, scale in dim.terms:
        for second, coefficient in _terms(other):
            monomial = tuple(sorted(first + second, key=str))
            total[monomial] = total.get(monomial, 0) + scale * coefficient
    return from_terms(total)


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    """The normal form of a sum of sorted monomials: highest degree first."""
    kept = [term for term in terms.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return kept[0][1] if kept else 0
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [str(factor) for factor in term[0]]))
    return Dim(tuple(kept))


@_remembered
def symbol(name: str) -> Dim:
    return Dim((((name,), 1),))


def symbols_of(sizes: Iterable[Size]) -> frozenset[str]:
    return frozenset().union(*[size.symbols for size in sizes if isinstance(size, Dim)])


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in divisor:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@_remembered
def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if that is whole for every value of the dims, else None."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    if divisor == 0:
        return None
    leading, scale = _terms(divisor)[0]
    quotient: Size = 0
    while size != 0:
        monomial, coefficient = _terms(size)[0]
        rest = _without(monomial, leading)
        if rest is None or coefficient % scale:
            return None
        step = from_terms({rest: coefficient // scale})
        quotient, size = quotient + step, size - step * divisor
    return quotient


def floor_divide(size: Size, divisor: Size) -> Size:
    """Rounds down. Division by 0 gives 0, which is what a size of an empty tensor needs."""
    size, divisor = (x if isinstance(x, Dim) else int(x) for x in (size, divisor))
    if divisor == 0:
        return 0
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    if (quotient := exact_quotient(size, divisor)) is not None:
        return quotient
    whole: Size = 0
    if isinstance(divisor, int) and divisor > 0:
        whole = from_terms({m: c // divisor for m, c in _terms(size) if not m or c % divisor == 0})
        size = size - whole * divisor
        if isinstance(size, int):
            return whole
    return whole + Dim((((Call("floordiv", size, divisor),), 1),))


def ceil_divide(size: Size, divisor: Size) -> Size:
    return floor_divide(size + divisor - 1, divisor)


def minimum(first: Size, second: Size) -> Size:
    return _extreme("min", first, second)


def maximum(first: Size, second: Size) -> Size:
    return _extreme("max", first, second)


def _extreme(function: Literal["min", "max"], first: Size, second: Size) -> Size:
    for low, high in ((first, second), (second, first)):
        if is_at_most(low, high):
            return low if function == "min" else high
    for bound, other in ((first, second), (second, first)):  # Slices of slices would nest for ever.
        if isinstance(bound, int) and (found := _shifted_extreme(function, other)):
            inner_bound, rest = found
            return _extreme(function, _extreme(function, bound, inner_bound), rest)
    return Dim((((Call(function, *sorted((first, second), key=str)),), 1),))


def _shifted_extreme(function: str, size: Size) -> tuple[int, Size] | None:
    """For `function(number, x) + shift`, the number and `x`, each with the shift added."""
    terms = dict(_terms(size))
    shift = terms.pop((), 0)
    match list(terms.items()):
        case [((Call() as call,), 1)] if call.function == function:
            for number, x in ((call.left, call.right), (call.right, call.left)):
                if isinstance(number, int):
                    return number + shift, x + shift
    return None


@_remembered
def is_at_most(low: Size, high: Size) -> bool:
    """Whether `low <= high` is certain, given only that named dims are not negative."""
    gap = high - low
    if not isinstance(gap, Dim):
        return gap >= 0
    return all(c > 0 and all(map(_is_not_negative, monomial)) for monomial, c in gap.terms)


@_remembered
def is_at_most_one(size: Size) -> bool:
    """Whether `size <= 1` is certain, as it is for the length of `x[:1]` or `x[-1:]`."""
    return _is_never_negative(1 - size, depth=6)


def _is_never_negative(size: Size, depth: int) -> bool:
    """`is_at_most(0, size)`, trying harder: a `min` or `max` is replaced by each of its sides."""
    if is_at_most(0, size):
        return True
    for monomial, coefficient in _terms(size) if depth else ():
        match monomial:
            case (Call(function="min" | "max") as call,):
                rest = size - from_terms({monomial: coefficient})
                cases = (rest + coefficient * side for side in (call.left, call.right))
                either = (call.function == "max") == (coefficient > 0)
                return (any if either else all)(_is_never_negative(x, depth - 1) for x in cases)
    return False


def _is_not_negative(factor: Factor) -> bool:
    if isinstance(factor, str):
        return True
    sides = (is_at_most(0, factor.left), is_at_most(0, factor.right))
    return any(sides) if factor.function == "max" else all(sides)


CALLS = {"floordiv": floor_divide, "min": minimum, "max": maximum}


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with the named dims in `values` replaced."""
    if not isinstance(size, Dim) or values.keys().isdisjoint(size.symbols):
        return size
    if size.name:
        return values[size.name]
    total: Size = 0
    for monomial, coefficient in size.terms:
        term: Size = coefficient
        for factor in monomial:
            if isinstance(factor, str):
                term = term * (values[factor] if factor in values else symbol(factor))
            else:
                left, right = substitute(factor.left, values), substitute(factor.right, values)
                term = term * CALLS[factor.function](left, right)
        total = total + term
    return total


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Dim):
        names = ", ".join(sorted(result.symbols))
        raise ShapeError(f"nothing gives the dim {names} a size; feed an input that has it")
    return result


def estimate(size: Size) -> int:
    """A number to compare sizes by while a program is built. It takes each named dim for 64."""
    return abs(evaluate(size, dict.fromkeys(symbols_of([size]), 64)))


def evaluate_shape(shape: Iterable[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in shape)


def format_shape(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
