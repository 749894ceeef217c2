"""Making an input's array of a table's columns: filling gaps, scaling and casting."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...framework import Variable
from ...framework.errors import FeedError
from ...framework.io.feeding import Column, Encoding
from ...framework.runtime.allocation import require_memory
from ...framework.types.dtypes import Array, is_float
from ..data.cells import GAPS_REMEDY
from ..data.table import EXACT_BELOW, Table
from ..terminal import listed, note
from .categories import codes_of
from .shapes import shape_for


class Columns:
    """The columns of `table` at those `positions`, on their way to the input `x`."""

    def __init__(
        self, x: Variable, table: Table, positions: Sequence[int], encoding: Encoding
    ) -> None:
        self.x, self.table, self.positions, self.encoding = x, table, positions, encoding
        self.rows = np.arange(len(table.lines))  # those that are not dropped
        self._values = [
            codes_of(table, at, own.categories) if own.categories else table.numbers(at)
            for at, own in zip(positions, encoding.columns, strict=True)
        ]

    def gaps(self) -> Array:
        """Whether each row has one. Without a way to handle it, the first is an error."""
        found = np.zeros(len(self.rows), bool)
        for values in self._values:
            found |= values != values
        for row in () if self.encoding.missing else np.flatnonzero(found)[:1]:
            at = next(
                c for c, x in zip(self.positions, self._values, strict=True) if np.isnan(x[row])
            )
            cell = str(self.table.text(at)[row]).strip()
            problem = f"{cell!r} is no number" if cell else "the cell is empty"
            raise self.table.error(row, at, problem + GAPS_REMEDY)
        return found

    def keep(self, rows: Array | slice) -> None:
        self.rows, self._values = self.rows[rows], [x[rows] for x in self._values]

    def learn(self, standardize: bool) -> None:
        """Take from the values what fills gaps and how to scale, and see how words fit `x`."""
        own = self.encoding.columns
        counts = len(own), sum(len(x.categories) or 1 for x in own)
        as_codes, as_hot = (shape_for(self.x.shape, len(self.rows), n) is not None for n in counts)
        one_hot = counts[0] != counts[1] and as_hot and (is_float(self.x.dtype) or not as_codes)
        if not (as_codes or as_hot) and counts[0] != counts[1]:
            raise self._misfit(
                f"{counts[0]:,} columns, or {counts[1]:,} with one for each category"
            )
        self.encoding = replace(self.encoding, one_hot=one_hot)
        with warnings.catch_warnings(action="ignore"):  # A column may be all gaps.
            learnt = [self._learnt(*x, standardize) for x in zip(own, self._values, strict=True)]
        self.encoding = replace(self.encoding, columns=tuple(learnt))

    def _learnt(self, column: Column, values: Array, standardize: bool) -> Column:
        known = values[np.isfinite(values)]
        if column.categories:
            typical = np.bincount(known.astype(int), minlength=1).argmax()
        else:
            typical = known.mean(dtype=np.float64)
        column = replace(column, typical=float(typical), shift=0.0, scale=1.0)
        if not standardize or (column.categories and self.encoding.one_hot):
            return column
        filled = self._filled(column, values).astype(np.float64)
        if not (filled := filled[np.isfinite(filled)]).size:
            return column
        spread = filled.std() if np.ptp(filled) else 1
        return replace(column, shift=float(filled.mean()), scale=float(spread))

    def _filled(self, column: Column, values: Array) -> Array:
        fill = {"mean": column.typical, "zero": 0}.get(self.encoding.missing)
        if fill is None or values.dtype.kind != "f":
            return values
        if column.categories and self.encoding.one_hot and self.encoding.missing == "zero":
            return values
        return np.where(np.isnan(values), fill if is_float(self.x.dtype) else np.rint(fill), values)

    def array(self) -> Array:
        one_hot, rows = self.encoding.one_hot, len(self.rows)
        count = sum(len(x.categories) * one_hot or 1 for x in self.encoding.columns)
        if (shape := shape_for(self.x.shape, rows, count)) is None:
            raise self._misfit(f"{count:,} columns")
        require_memory(2 * rows * count * self.x.dtype.itemsize, f"the feed for {self.x}")
        return np.ascontiguousarray(np.array(list(self._encoded()), self.x.dtype).T).reshape(shape)

    def _encoded(self) -> Iterator[Array]:
        for at, own, given in zip(self.positions, self.encoding.columns, self._values, strict=True):
            values = self._filled(own, given)
            if self.encoding.missing == "mean" and np.isnan(own.typical) and np.isnan(values).any():
                raise self.table.error(
                    self.rows[0], at, "the column was all gaps, so it has no mean"
                )
            if own.categories and self.encoding.one_hot:
                yield from (values == code for code in range(len(own.categories)))
            else:
                yield self._cast(at, (values - own.shift) / own.scale if own.is_scaled else values)

    def _cast(self, at: int, values: Array) -> Array:
        with np.errstate(all="ignore"):
            cast = values.astype(dtype := self.x.dtype)
        if is_float(dtype):
            lost = np.isinf(cast) & ~np.isinf(values)
        else:
            lost = (cast != values) | ((values.dtype.kind == "f") & (np.abs(values) >= EXACT_BELOW))
        for row in np.flatnonzero(lost)[:1]:
            problem = f"{values[row]:.15g} does not fit the input's dtype, {dtype}"
            raise self.table.error(int(self.rows[row]), at, problem)
        return cast

    def _misfit(self, columns: str) -> FeedError:
        path, names = self.table.path, self.table.names
        return FeedError(
            f"{path} gives {len(self.rows):,} rows of {columns}, which do not fit the input "
            f"{self.x}; choose columns{f' from {listed(names)}' * bool(names)} with "
            f"{self.x.name}={path}:FIRST..LAST"
        )

    def tell_of_words(self) -> None:
        how = "each gets a column" if self.encoding.one_hot else "each is fed as its number, from 0"
        for at, own in zip(self.positions, self.encoding.columns, strict=True):
            if own.categories:
                words = f"{self.table.label(at)} has the categories {listed(own.categories)}"
                note(f"{self.table.path}: {words}; {how}")
