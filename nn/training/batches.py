"""Cutting data into the feeds of steps, in an order that follows from a seed and the step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ...executor.distributed.rows import Rows
from ...executor.feeds import checked_feeds, is_on_gpu
from ...executor.plan import Plan
from ...framework import Program, Variable
from ...framework.errors import ArgumentError, Error, FeedError
from ...framework.liveness import all_ops
from ...framework.runtime.random import mix
from ...framework.runtime.scope import given_array
from ...framework.types.dims import Size, symbols_of
from ...framework.types.dtypes import Array, cast_without_loss
from ..arguments import count
from .lazy import Examples, LazyRows, made_ahead

DEFAULT_BATCH_SIZE = 32
_SHUFFLING = 2  # Runs and initializers have keys that start from 0 and 1.


class Share(dict[Any, Any]):
    """One rank's part of a feed of `rows` rows."""

    rows: int


def share_of(feed: Mapping[Any, Any], rows: Rows) -> Mapping[Any, Any]:
    """This rank's rows of a feed."""
    if not rows.axes:
        return feed
    share = Share(feed)
    with suppress(ValueError):  # The executor says which feed is no array.
        share.rows = rows_in(feed)
        for key, value in feed.items():
            axis = rows.axes.get(key.name if isinstance(key, Variable) else key)
            if axis is not None and axis < np.ndim(value):
                array = value if is_on_gpu(value) else np.asarray(value)
                share[key] = array[(slice(None),) * axis + (rows.own(array.shape[axis]),)]
    return share


class Batches:
    """Arrays with a row for each example. Only a batch's rows are read, so a memory map streams.

    The inputs that `_to_cut` leaves go to each step whole. Without any rows, an epoch is one step.
    """

    def __init__(
        self,
        program: Program,
        arrays: Mapping[Any, Any],
        batch_size: int | None,
        drop_last: bool = False,
    ) -> None:
        found = by_input(program, arrays)
        self._cut = _to_cut(program, found)
        self._whole = {
            x.name: a[:] if a.ndim else a for x, a in found.items() if x not in self._cut
        }
        if not _have_equal_rows(self._cut):
            listed = ", ".join(f"{x.name} has {len(a):,}" for x, a in self._cut.items())
            raise FeedError(f"the inputs must have equally many rows, but {listed}")
        self.rows = max(map(len, self._cut.values()), default=1)
        if not self.rows:
            raise FeedError("the data has no rows")
        self.size = self._size(batch_size, drop_last)
        self.count = self.rows // self.size if drop_last else -(-self.rows // self.size)
        if not self.count:
            raise FeedError(f"the data's {self.rows:,} rows fill no batch of {self.size:,}")

    def __str__(self) -> str:
        return f"{self.rows:,} rows in {self.count:,} batches of {self.size:,}"

    def _size(self, given: int | None, drop_last: bool) -> int:
        size = None if given is None else count(given, "batch_size")
        for x in self._cut:
            if isinstance(fixed := x.shape[0], int):
                size = size or fixed or 1
                if size != fixed or (self.rows % size and not drop_last):
                    raise FeedError(
                        f"the input {x} takes exactly {fixed} rows, so it cannot take "
                        f"{self.rows:,} in batches of {size}; declare its first dim by a name, "
                        f"or use whole batches of {fixed} (drop_last trains without a short one)"
                    )
        return (size or DEFAULT_BATCH_SIZE) if self._cut else 1

    def check(self, plan: Plan, last_too: bool = True) -> None:
        """Refuse now what would fail at the end of an epoch, as batch norm does on one row."""
        plan.check(next(self._feeds(None, 0, Rows())))
        try:
            if last_too:
                plan.check(next(self._feeds(None, self.count - 1, Rows())))
        except Error as error:
            error.message = (
                f"the last batch, of {self.rows % self.size or self.size}, cannot run: "
                f"{error.message}; choose another batch size, or drop the last batch"
            )
            raise

    def epoch(
        self,
        seed: int | None = None,
        first_step: int = 0,
        skip: int = 0,
        divided: Rows | None = None,
    ) -> Iterator[Mapping[Any, Any]]:
        """The feeds of the epoch that begins at `first_step`, shuffled if there is a seed.

        If the rows are `divided`, they are this rank's shares, and the others are not read.
        """
        order = None
        if seed is not None:
            order = np.random.default_rng(mix(_SHUFFLING, seed, first_step)).permutation(self.rows)
        return made_ahead(self._feeds(order, skip, divided or Rows()), self._cut.values())

    def _feeds(self, order: Array | None, skip: int, divided: Rows) -> Iterator[Mapping[Any, Any]]:
        early = {x.name for x in self._cut if divided.axes.get(x.name) == 0}
        late = {name: axis for name, axis in divided.axes.items() if name not in early}
        for start in range(skip * self.size, self.count * self.size, self.size):
            rows = range(start, min(start + self.size, self.rows))
            feed = {}
            for x, array in self._cut.items():
                part = rows[divided.own(len(rows))] if x.name in early else rows
                taken = slice(part.start, part.stop)
                feed[x.name] = _declared(x, array[taken if order is None else order[taken]])
            feed |= self._whole
            if divided.axes:
                feed = Share(share_of(feed, divided._replace(axes=late)))
                feed.rows = len(rows)
            yield feed


def _have_equal_rows(arrays: Mapping[Variable, Examples]) -> bool:
    return len({len(array) for array in arrays.values()}) <= 1


def _to_cut(program: Program, arrays: Mapping[Variable, Examples]) -> dict[Variable, Examples]:
    """The inputs that are cut into batches.

    One number is not cut. Nor is an array with just the fixed first dim of its input, unless all
    are such. The others are all cut if they have equally many rows. Else only those are that have
    the batch dim or one that is paired with it, or that could not be fed whole.
    """
    with_rows = {x: a for x, a in arrays.items() if x.ndim}
    cut = {x: a for x, a in with_rows.items() if x.shape[0] != len(a)} or with_rows
    if _have_equal_rows(cut):
        return cut
    firsts = [x.shape[0] for x in program.inputs() if x in cut or symbols_of(x.shape[:1])]
    batch = next((size for size in firsts if "batch" in symbols_of([size])), firsts[0])
    paired = _paired_dims(program, symbols_of([batch]))

    def is_batched(first: Size, rows: int) -> bool:
        if isinstance(first, int):
            return first == batch or first != rows
        return not paired.isdisjoint(symbols_of([first]))

    return {x: a for x, a in cut.items() if is_batched(x.shape[0], len(a))}


def _paired_dims(program: Program, dims: Iterable[str]) -> set[str]:
    """`dims`, and those that an op needs to follow from them, directly or by way of others."""
    ops = all_ops(program.global_block().ops)
    links = [r.symbols for op in ops for r in op.requirements if r.relation == "=="]
    found = set(dims)
    while more := {x for link in links if not found.isdisjoint(link) for x in link} - found:
        found |= more
    return found


def _declared(x: Variable, batch: Array) -> Array:
    """A batch of the declared dtype takes the executor's quick path. It refuses one that is not."""
    converted = None if batch.dtype == x.dtype else cast_without_loss(batch, x.dtype)
    return batch if converted is None else converted


def by_input(program: Program, arrays: Mapping[Any, Any]) -> dict[Variable, Examples]:
    found: dict[Variable, Examples] = {}
    inputs = checked_feeds(program, dict.fromkeys(arrays, False))  # Any dtype can hold that.
    for x, value in zip(inputs, arrays.values(), strict=True):
        found[x] = value if isinstance(value, LazyRows) else given_array(value, "data", x)
        if found[x].ndim != x.ndim:
            raise FeedError(f"the input {x} cannot take data of the shape {list(found[x].shape)}")
    return found


def check_feeds(feeds: object, what: str, repeated: bool) -> None:
    """Refuse what is no iterable of feeds, or one that would be empty the second time."""
    if isinstance(feeds, (np.ndarray, str, bytes)) or not (
        isinstance(feeds, Iterable) or hasattr(feeds, "__getitem__")
    ):
        raise ArgumentError(
            f"{what} must map the names of inputs to arrays, or be an iterable of such feeds, "
            f"not {type(feeds).__name__}"
        )
    if repeated and isinstance(feeds, Iterator):
        raise ArgumentError(
            f"{what} is an iterator, which can be read only once; "
            "give a list, or an object whose __iter__ starts anew"
        )


def rows_in(feed: Mapping[Any, Any]) -> int:
    """A batch's weight in a mean: the length of its first array."""
    if isinstance(feed, Share):
        return feed.rows
    for value in feed.values():
        if shape := np.shape(value):
            return shape[0]
    return 1
