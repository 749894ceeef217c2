"""The feeds of a command, as they were read."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...framework.types.dtypes import Array
from ...nn.training.lazy import Examples
from ..data.images import Images

CHECKED_BYTES = 1 << 28  # Of a larger array, a checksum takes evenly spaced rows.


@dataclass(frozen=True)
class Dataset:
    feed: dict[str, Examples]  # That of a `.npy` file is mapped, and keeps the file's dtype.
    ids: dict[str, Array]  # what tells the rows apart: the names of files, and kept columns

    @property
    def has_images(self) -> bool:
        return any(isinstance(x, Images) for x in self.feed.values())

    def checksum(self) -> int:
        found = 0
        for _, x in sorted(self.feed.items()):
            if isinstance(x, Images):
                files = [(name, (x.folder.path / name).stat().st_size) for name in x.folder.files]
                content = ascii(files).encode()
            else:
                array = np.atleast_1d(np.asarray(x))
                content = array[:: 1 + array.nbytes // CHECKED_BYTES].tobytes()
            found = zlib.crc32(content, zlib.crc32(str(x.shape).encode(), found))
        return found


def joined(first: Mapping[str, Array], second: Mapping[str, Array]) -> dict[str, Array]:
    """The columns of both. A name that both have gets a mark in the first."""
    return {**{f"{k}.given" if k in second else k: x for k, x in first.items()}, **second}
