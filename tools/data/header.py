"""Telling whether a table's first row is its header, which may be made of numbers such as years."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from .cells import MISSING, TRUTHS, Numbers, is_number, tidy

REMEDY = "say which with --header or --no-header"
_YEAR, _MONTH = r"(1[89]|20)\d\d", r"(0?[1-9]|1[0-2])"
_DATE = re.compile(rf"{_YEAR}(\.0|\.{_MONTH}|(0[1-9]|1[0-2])([0-3]\d)?)?|{_MONTH}\.{_YEAR}")


def is_name(cell: str) -> bool:
    return not MISSING.fullmatch(tidy(cell)) and not is_number(cell)


def is_dated(cell: str) -> bool:
    """Whether a number may be a year, a month or a day, as 2019, 2019.01 and 20190131 may."""
    return bool(_DATE.fullmatch(cell))


@dataclass(frozen=True)
class _Column:
    """A cell of the first row, and the filled cells below it. A value is NaN if it is no number."""

    top: str
    cells: list[str]
    value: float
    values: list[float]  # of those cells that are numbers

    @property
    def holds_numbers(self) -> bool:
        return 2 * sum(map(is_number, self.cells)) > len(self.cells)

    @property
    def is_written_otherwise(self) -> bool:
        """Whether the top number is over words, or has clearly fewer decimals than all below."""
        least = min((_decimals(cell) for cell in self.cells), default=0)
        return least > (places + 1 if (places := _decimals(self.top)) else 0)

    @property
    def gap(self) -> float:
        """How far the top number lies outside the range of those below."""
        low, high = min(self.values, default=self.value), max(self.values, default=self.value)
        return max(low - self.value, self.value - high, 0)

    @property
    def stands_out(self) -> bool:
        spread = max(self.values, default=0) - min(self.values, default=0)
        return self.is_written_otherwise or self.gap > 3 * max(spread, 1)

    @property
    def runs_on(self) -> bool:
        """Whether the top number starts a series, as that of a clock or an index does."""
        return len(self.values) > 1 and _step([self.value, *self.values[:3]]) is not None

    @property
    def is_of_a_kind(self) -> bool:
        """Whether the top word differs from all below only in its digits, as dates and ids do."""
        forms = {re.sub(r"\d+", "0", cell) for cell in (self.top, *self.cells)}
        return bool(self.cells) and len(forms) == 1 and self.top not in self.cells

    @property
    def names_a_kind(self) -> bool:
        """Whether the top word lacks what all below have: a digit, as dates do, or a capital."""
        return bool(self.cells) and any(
            not any(map(test, self.top)) and all(any(map(test, cell)) for cell in self.cells)
            for test in (str.isdigit, str.isupper)
        )


def _decimals(cell: str) -> float:
    if not is_number(cell):
        return math.inf
    return len(found[1]) if (found := re.search(r"[.,](\d+)(e.*)?$", cell, re.IGNORECASE)) else 0


def _step(values: Sequence[float]) -> float | None:
    """The distance between values that rise or fall evenly."""
    steps = [b - a for a, b in pairwise(values)]
    is_even = steps and all(math.isclose(step, steps[0], rel_tol=1e-3) for step in steps)
    return steps[0] if is_even and steps[0] else None


def _is_series(values: Sequence[float]) -> bool:
    """Whether they rise or fall evenly, or by one factor, as 128, 256, 512 do."""
    logarithms = list(map(math.log, values)) if min(values) > 0 else []
    return bool(_step(values) or _step(logarithms))


def _is_sorted(values: Sequence[float]) -> bool:
    steps = [b - a for a, b in pairwise(values)]
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)


def _most(truths: Iterable[bool]) -> bool:
    return 2 * sum(found := list(truths)) > len(found)


class FirstRow:
    """What speaks for a header, and what for data, in a row and in a sample of those `below` it."""

    def __init__(self, row: Sequence[str], below: Sequence[Sequence[str]], reader: Numbers) -> None:
        def value_of(cell: str) -> float:
            with suppress(ValueError):
                return reader.parse(cell)
            return math.nan

        self._columns = []
        for at, top in enumerate(row):
            cells = [text for cells in below if at < len(cells) and (text := tidy(cells[at]))]
            values = [value for value in map(value_of, cells) if math.isfinite(value)]
            self._columns.append(_Column(top, cells, value_of(top), values))
        self._height = len(below)
        self._numbered = [c for c in self._columns if is_number(c.top)]
        self._labels = [c.value for c in self._numbered]
        self._worded = [c for c in self._columns if is_name(c.top) and not c.holds_numbers]
        self._words_over_numbers = [c for c in self._columns if is_name(c.top) and c.holds_numbers]
        self._step = _step(self._labels)
        self._stands_out = _most(c.stands_out for c in self._numbered)
        self._is_dated = all(is_dated(c.top) for c in self._numbered) and not _most(
            is_dated(cell) for c in self._numbered for cell in c.cells
        )

    def is_header(self) -> bool | None:
        """None if it may be either."""
        if not self._numbered:
            return self._words_are_header()
        if self._words_over_numbers:
            return self._mixture_is_header() or None
        filled = [c for c in self._columns if c.top or c.cells]
        tops = [c.top for c in filled]
        if tops == ["", *map(str, range(len(tops) - 1))] or self.is_years():
            return True
        if not self._height:
            return None if self._is_dated and self._step == 1 else False
        if self._rows_run_on() or any(map(math.isinf, self._labels)):
            return False
        if tops == list(map(str, range(len(tops)))):
            return self._positions_are_header()
        return None if self._may_be_header(has_empty_corner=not tops[0]) else False

    def is_years(self) -> bool:
        """Whether its numbers are a series of years, over numbers that are nothing like them."""
        is_series = self._step is not None and (len(self._labels) > 2 or abs(self._step) == 1)
        return is_series and self._is_dated and self._stands_out

    def _words_are_header(self) -> bool | None:
        over_numbers = [c for c in self._columns if c.holds_numbers]
        if not any(is_name(c.top) for c in over_numbers or self._columns):
            return False
        if not over_numbers and any(c.top in c.cells for c in self._columns):
            return False
        is_data = over_numbers and self._worded and all(c.is_of_a_kind for c in self._worded)
        return None if is_data else True

    def _mixture_is_header(self) -> bool:
        """As `id,1,2,3` is. But a word may also be a mistyped number."""
        if len(self._labels) > 1 and self._is_dated and self._stands_out:
            return True
        if self._step != 1 or not all(c.top.isdecimal() for c in self._numbered):
            return False
        if self._rows_run_on() and not is_name(self._columns[0].top):
            return False
        return self._labels[0] <= 1 or len(self._labels) > 2 or self._is_dated or self._stands_out

    def _rows_run_on(self) -> bool:
        """Whether the rows below carry on from this one, as `4,5,6` does from `1,2,3`."""
        if self._height > 1:
            return all(c.runs_on for c in self._numbered)
        count = sum(c.holds_numbers for c in self._columns)
        return all(c.values == [c.value + count] for c in self._numbered)

    def _positions_are_header(self) -> bool | None:
        """pandas writes `0,1,2` for columns without names."""
        columns = self._numbered
        if len(columns) == 1:
            return None if self._stands_out else False
        runs_on = any(c.runs_on for c in columns)
        if 2 * sum(c.is_written_otherwise for c in columns) >= len(columns):
            return None if runs_on else True
        return (
            False if len(columns) == 2 and (runs_on or all(c.gap <= 1 for c in columns)) else None
        )

    def _may_be_header(self, has_empty_corner: bool) -> bool:
        columns, labels, count = self._numbered, self._labels, len(self._labels)
        is_sorted, is_even = _is_sorted(labels), self._step is not None and count > 2
        if self._is_dated and self._stands_out:
            return True
        if any(c.is_of_a_kind or c.top in c.cells for c in self._worded):
            return False
        if any(c.top.lower() in TRUTHS and set(c.values) - {0, 1} for c in columns):
            return True
        has_corner = has_empty_corner or bool(self._worded)
        if self._stands_out and self._height > 1 and len(set(labels)) == count > 1:
            is_apart = all(c.stands_out for c in columns) and (has_corner or self._height > 3)
            if is_apart or (is_sorted and count > 2):
                return True
        if self._is_dated and is_sorted and (has_corner or is_even or self._step == 1):
            return count > 1 or not any(map(is_dated, columns[0].cells))
        names_a_kind = self._height > 1 and any(c.names_a_kind for c in self._worded)
        are_whole = not any(_decimals(c.top) for c in columns)
        if are_whole and is_sorted and count > 1 and (has_empty_corner or names_a_kind):
            return True
        rows = zip(*(c.values for c in columns), strict=False)
        is_only_series = count > 2 and _is_series(labels) and not any(map(_is_series, rows))
        if is_only_series and (count > 4 or has_corner):
            return True
        return has_corner and is_even and self._step == 1
