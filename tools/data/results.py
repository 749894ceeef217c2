"""Results as CSV and as JSON."""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Mapping
from itertools import chain
from typing import IO, Any

import numpy as np

from ...framework.errors import ArgumentError
from ...framework.io.text import as_cell
from ...framework.types.dtypes import Array

ROWS_AT_ONCE = 4096


def as_json(value: Any) -> str:
    """Strict JSON, which has no NaN and no infinity: those are spelled as strings."""
    return json.dumps(_plain(value), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(file: IO[str], arrays: Mapping[str, Array]) -> None:
    file.write(as_json(arrays) + "\n")


def write_csv(file: IO[str], arrays: Mapping[str, Array]) -> None:
    """A row for each index of the first axis, and a column for each element of a row."""
    arrays = {name: np.atleast_1d(array) for name, array in arrays.items()}
    if len(counts := {len(array) for array in arrays.values()}) > 1:
        found = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
        raise ArgumentError(f"the results of a .csv file need as many rows each, but {found}")
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(
        as_cell("_".join([name, *map(str, index)]))
        for name, array in arrays.items()
        for index in np.ndindex(array.shape[1:])
    )
    for start in range(0, counts.pop(), ROWS_AT_ONCE):
        parts = [array[start : start + ROWS_AT_ONCE] for array in arrays.values()]
        cells = [part.reshape(len(part), -1).astype(str).tolist() for part in parts]
        writer.writerows(chain(*row) for row in zip(*cells, strict=True))
