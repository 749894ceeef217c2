"""A table of numbers, and choosing its columns. A bad cell matters only if its column is chosen."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from ...framework.errors import FeedError, suggest
from ...framework.types.dtypes import Array, DType, is_float
from .cells import Numbers, tidy

Row = tuple[int, list[str]]  # its number in the file, and its cells

CELLS_AT_ONCE = 20_000
EXACT_BELOW = 2.0**53  # float64 holds every integer up to here


def matching(name: str, names: Sequence[str]) -> list[int]:
    """The positions of a name or, failing that, of its spellings in other cases and spacings."""

    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().split())

    exact = [i for i, known in enumerate(names) if known == name]
    return exact or [i for i, known in enumerate(names) if plain(known) == plain(name)]


def listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]) or "none"


class Table:
    """`names` is empty if there is no header. Every row has `width` cells."""

    def __init__(self, path: Path, names: Sequence[str], width: int, numbers: Numbers) -> None:
        self.path, self.names, self.width = path, names, width
        self._numbers = numbers
        self._problems: dict[int, tuple[int, str]] = {}  # each column's first, with its row
        self._long_integers: dict[tuple[int, int], int] = {}  # by row number and column
        self._parts: list[tuple[Array, Array]] = []  # row numbers, and values

    def add_rows(self, rows: Iterable[Row]) -> None:
        rows = iter(rows)
        while part := list(islice(rows, CELLS_AT_ONCE // self.width + 16)):
            self._add(part)

    def add_values(self, line: int, values: Array) -> None:
        """Rows that are numbers already, from that row of the file on."""
        self._parts.append((np.arange(line, line + len(values)), values))

    def is_usable(self, column: int) -> bool:
        return column not in self._problems

    def _add(self, part: Sequence[Row]) -> None:
        lines, rows = zip(*part, strict=True)
        values = np.zeros((len(rows), self.width))
        for column, cells in enumerate(zip(*rows, strict=True)):
            if column not in self._problems:
                plain = self._numbers.parse_plain(cells)
                values[:, column] = (
                    self._one_by_one(column, lines, cells) if plain is None else plain
                )
        for row, column in np.argwhere(np.abs(values) >= EXACT_BELOW).tolist():
            with suppress(ValueError):
                self._long_integers[lines[row], column] = int(rows[row][column])
        self._parts.append((np.array(lines), values))

    def _one_by_one(self, column: int, lines: Sequence[int], cells: Sequence[str]) -> list[float]:
        values = [0.0] * len(cells)
        for row, cell in enumerate(cells):
            try:
                values[row] = self._numbers.parse(cell)
            except ValueError as error:
                self._problems[column] = lines[row], str(error)
                break
        return values

    def select(self, selection: str | None, dtype: DType) -> Array:
        """The chosen columns, or all of them, as a matrix."""
        columns = list(range(self.width)) if selection is None else self._columns(selection)
        if found := [(*self._problems[c], c) for c in columns if c in self._problems]:
            line, problem, column = min(found)
            raise self._error(line, column, problem)
        return np.concatenate([self._cast(*part, columns, dtype) for part in self._parts])

    def _cast(self, lines: Array, values: Array, columns: list[int], dtype: DType) -> Array:
        values = values[:, columns]
        with np.errstate(all="ignore"):
            cast = values.astype(dtype, order="C")
        if is_float(dtype):
            lost = np.isinf(cast) & ~np.isinf(values)
        else:
            lost = cast != values
            for row, position in np.argwhere(np.abs(values) >= EXACT_BELOW).tolist():
                lost[row, position] = True
                exact = self._long_integers.get((lines[row], columns[position]))
                if exact is not None and dtype == np.int64 and -(2**63) <= exact < 2**63:
                    cast[row, position], lost[row, position] = exact, False
        for row, position in np.argwhere(lost)[:1]:
            problem = f"{values[row, position]:.15g} does not fit the input's dtype, {dtype}"
            raise self._error(int(lines[row]), columns[position], problem)
        return cast

    def _error(self, line: int, column: int, problem: str) -> FeedError:
        name = self.names[column] if self.names else ""
        where = f"column {name!r}" if name else f"column {column} (counting from 0)"
        return FeedError(f"{self.path}, row {line}, {where}: {problem}")

    def _columns(self, selection: str) -> list[int]:
        if matching(selection, self.names):
            return [self._column(selection)]
        if "," in selection:
            return [column for part in selection.split(",") for column in self._columns(part)]
        if ".." not in selection:
            return [self._column(selection)]
        start, _, end = selection.partition("..")
        first = self._column(start) if start else 0
        last = self._column(end) if end else self.width - 1
        self._refuse_mixed_ends(selection, {start: first, end: last})
        numbered = self._numbered(first, last) if start.strip()[:1].isalpha() and end else []
        if numbered and numbered != sorted(numbered):
            return numbered
        if first > last:
            raise FeedError(f"in {self.path}, the column {start} comes after {end}")
        return list(range(first, last + 1))

    def _refuse_mixed_ends(self, selection: str, ends: Mapping[str, int]) -> None:
        """Under a header of numbers, one end of `1..3` may be a name and the other a position."""
        numbers = [end for end in ends if re.fullmatch("[0-9]{1,18}", end)]
        named = [end for end in numbers if matching(end, self.names)]
        if len(numbers) == 2 and len(named) == 1 and ends[named[0]] != int(named[0]):
            raise FeedError(
                f"in {selection}, the header of {self.path} makes {named[0]} a name, but the other "
                f"end is a position; choose by the names {listed(self.names)}"
            )

    def _numbered(self, first: int, last: int) -> list[int]:
        """The columns p0, p1, ... p63 wherever they stand, if the range's ends are so named."""
        ends = [re.fullmatch(r"(\D+)([0-9]{1,6})", name) for name in self.names]
        start, end = (ends[first], ends[last]) if ends else (None, None)
        if not start or not end or start[1] != end[1]:
            return []
        found = {int(name[2]): i for i, name in enumerate(ends) if name and name[1] == start[1]}
        numbers = range(int(start[2]), int(end[2]) + 1)
        return [found[n] for n in numbers] if all(n in found for n in numbers) else []

    def _column(self, name: str) -> int:
        found = matching(name, self.names)
        if len(found) > 1:
            raise FeedError(
                f"{self.path} has {len(found)} columns named {name!r}; choose by position: "
                + " or ".join(map(str, found))
            )
        if found:
            return found[0]
        if re.fullmatch(r"-?[0-9]{1,18}", name.strip()):
            if -self.width <= int(name) < self.width:
                return int(name) % self.width
            raise FeedError(f"{self.path} has no column {name}, but 0..{self.width - 1}")
        if not self.names:
            raise FeedError(
                f"{self.path} has no header, so no column named {name!r}; choose by position, "
                f"from 0..{self.width - 1}, or say with --header that its first row is one"
            )
        raise FeedError(
            f"{self.path} has no column named {name!r}, but {listed(self.names)}"
            + suggest(name, self.names)
        )
