"""Einstein's summation and `tensordot`, as a sequence of two-operand contractions."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from itertools import combinations
from string import ascii_letters
from typing import Any, NamedTuple

from ...framework import CompositeOp, Variable, op_function, register
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Size
from ...framework.types.dtypes import computing_dtype
from ...framework.types.shapes import as_axes
from ..neural.options import as_count
from ..operands import Operand, promoted, require_dtype
from ..reduce.reduction import sum
from ..tensor.axes import axis_tuple
from ..tensor.creation import cast
from ..tensor.views import reshape, transpose
from .contraction import contract
from .matrices import diagonal

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_FIRST_SPARE = 0x3B1  # The axes of an ellipsis get Greek labels, which no equation can hold.
_TYPICAL_SIZE = 256  # stands in for a named dim when the order of contractions is chosen


class Term(NamedTuple):
    labels: str
    value: Variable

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.value.shape, strict=True))


@register
class Einsum(CompositeOp):
    """The sum of products that an equation of labels describes."""

    type = "einsum"
    is_product = True
    equation: str

    def decompose(self, *operands: Variable) -> Variable:
        require_dtype(self.type, "if", *operands)
        labels, result = parsed_equation(self.equation, operands)
        dtype = operands[0].dtype
        if len(operands) > 2:  # Halves would be rounded, and might overflow, between the products.
            operands = tuple(cast(x, computing_dtype(dtype)) for x in operands)
        terms = [self._without_repeats(Term(*pair)) for pair in zip(labels, operands, strict=True)]
        sizes = self._sizes(terms)
        terms = [_without_broadcast(term, sizes) for term in terms]
        terms = [_summed(term, _needed(terms, result, i)) for i, term in enumerate(terms)]
        while len(terms) > 1:
            terms = _with_cheapest_contracted(terms, result, sizes)
        labels, value = terms[0].labels, cast(terms[0].value, dtype)
        return value if labels == result else transpose(value, [labels.index(c) for c in result])

    def _without_repeats(self, term: Term) -> Term:
        labels, x = term
        for label in term.labels:
            while labels.count(label) > 1:
                first, last = labels.index(label), labels.rindex(label)
                what = f"einsum needs one size for the repeated label {label!r} of {term.value}"
                self.require_equal(x.shape[first], x.shape[last], what)
                x = diagonal(x, 0, first, last)
                labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
        return Term(labels, x)

    def _sizes(self, terms: Sequence[Term]) -> dict[str, Size]:
        sizes: dict[str, Size] = {}
        for term in terms:
            for label, size in term.sizes.items():
                if sizes.get(label, 1) == 1:
                    sizes[label] = size
                elif size != 1:
                    name = f"the label {label!r}" if label.isascii() else "an axis of the ellipsis"
                    what = f"einsum {self.equation!r} has two sizes for {name}, one in {term.value}"
                    sizes[label] = self.require_equal(sizes[label], size, what)
        return sizes


@op_function
def einsum(equation: str, *operands: Any) -> Variable:
    """The sum of products that `equation` describes, such as "bij,bjk->bik".

    It takes any number of operands, `...`, repeated labels and an implicit result, and a size of 1
    broadcasts.
    """
    if not isinstance(equation, str) or not operands:
        raise ArgumentError("einsum takes an equation as a string, and then its operands")
    match operands:
        case [[*listed]] if any(isinstance(x, Variable) for x in listed):  # all in one list
            return einsum(equation, *listed)
    return Einsum(equation=equation)(*promoted(*operands))


@register
class Tensordot(CompositeOp):
    """The sum of products over pairs of axes, one of `x_axes` with one of `y_axes`."""

    type = "tensordot"
    is_product = True
    x_axes: tuple[int, ...]
    y_axes: tuple[int, ...]

    def decompose(self, x: Variable, y: Variable) -> Variable:
        require_dtype(self.type, "if", x, y)
        what = (
            f"tensordot cannot pair axes {list(self.x_axes)} of {x} with {list(self.y_axes)} of {y}"
        )
        if len(self.x_axes) != len(self.y_axes):
            raise ArgumentError(f"{what}: their numbers differ")
        first, second = list(ascii_letters[: x.ndim]), list(ascii_letters[x.ndim :][: y.ndim])
        for i, j in zip(as_axes(self.x_axes, x.ndim), as_axes(self.y_axes, y.ndim), strict=True):
            if 1 not in (x.shape[i], y.shape[j]):
                self.require_equal(x.shape[i], y.shape[j], what)
            second[j] = first[i]
        result = [label for label in first + second if (label in first) != (label in second)]
        return einsum("{},{}->{}".format(*map("".join, (first, second, result))), x, y)


@op_function
def tensordot(x: Operand, y: Operand, axes: int | Sequence[int | Sequence[int]] = 2) -> Variable:
    """The sum of products over the last `axes` axes of `x` and the first of `y`.

    `axes` may also be two lists, of the axes of `x` and of `y` to pair. A size of 1 broadcasts.
    """
    x, y = promoted(x, y)
    if not isinstance(axes, Sequence):
        count = as_count(axes, "axes", least=0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"axes is a count, or a list of axes for each operand, not {axes}")
    return Tensordot(x_axes=axis_tuple(axes[0]), y_axes=axis_tuple(axes[1]))(x, y)


def parsed_equation(equation: str, operands: Sequence[Variable]) -> tuple[list[str], str]:
    """A label for each axis of each operand and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    given, what = left.split(","), f"einsum cannot apply {equation!r}"
    if not all(_TERM.fullmatch(text) for text in (*given, right)):
        raise ArgumentError(f'{what}: each term holds letters, and at most one "..."')
    if len(given) != len(operands):
        raise ArgumentError(f"{what} to {len(operands)} operands: it describes {len(given)}")
    spans = [x.ndim - len(text.replace("...", "")) for text, x in zip(given, operands, strict=True)]
    for text, x, span in zip(given, operands, spans, strict=True):
        if span < 0 or (span and "..." not in text):
            raise ShapeError(f"{what}: {text!r} does not fit the {x.ndim} axes of {x}")
    spare = "".join(chr(_FIRST_SPARE + i) for i in range(max(spans)))
    labels = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(given, spans, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    for label in right.replace("...", ""):
        if label not in left or right.count(label) > 1:
            problem = "is repeated" if label in left else "is in no operand"
            raise ArgumentError(f"{what}: the result's label {label!r} {problem}")
    return labels, right.replace("...", spare)


def _without_broadcast(term: Term, sizes: dict[str, Size]) -> Term:
    kept = {label: size for label, size in term.sizes.items() if size != 1 or sizes[label] == 1}
    if len(kept) == len(term.labels):
        return term
    return Term("".join(kept), reshape(term.value, list(kept.values())))


def _needed(terms: Sequence[Term], result: str, *leaving: int) -> str:
    """The labels that the result and the terms other than `leaving` hold."""
    return result + "".join(term.labels for i, term in enumerate(terms) if i not in leaving)


def _summed(term: Term, needed: str) -> Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    kept = "".join(label for label in term.labels if label in needed)
    return Term(kept, sum(term.value, axes, dtype=term.value.dtype)) if axes else term


def _with_cheapest_contracted(terms: list[Term], result: str, sizes: dict[str, Size]) -> list[Term]:
    """Contracts the pair with the fewest products, of those that share a label if any do."""

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        first, second = (set(terms[i].labels) for i in pair)
        extents = (sizes[label] for label in first | second)
        products = math.prod(s if isinstance(s, int) else _TYPICAL_SIZE for s in extents)
        return first.isdisjoint(second), products

    pair = min(combinations(range(len(terms)), 2), key=cost)
    x, y = (terms[i] for i in pair)
    needed = dict.fromkeys(_needed(terms, result, *pair))
    labels = "".join(label for label in needed if label in x.labels + y.labels)
    joined = Term(labels, contract(f"{x.labels},{y.labels}->{labels}", x.value, y.value))
    return [joined, *(term for i, term in enumerate(terms) if i not in pair)]
