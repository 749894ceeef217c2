"""The arithmetic of indices: which element an iteration of some loops reads or writes.

An `Index` is an offset plus a sum of terms, such as `512 * i + j`. Each term is an *atom* times a
size. An atom is a loop variable, a quotient or remainder of another index, or an integer that is
loaded from an array, as in a gather.

Every index knows its least and its greatest value, and uses them to simplify. Flattening an array
of shape `[n, 512]` and reshaping it back asks for row `(512 * i + j) // 512`. Since `j` is below
512, that is just `i`. So reshapes usually cost no division at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from ...framework.types import dims
from ...framework.types.dims import Size, exact_quotient, is_at_most

if TYPE_CHECKING:
    from .expr import Expr

Bound: TypeAlias = "Size | None"
Atom: TypeAlias = "Var | Quotient | Remainder | Loaded"

MOST_DIVISIONS = 32


@dataclass(frozen=True, eq=False)
class Var:
    """A loop variable, from 0 up to its extent."""

    extent: Size

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset([self])

    @cached_property
    def bounds(self) -> tuple[Bound, Bound]:
        return 0, self.extent - 1

    @property
    def index(self) -> Index:
        return Index({self: 1})


@dataclass(frozen=True)
class Division:
    dividend: Index
    divisor: Size

    @property
    def variables(self) -> frozenset[Var]:
        return self.dividend.variables


class Quotient(Division):
    """A division that rounds down."""

    @cached_property
    def bounds(self) -> tuple[Bound, Bound]:
        low, high = self.dividend.bounds
        if low is not None:
            low = 0 if is_at_most(0, low) else dims.floor_divide(low, self.divisor)
        if high is not None:
            count = exact_quotient(high + 1, self.divisor)
            high = dims.floor_divide(high, self.divisor) if count is None else count - 1
        return low, high


class Remainder(Division):
    @property
    def bounds(self) -> tuple[Bound, Bound]:
        return 0, self.divisor - 1


@dataclass(frozen=True)
class Loaded:
    """An int64 from memory that is known to lie in `range(size)`."""

    value: Expr
    size: Size

    @property
    def variables(self) -> frozenset[Var]:
        return self.value.variables

    @property
    def bounds(self) -> tuple[Bound, Bound]:
        return 0, self.size - 1


class Index:
    """`offset` plus each atom of `terms` times its coefficient. Immutable."""

    def __init__(self, terms: Mapping[Atom, Size], offset: Size = 0) -> None:
        self.terms = terms
        self.offset = offset
        self._hash = hash((frozenset(terms.items()), offset))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.terms, self.offset) == (other.terms, other.offset)

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom in self.terms))

    @cached_property
    def bounds(self) -> tuple[Bound, Bound]:
        low: Bound = self.offset
        high: Bound = self.offset
        for atom, scale in self.terms.items():
            least, most = atom.bounds
            if not is_at_most(0, scale):
                least, most = (most, least) if is_at_most(scale, 0) else (None, None)
            low = None if low is None or least is None else low + least * scale
            high = None if high is None or most is None else high + most * scale
        return low, high

    def at_least(self, size: Size) -> bool:
        return self.bounds[0] is not None and is_at_most(size, self.bounds[0])

    def below(self, size: Size) -> bool:
        return self.bounds[1] is not None and is_at_most(self.bounds[1] + 1, size)

    def within(self, size: Size) -> bool:
        return self.at_least(0) and self.below(size)

    def stride(self, var: Var) -> Size | None:
        """The step for each step of `var`, or None if that is not constant."""
        if any(atom is not var and var in atom.variables for atom in self.terms):
            return None
        return self.terms.get(var, 0)

    def part(self, keep: Callable[[Atom], bool]) -> Index:
        """The terms whose atoms pass the test, without the offset."""
        return Index({atom: scale for atom, scale in self.terms.items() if keep(atom)})

    def atoms(self) -> Iterator[Atom]:
        """All atoms, those inside divisions too."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Division):
                yield from atom.dividend.atoms()

    def divisions(self) -> list[Quotient | Remainder]:
        return [atom for atom in self.atoms() if isinstance(atom, (Quotient, Remainder))]

    def __add__(self, other: Index | Size) -> Index:
        return combine([(self, 1), (as_index(other), 1)])

    def __sub__(self, other: Index | Size) -> Index:
        return combine([(self, 1), (as_index(other), -1)])

    def __rsub__(self, other: Size) -> Index:
        return combine([(self, -1)], other)

    def __mul__(self, scale: Size) -> Index:
        return combine([(self, scale)])

    __radd__ = __add__
    __rmul__ = __mul__

    def __floordiv__(self, divisor: Size) -> Index:
        if divisor == 0 or not self.terms:
            return as_index(dims.floor_divide(self.offset, divisor))
        whole, rest = self._split(divisor)
        if rest.within(divisor):
            return whole
        if not rest.terms:
            return whole + rest // divisor
        if factored := rest._factor(divisor):
            coarse, _, _, count = factored
            return whole + coarse // count
        (atom, scale), *others = rest.terms.items()
        if isinstance(atom, Quotient) and scale == 1 and not others:
            return whole + (atom.dividend + rest.offset * atom.divisor) // (atom.divisor * divisor)
        return whole + Index({Quotient(rest, divisor): 1})

    def __mod__(self, divisor: Size) -> Index:
        if divisor == 0:
            return ZERO
        _, rest = self._split(divisor)
        if rest.within(divisor):
            return rest
        if not rest.terms:
            return as_index(rest.offset - dims.floor_divide(rest.offset, divisor) * divisor)
        if factored := rest._factor(divisor):
            coarse, fine, unit, count = factored
            return coarse % count * unit + fine
        for atom, scale in rest.terms.items():
            if isinstance(atom, Remainder) and exact_quotient(atom.divisor * scale, divisor):
                unwrapped = [(rest, 1), (Index({atom: 1}), -scale), (atom.dividend, scale)]
                return combine(unwrapped) % divisor
        return Index({Remainder(rest, divisor): 1})

    def _split(self, unit: Size) -> tuple[Index, Index]:
        """`whole` and `rest`, such that this is `whole * unit + rest`."""
        whole, rest = {}, {}
        for atom, scale in self.terms.items():
            if (count := exact_quotient(scale, unit)) is None:
                rest[atom] = scale
            else:
                whole[atom] = count
        plain = isinstance(self.offset, int) and isinstance(unit, int)
        count = self.offset // unit if plain else exact_quotient(self.offset, unit) or 0
        return Index(whole, count), Index(rest, self.offset - count * unit)

    def _factor(self, divisor: Size) -> tuple[Index, Index, Size, Size] | None:
        """Write this as `coarse * unit + fine`, with `fine < unit` and `divisor = unit * count`."""
        for unit in self.terms.values():
            if unit != 1 and is_at_most(0, unit) and (count := exact_quotient(divisor, unit)):
                coarse, fine = self._split(unit)
                if fine.within(unit):
                    return coarse, fine, unit, count
        return None


ZERO = Index({})


def as_index(value: Index | Size) -> Index:
    return value if isinstance(value, Index) else Index({}, value)


def combine(parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
    """The sum of scaled indices."""
    terms: dict[Atom, Size] = {}
    for index, scale in parts:
        offset = offset + index.offset * scale
        for atom, coefficient in index.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * scale
    terms = {atom: scale for atom, scale in terms.items() if scale != 0}
    if len(terms) > 1:
        for atom, scale in terms.items():
            if isinstance(atom, Remainder) and (joined := _rejoin(atom, scale, terms)):
                return combine(joined, offset)
    return Index(terms, offset)


def _rejoin(
    atom: Remainder, scale: Size, terms: Mapping[Atom, Size]
) -> list[tuple[Index, Size]] | None:
    """Undo a split: `x % d + x // d * d` is `x`, and `x % d + x // d % e * d` is `x % (d * e)`."""
    for other, step in terms.items():
        if isinstance(other, Division) and step == scale * atom.divisor:
            quotient = atom.dividend // atom.divisor
            if quotient == Index({other: 1}):
                whole = atom.dividend
            elif isinstance(other, Remainder) and other.dividend == quotient:
                whole = atom.dividend % (atom.divisor * other.divisor)
            else:
                continue
            rest = {a: s for a, s in terms.items() if a is not atom and a is not other}
            return [(Index(rest), 1), (whole, scale)]
    return None


def is_tangled(indices: Iterable[Index]) -> bool:
    """Whether to store a value rather than substitute these further, which can double them."""
    atoms = (atom for index in indices for atom in index.atoms())
    return sum(isinstance(atom, Division) for atom in atoms) > MOST_DIVISIONS


def fresh_indices(shape: Iterable[Size]) -> tuple[Index, ...]:
    """A new variable for each axis. One of size 1 needs none."""
    return tuple(ZERO if size == 1 else Var(size).index for size in shape)


def variables_of(indices: Iterable[Index]) -> tuple[Var, ...]:
    """The variables that `fresh_indices` made."""
    return tuple(var for index in indices for var in index.variables)


def count_of(variables: Iterable[Var]) -> Size:
    return dims.product(var.extent for var in variables)


def flatten(variables: Sequence[Var]) -> Index:
    """The number of an iteration of nested loops."""
    return Index({var: count_of(variables[at + 1 :]) for at, var in enumerate(variables)}) * 1


def unflatten(flat: Index, variables: Sequence[Var]) -> dict[Var, Index]:
    """The inverse of `flatten`."""
    found = {}
    for var in reversed(variables[1:]):
        found[var], flat = flat % var.extent, flat // var.extent
    return found | dict.fromkeys(variables[:1], flat)
