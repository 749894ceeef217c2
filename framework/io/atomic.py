"""Writing a file so that its path holds the old content or the new, never a part of either."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileError


def check_writable(path: Path) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise FileError(f"cannot write {path}: it exists, and is no regular file")
    if not os.path.isdir(path.parent):
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write. It becomes `path` if the `with` statement succeeds."""
    check_writable(path)
    target = Path(os.path.realpath(path))  # A link stays a link.
    temporary = target.with_name(f".opgraph-{os.urandom(8).hex()}.tmp")
    try:
        temporary.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        _flush(temporary, os.O_RDWR)
        temporary.chmod(mode)
        temporary.replace(target)
        with suppress(OSError):  # Not every system can flush a folder.
            _flush(target.parent, os.O_RDONLY)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
