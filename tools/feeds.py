"""Reads a command's feeds as the program was fed in training, or learns how to feed it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from ..framework import Program, Variable
from ..framework.errors import ArgumentError, FeedError
from ..framework.io.feeding import Column, Encoding
from ..framework.types.dims import symbols_of
from ..framework.types.dtypes import Array, is_float
from ..nn.training.lazy import Examples
from .data.arrays import Contents, read_arrays
from .data.images import Folder, Images, spelt
from .data.table import Table, matching
from .feeding.categories import categories_in, holds_words
from .feeding.columns import Columns
from .feeding.dataset import Dataset, joined
from .feeding.labels import absence_of, holds_label, with_label
from .feeding.matching import known_columns
from .feeding.options import Reading
from .feeding.pictures import images_for, in_order_of
from .feeding.shapes import reshaped, shape_for
from .feeding.sources import Source, sources_of, with_folder
from .tasks.finding import REGRESS, kind_of, labels_of, task_of, width_of
from .terminal import counted, listed, note, warn


def read_feeds(
    program: Program, arguments: Iterable[str], reading: Reading | None = None
) -> dict[str, Array]:
    """Whole arrays, and the labels too if they lie with the rest."""
    feed = Feeder(program, reading or Reading()).read(arguments, with_labels=True).feed
    return {name: np.asanyarray(x) for name, x in feed.items()}


class Feeder:
    """`feeding` starts as the program's, and gains an encoding for each input that lacks one.

    Only if it `trains` do words become new categories. `label` is an input that the program is yet
    to get. If that `names_classes`, its numbers become categories too.
    """

    def __init__(
        self,
        program: Program,
        reading: Reading,
        trains: bool = False,
        label: Variable | None = None,
        names_classes: bool = False,
    ) -> None:
        self.feeding, self._reading, self._trains = program.feeding, reading, trains
        added = [] if label is None else [label]
        feedable = (x for x in program.states() if x.feedable)
        self._inputs = {x.name: x for x in (*program.inputs(), *feedable, *added)}
        self._labels = [x.name for x in added or labels_of(program)]
        self._required = [x.name for x in program.inputs() if x.default is None]
        self._names_classes, task = names_classes, task_of(program)
        self._regresses = kind_of(program) == REGRESS
        width = width_of(task.scores) if task and not added else None
        self._most_classes = max(width, 2) if width else math.inf
        gaps = bool(reading.missing) or any(x.missing for x in self.feeding.encodings)
        self._read = functools.cache(lambda path: read_arrays(path, reading.header, gaps))

    def read(
        self, arguments: Iterable[str], with_labels: bool, keep: Sequence[str] = ()
    ) -> Dataset:
        """`with_labels` takes those that no argument names from another feed's folder or table."""
        sources = sources_of(arguments, list(self._inputs), self._read, self._usual_inputs)
        given = {id(x.contents): x.contents for x in sources.values()}.values()
        tables = [x for x in given if isinstance(x, Table)]
        folders = [x for x in given if isinstance(x, Folder)]
        for folder in folders if tables else ():
            sources = with_folder(sources, folder, in_order_of(folder, tables))
        for name in self._labels:
            if source := sources.get(name) or (with_labels and self._label_source(sources, name)):
                sources = with_label(sources, self._inputs[name], source)
        if self._reading.standardize and folders and not tables:
            note("--standardize leaves images as they are; --normalize scales them")
        if self._reading.normalize and not folders:
            raise ArgumentError("--normalize scales images, and none are fed; try --standardize")
        kept = [_kept(tables, name) for name in keep]
        ids = {
            table.names[at] if table.names else f"column_{at}": table.text(at) for table, at in kept
        }
        columns = {k: x for k in sources if (x := self._columns(k, sources, kept)) is not None}
        feed = self._without_dropped_rows(sources, columns, ids)
        for x in feed.values():
            if isinstance(x, Images):
                files = {"file": np.array([spelt(k) for k in x.folder.files])}
                ids = files | joined(ids, files)
        return Dataset(feed, {name: np.array(x.tolist(), str) for name, x in ids.items()})

    def require_labels(self, data: Dataset) -> None:
        for known in filter(None, map(self.feeding.encoding_of, self._labels)):
            if data.feed and known.input not in data.feed:
                raise absence_of(known)

    def _usual_inputs(self, contents: Contents) -> list[str]:
        others = [name for name in self._required if name not in self._labels]
        if not isinstance(contents, Table | Folder):
            return []
        is_folder, known = isinstance(contents, Folder), map(self.feeding.encoding_of, others)
        if len(others) == 1 and (is_folder or self.feeding.task):
            return others
        return [x.input for x in known if x and bool(x.image_size) == is_folder]

    def _label_source(self, sources: Mapping[str, Source], name: str) -> Source | None:
        """The folder or the table of another feed, if that holds the labels too."""
        for source in sources.values():
            if isinstance(folder := source.contents, Folder):
                is_wanted = self._trains or any("/" in x for x in folder.files)
                if is_wanted and self._labels == [name] and self._inputs[name].ndim <= 2:
                    return source
            elif holds_label(source, self.feeding.encoding_of(name)):
                return source._replace(selection=None)
        return None

    def _columns(
        self, name: str, sources: Mapping[str, Source], kept: Sequence[tuple[Table, int]]
    ) -> Columns | None:
        """None for images, and for an array that is fed as it is."""
        (path, table, selection), x = sources[name], self._inputs[name]
        known = self.feeding.encoding_of(name)
        if known and known.image_size and not isinstance(table, Folder):
            note(f"{x.name} was trained on image files, but {path} is fed as it is, unscaled")
            known = None
        missing = self._reading.missing or (known.missing if known else "")
        if isinstance(table, np.ndarray) and self._needs_encoding(x, table, known, missing):
            table = Table.of_array(path, reshaped(table, x.shape))
        if not isinstance(table, Table):
            return None
        if known:
            takes_any_width = not known.changes_values and symbols_of(x.shape[1:])
            with suppress(FeedError) if takes_any_width else nullcontext():
                positions = known_columns(table, selection, known)
                return Columns(x, table, positions, replace(known, missing=missing))
        positions = (
            table.columns(selection) if selection else self._unclaimed(x, table, sources, kept)
        )
        columns = tuple(self._new_column(name, table, at) for at in positions)
        encoding = Encoding(name, columns, selection or "", table.width, missing=missing)
        return Columns(x, table, positions, encoding)

    def _needs_encoding(
        self, x: Variable, array: Array, known: Encoding | None, missing: str
    ) -> bool:
        if not (array.size and array.ndim and x.ndim) or (x.shape == array.shape and not known):
            return (
                self._names_classes and x.name in self._labels and bool(array.size and array.ndim)
            )
        if known and known.changes_values:
            return True
        is_class = x.name in self._labels and (self._names_classes or array.dtype.kind == "U")
        return is_class or self._standardizes(x) or bool(missing and is_float(array.dtype))

    def _standardizes(self, x: Variable) -> bool:
        return self._reading.standardize and is_float(x.dtype) and x.name not in self._labels

    def _unclaimed(
        self,
        x: Variable,
        table: Table,
        sources: Mapping[str, Source],
        kept: Sequence[tuple[Table, int]],
    ) -> list[int]:
        """The columns that no other feed chooses, unless all are numbers and just fit."""
        left = [at for at in range(table.width) if (table, at) not in kept]
        chosen = (y.selection for y in sources.values() if y.contents is table)
        claimed = {at for selection in chosen if selection for at in table.columns(selection)}
        fits = shape_for(x.shape, len(table.lines), len(left)) is not None
        if (
            claimed
            and fits
            and not self.feeding.task
            and not any(holds_words(table, at) for at in left)
        ):
            labels = (sources[k] for k in self._labels if k in sources and k != x.name)
            if any(source.contents is table for source in labels):
                warn(f"{x.name} takes all columns of {table.path}, and so the labels too")
            return left
        return [at for at in left if at not in claimed] or left

    def _new_column(self, name: str, table: Table, at: int) -> Column:
        is_label = name in self._labels
        title = table.names[at] if table.names and table.names.count(table.names[at]) == 1 else ""
        takes_words = not self._regresses if is_label else self._trains
        if (is_label and self._names_classes) or (takes_words and holds_words(table, at)):
            words = categories_in(table, at, is_label)
            if is_label and len(words) > self._most_classes:
                raise FeedError(
                    f"{table.path}, {table.label(at)}: the program has {self._most_classes:,} "
                    f"classes, but the labels have {len(words):,}: {listed(words)}"
                )
            return Column(title, at, words)
        return Column(title, at)

    def _without_dropped_rows(
        self, sources: Mapping[str, Source], columns: Mapping[str, Columns], ids: dict[str, Array]
    ) -> dict[str, Examples]:
        dropped = self._dropped_rows(columns)

        def rows_of(count: int) -> Array | slice:
            return np.flatnonzero(~dropped[count]) if count in dropped else slice(None)

        ids.update({name: x[rows_of(len(x))] for name, x in ids.items()})
        feed: dict[str, Examples] = {}
        for name, (_, contents, _) in sources.items():
            if (own := columns.get(name)) is not None:
                own.keep(rows_of(len(own.rows)))
                feed[name] = self._encoded(own)
            elif isinstance(contents, Folder):
                files = np.array(contents.files, object)[rows_of(len(contents.files))]
                feed[name] = self._images(name, Folder(contents.path, files.tolist()))
            else:
                array = np.asanyarray(contents)
                array = array[rows_of(len(array))] if array.ndim else array
                feed[name] = reshaped(array, self._inputs[name].shape)
        return feed

    def _dropped_rows(self, columns: Mapping[str, Columns]) -> dict[int, Array]:
        """By the number of rows of the feeds that lose them. A label is never made up."""
        dropped: dict[int, Array] = {}
        for name, own in columns.items():
            gaps, how = own.gaps(), own.encoding.missing
            stays = how == "keep" and is_float(own.x.dtype)
            if gaps.any() and (how == "drop" or (name in self._labels and not stays)):
                lines = listed(own.table.lines[gaps].astype(str).tolist())
                rows = counted(gaps.sum(), "row")
                note(f"{own.table.path}: dropped {rows} with a gap for {name}: {lines}")
                dropped[len(gaps)] = dropped.get(len(gaps), False) | gaps
                if dropped[len(gaps)].all():
                    raise FeedError(f"every row of {own.table.path} has a gap")
        return dropped

    def _encoded(self, own: Columns) -> Array:
        known, scales = self.feeding.encoding_of(own.x.name), self._standardizes(own.x)
        is_new = known is None or bool(known.image_size)
        if known and scales and not is_new and not any(x.is_scaled for x in known.columns):
            if not self._trains:
                raise ArgumentError(f"{own.x.name} was trained unscaled; leave out --standardize")
            is_new = True
        if is_new:
            own.learn(scales)
            if not (self._names_classes and own.x.name in self._labels):
                own.tell_of_words()
            if not self._trains and (scales or own.encoding.missing == "mean"):
                note(
                    f"the model remembers no training data, so {own.table.path} gives its own means"
                )
        self._remember(own.encoding)
        return own.array()

    def _images(self, name: str, folder: Folder) -> Images:
        known = self.feeding.encoding_of(name)
        images, encoding = images_for(self._inputs[name], folder, known, self._reading.normalize)
        if known and known.image_size and encoding != known and not self._trains:
            raise ArgumentError(f"{name} was trained with another scaling; leave out --normalize")
        self._remember(encoding)
        return images

    def _remember(self, encoding: Encoding) -> None:
        encodings = {x.input: x for x in (*self.feeding.encodings, encoding)}
        self.feeding = replace(self.feeding, encodings=tuple(encodings.values()))


def _kept(tables: Sequence[Table], name: str) -> tuple[Table, int]:
    if not tables:
        raise ArgumentError(f"--keep {name} takes a column of a table, and none is fed")
    table = next((x for x in tables if matching(name, x.names)), tables[0])
    return table, table.column(name)
