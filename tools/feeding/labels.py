"""The labels that lie with the other feeds: in subfolders, or in a column of their table."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ...framework import Variable
from ...framework.errors import FeedError
from ...framework.io.feeding import Encoding
from ..data.cells import TEXT
from ..data.images import Folder
from ..data.table import Table, matching
from ..terminal import listed
from .categories import Subfolders
from .sources import Source, with_folder

SUBFOLDER = "subfolder"  # the column that holds the classes of images


def holds_label(source: Source, known: Encoding | None) -> bool:
    """Whether it is a table with the columns in which training had its labels."""
    if not (isinstance(table := source.contents, Table) and known):
        return False
    if table.names and known.columns[0].name:
        return bool(matching(known.columns[0].name, table.names))
    return table.width == known.table_width > len(known.columns)


def with_label(sources: Mapping[str, Source], x: Variable, source: Source) -> dict[str, Source]:
    """A folder stands for the table of its images' subfolders, and one-hot rows for classes."""
    path, contents, _ = source
    if isinstance(contents, Folder) and x.ndim <= 2:
        sorted_in = contents.with_classes()
        classes = Subfolders.of_array(path, np.array(sorted_in.classes(), TEXT), [SUBFOLDER])
        sources, source = (
            with_folder(sources, contents, sorted_in),
            Source(path, classes, SUBFOLDER),
        )
    elif isinstance(contents, np.ndarray) and (x.ndim, contents.ndim) == (1, 2):
        is_one_hot = np.isin(contents, (0, 1)).all() and ((contents == 1).sum(1) == 1).all()
        source = (
            Source(path, contents.argmax(1)) if is_one_hot and contents.shape[1] > 1 else source
        )
    return {**sources, x.name: source}


def absence_of(known: Encoding) -> FeedError:
    columns = f"the column {listed([x.name or str(x.position) for x in known.columns])}"
    where = "a subfolder for each class" if known.selection == SUBFOLDER else columns
    return FeedError(f"the data has no labels; it needs {where}, or a feed for {known.input}")
