"""A table's columns, and choosing among them. A bad cell matters only if its column is chosen."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...framework.errors import FeedError, suggest
from ...framework.types.dtypes import Array
from ..terminal import listed
from .cells import MISSING, TEXT, Numbers, tidy

EXACT_BELOW = 2.0**53  # float64 holds every integer up to here


def matching(name: str, names: Sequence[str]) -> list[int]:
    """The positions of a name or, failing that, of its spellings in other cases and spacings."""

    def plain(text: str) -> str:
        return " ".join(unicodedata.normalize("NFKC", tidy(text)).casefold().lstrip("#").split())

    exact = [i for i, known in enumerate(names) if known == name]
    return exact or [i for i, known in enumerate(names) if plain(known) == plain(name)]


@dataclass(eq=False)
class Table:
    path: Path
    names: Sequence[str]  # none without a header
    width: int
    lines: Array  # each row's number in the file
    text: Callable[[int], Array]  # a column's cells, as they are written
    parsed: dict[int, Array] = field(default_factory=dict)  # the columns that are numbers already
    reader: Numbers | None = None  # By default each column shows its own decimal mark.

    @classmethod
    def of_array(cls, path: Path, array: Array, names: Sequence[str] = ()) -> Table:
        """Each element of a row is a column."""
        columns = array.reshape(len(array), math.prod(array.shape[1:])).T
        parsed = dict(enumerate(columns)) if array.dtype.kind in "biuf" else {}
        lines = np.arange(1, len(array) + 1)
        return cls(path, names, len(columns), lines, lambda c: columns[c].astype(TEXT), parsed)

    def numbers(self, column: int) -> Array:
        """With NaN for each gap."""
        if column not in self.parsed:
            cells = self.text(column)
            reader = self.reader or Numbers(cells[:400].tolist(), ",")
            if (values := reader.parse_plain(cells)) is None:
                values = self.each(column, reader.parse, MISSING)
            if (np.abs(values) >= EXACT_BELOW).any():
                with suppress(ValueError, OverflowError):
                    values = cells.astype(np.int64)
            self.parsed[column] = values
        return self.parsed[column]

    def each(self, column: int, read: Callable[[str], float], gap: re.Pattern[str]) -> Array:
        """Its cells' values, with NaN for a gap. A ValueError says what is wrong with one."""
        known, texts = dict[str, float](), self.text(column).tolist()
        for cell in dict.fromkeys(texts):
            try:
                known[cell] = math.nan if gap.fullmatch(tidy(cell)) else read(cell)
            except ValueError as error:
                raise self.error(texts.index(cell), column, str(error)) from None
        return np.fromiter(map(known.get, texts), np.float64, len(texts))

    def label(self, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"column {name!r}" if name else f"column {column} (counting from 0)"

    def error(self, row: int, column: int, problem: str) -> FeedError:
        return FeedError(f"{self.path}, row {self.lines[row]}, {self.label(column)}: {problem}")

    def columns(self, selection: str) -> list[int]:
        if matching(selection, self.names):
            return [self.column(selection)]
        if "," in selection:
            return [column for part in selection.split(",") for column in self.columns(part)]
        if ".." not in selection:
            return [self.column(selection)]
        start, _, end = selection.partition("..")
        first = self.column(start) if start else 0
        last = self.column(end) if end else self.width - 1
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

    def column(self, name: str) -> int:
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
