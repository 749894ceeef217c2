"""Caches: one of compiled kernels and plans on disk, and a bounded one in memory.

Whatever goes wrong with the first, a kernel or a plan is just compiled again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Generic, TypeVar

MOST_BYTES = 256 << 20
_TRIM_EVERY = 500  # writes
_BLOCK = 4096

T = TypeVar("T")


class DiskCache:
    """One file for each key, holding a checksum and then the object code."""

    def __init__(self, folder: Path, most_bytes: int = MOST_BYTES) -> None:
        self._folder, self._most_bytes, self._writes = folder, most_bytes, 0
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            # Its files are run as code, so nobody else may be able to write them.
            self._usable = status.st_uid == os.getuid() and not status.st_mode & 0o022
        except OSError:
            self._usable = False

    def get(self, key: str) -> bytes | None:
        if not self._usable:
            return None
        path, content = self._folder / f"{key}.kernel", b""
        with contextlib.suppress(OSError):
            content = path.read_bytes()
            os.utime(path)
        return content[32:] if content[:32] == _checksum(key, content[32:]) else None

    def put(self, key: str, code: bytes) -> None:
        if not self._usable:
            return
        draft = self._folder / f"{key}.{os.getpid()}.{threading.get_ident()}.kernel"
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(_checksum(key, code) + code)
                draft.replace(self._folder / f"{key}.kernel")
            finally:
                draft.unlink(missing_ok=True)
            if self._writes % _TRIM_EVERY == 0:
                self._trim()
        self._writes += 1

    def _trim(self) -> None:
        """Delete the least recently used entries, drafts that a crash left among them."""
        with os.scandir(self._folder) as listing:
            entries = [(e.stat(), e.path) for e in listing if e.name.endswith(".kernel")]
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += -(-status.st_size // _BLOCK) * _BLOCK
            if total > self._most_bytes:
                Path(path).unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def cache_folder() -> Path:
    if chosen := os.environ.get("OPGRAPH_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "opgraph"


def disk_cache() -> DiskCache:
    return _cache_in(cache_folder())


_cache_in = functools.cache(DiskCache)


class Recent(Generic[T]):
    """Keeps the values that were asked for last, in memory. Threads may share one."""

    def __init__(self, most: int) -> None:
        self._most, self._values = most, OrderedDict[Hashable, T]()

    def values(self) -> list[T]:
        return list(self._values.values())

    def find(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        return self.put(key, self._values.pop(key, None) or make())

    def put(self, key: Hashable, value: T) -> T:
        self._values[key] = value
        if len(self._values) > self._most:
            self._values.popitem(last=False)
        return value
