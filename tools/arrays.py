"""Reading and writing users' data files. A new format is one more entry in `_READERS`."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, TypeAlias

import numpy as np

from ..framework.atomic import check_writable, replacing
from ..framework.dtypes import Array, widened
from ..framework.errors import FileError

Contents: TypeAlias = "Array | dict[str, Array]"  # one array, or several with names


def _read_npy(file: IO[bytes]) -> Array:
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_npz(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith(".npy") and not name.startswith("__MACOSX/"):
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = _read_npy(member)
    return arrays


# By a file's first bytes, which say more than its name.
_READERS: dict[bytes, Callable[[IO[bytes]], Contents]] = {
    b"\x93NUMPY": _read_npy,
    b"PK\x03\x04": _read_npz,
}
_DAMAGE = (ValueError, TypeError, EOFError, TokenError, SyntaxError, OverflowError, RuntimeError)


def read_arrays(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            for signature, reader in _READERS.items():
                if start.startswith(signature):
                    return reader(file if file.seekable() else io.BytesIO(file.read()))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise FileError(
                f"cannot read {path}: it holds Python objects; save an array of numbers, "
                "with .astype(float) for one"
            ) from None
        raise FileError(f"cannot read {path}: it is damaged or cut short ({error})") from None
    cause = "it is no NumPy file" if start else "it is empty"
    raise FileError(f"cannot read {path}: {cause}; write it with numpy.save or numpy.savez")


def check_output(path: Path, count: int) -> None:
    """Refuse, before the work is done, a path that `count` arrays cannot be written to."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise FileError(f"cannot write {path}: use .npz, or .npy for one array")
    if suffix == ".npy" and count != 1:
        raise FileError(f"cannot write {count} arrays to {path}; use .npz")
    check_writable(path)


def for_numpy(array: Array) -> Array:
    """bfloat16, which NumPy's files and printing do not know, as the float32 of the same value."""
    return widened(array) if array.dtype.kind == "V" else array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    check_output(path, len(arrays))
    arrays = {name: for_numpy(array) for name, array in arrays.items()}
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        # numpy.savez takes names as keywords, so it cannot write an array named "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
