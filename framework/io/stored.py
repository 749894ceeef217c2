"""Arrays that stay in a large model's file until they are needed.

A weight that a plan only packs is then never held twice. The file is kept open, so it may be
renamed, replaced or deleted. It is read and not mapped: a mapping would change a program's values,
or end the process, when another one writes into the file.
"""

from __future__ import annotations

import os
import tempfile
import time
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import FileError
from ..runtime.allocation import aligned_empty
from ..types.dims import evaluate_shape
from ..types.dtypes import UINT8, Array
from ..types.shapes import TensorType

SMALLEST_KEPT_OPEN = 16 << 20  # The arrays of a smaller file are read at once.
SMALLEST_STORED = 64 << 10  # A smaller array is not worth setting aside.
_PIECE = 512 << 10  # of a checksum. It stays in the cache between being read and being summed.
_TICK = 2.0  # of the coarsest clock of a file system, in seconds


class OpenFile:
    """It is closed when the last reference to it goes. Threads and forks may share it."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.status = os.fstat(self._descriptor)
        self.is_large = self.status.st_size >= SMALLEST_KEPT_OPEN
        self._is_settled = self.status.st_ctime < time.time() - _TICK

    def is_untouched(self) -> bool:
        """Whether its times show that nothing has written to it since it was opened."""
        now = os.fstat(self._descriptor)
        return self._is_settled and now.st_ctime_ns == self.status.st_ctime_ns

    def as_stream(self, mode: str = "rb") -> BinaryIO:
        return open(self._descriptor, mode, closefd=False)  # pyright: ignore[reportReturnType]

    def read(self, offset: int, size: int) -> Array:
        """Fewer bytes, if the file ends."""
        content = np.empty(size, UINT8)
        return content[: self.read_into(content, offset)]

    def read_into(self, content: Array, offset: int) -> int:
        done = 0
        try:
            while count := os.preadv(
                self._descriptor, [content[done:][: 1 << 30].data], offset + done
            ):
                done += count
        except OSError as error:
            raise FileError(f"cannot read {self.path}: {error.strerror or error}") from None
        return done

    def checksum(self, offset: int, size: int) -> int:
        total, piece = 0, np.empty(min(size, _PIECE), UINT8)
        for start in range(0, size, _PIECE):
            count = self.read_into(piece[: size - start], offset + start)
            total = zlib.crc32(piece[:count].data, total)
        return total


@dataclass(frozen=True, eq=False)
class StoredArray:
    """Each call reads it anew."""

    file: OpenFile
    offset: int
    type: TensorType
    checksum: int  # its CRC-32, if anything else can write to the file

    def is_intact(self) -> bool:
        return self.file.checksum(self.offset, self.type.count_bytes({})) == self.checksum

    def __call__(self, state: object) -> Array:
        array = aligned_empty(evaluate_shape(self.type.shape, {}), self.type.dtype, state)
        content = array.reshape(-1).view(UINT8)
        is_whole = self.file.read_into(content, self.offset) == len(content)
        if is_whole and (self.file.is_untouched() or zlib.crc32(content.data) == self.checksum):
            return array
        raise FileError(
            f"cannot read {state} from {self.file.path}, which was overwritten after it was "
            "loaded; load it again. To replace a model that is in use, rename the new file over it"
        )


class _TemporaryFile(OpenFile):
    """It has no name, so nothing else can write to it, and it goes with the process."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile() as file:
            super().__init__(Path(tempfile.gettempdir()), os.dup(file.fileno()))

    def is_untouched(self) -> bool:
        return True


class Aside:
    """Keeps the arrays of a large model in a temporary file, so that they need no memory."""

    def __init__(self) -> None:
        self._file: OpenFile | None = None
        self._total = 0

    def put(self, array: Array) -> StoredArray | None:
        """None if the caller must hold it: it or the model so far is small, or there is no room."""
        self._total += array.nbytes
        if array.nbytes < SMALLEST_STORED or self._total < SMALLEST_KEPT_OPEN:
            return None
        try:
            self._file = self._file or _TemporaryFile()
            with self._file.as_stream("ab") as stream:
                offset = stream.tell()
                stream.write(array.reshape(-1).view(UINT8).data)
        except OSError:
            return None
        return StoredArray(self._file, offset, TensorType(array.shape, array.dtype), 0)
