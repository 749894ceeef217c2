"""Reading and writing users' data files."""

from __future__ import annotations

import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, TypeAlias, cast

import numpy as np

from ...framework.errors import FileError
from ...framework.io.atomic import check_writable, replacing
from ...framework.runtime.allocation import require_memory
from ...framework.types.dtypes import Array, widened
from .cells import decode
from .delimited import read_table
from .images import SUFFIX, Folder
from .json_data import read_json
from .results import write_csv, write_json, write_workbook
from .table import Table
from .typed import library, read_json_lines, read_parquet, read_workbook

Contents: TypeAlias = "Array | Mapping[str, Array] | Table | Folder"


def _refuse_objects(path: Path, file: IO[bytes]) -> None:
    """NumPy refuses them too, but with the ValueError of a damaged file."""
    npy = np.lib.format
    is_first = npy.read_magic(file) == (1, 0)
    if (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)[2].hasobject:
        raise FileError(
            f"cannot read {path}: it holds Python objects; save an array of numbers, "
            "with .astype(float) for one"
        )
    file.seek(0)


def _read_zip(path: Path, file: IO[bytes], header: bool | None) -> dict[str, Array] | Table:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        require_memory(sum(x.file_size for x in archive.infolist()), f"unpacking {path}")
        if "xl/workbook.xml" in archive.namelist():
            return read_workbook(path, file, header)
        for name in dict.fromkeys(archive.namelist()):
            if name.endswith(".npy") and not name.startswith("__MACOSX/"):
                with archive.open(name) as member:
                    _refuse_objects(path, member)
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
    if not arrays:
        raise FileError(f"cannot read {path}: it holds no arrays; save a spreadsheet as .xlsx")
    return arrays


def _read_safetensors(path: Path) -> dict[str, Array]:
    from ...framework.io.archive import open_archive

    with open_archive(path) as archive:
        return {name: archive.read(name) for name in archive.names}


def _read(path: Path, file: IO[bytes], suffix: str, header: bool | None, gaps: bool) -> Contents:
    """Read by a file's first bytes, which say more than its name."""
    start = file.read(10)
    file.seek(0)
    if start.startswith(b"\x1f\x8b") and not isinstance(file, gzip.GzipFile):
        inner = Path(path.stem).suffix.lower() if suffix == ".gz" else suffix
        return _read(path, cast(IO[bytes], gzip.open(file)), inner, header, gaps)
    if start.startswith(b"\x93NUMPY"):
        _refuse_objects(path, file)
        is_plain = isinstance(file, io.BufferedReader)
        return np.load(path, mmap_mode="r") if is_plain else np.lib.format.read_array(file)
    if start.startswith(b"PK\x03\x04"):
        return _read_zip(path, file, header)
    if start[5:9] == b"\0\0\0{" or suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        return read_parquet(path, file)
    # Its bytes, its text and its lines are held at once, and a number takes 8 bytes for each 2.
    require_memory(8 * file.seek(0, io.SEEK_END), f"reading {path} as text")
    file.seek(0)
    if (text := decode(file.read())) is None:
        raise FileError(f"cannot read {path}: it is no {READABLE} file")
    if not text or text.isspace():
        raise FileError(f"cannot read {path}: it is empty")
    if suffix in (".jsonl", ".ndjson") and not text[:100].lstrip().startswith("["):
        return read_json_lines(path, text)
    looks_like_json = suffix not in (".csv", ".tsv") and text[:100].lstrip().startswith(("[", "{"))
    if suffix == ".json" or looks_like_json:
        return read_json(path, text, header, gaps)
    return read_table(path, text, header)


READABLE = ".npy, .npz, .safetensors, .json, .jsonl, .csv, .tsv, .parquet or .xlsx"
_DAMAGE = (ValueError, TypeError, EOFError, TokenError, SyntaxError, OverflowError, RuntimeError)


def read_arrays(path: Path, header: bool | None = None, gaps: bool = False) -> Contents:
    """What a file holds. With `gaps`, JSON's null is NaN.

    A `.npy` file is mapped and images are only listed, so those may be larger than memory.
    """
    try:
        if path.is_dir() or (SUFFIX.fullmatch(path.suffix) and path.is_file()):
            return Folder.at(path)
        with path.open("rb") as file:
            content = file if file.seekable() else io.BytesIO(file.read())
            return _read(path, content, path.suffix.lower(), header, gaps)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    except (*_DAMAGE, LookupError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise FileError(f"cannot read {path}: it is damaged or cut short ({error})") from None


def check_output(path: Path, count: int) -> None:
    """Refuse, before the work is done, a path that `count` arrays cannot be written to."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".csv", ".json", ".xlsx"):
        raise FileError(f"cannot write {path}: use .npz, .csv, .json, .xlsx, or .npy for one array")
    if suffix == ".npy" and count != 1:
        raise FileError(f"cannot write {count} arrays to {path}; use .npz")
    if suffix == ".xlsx":
        library("openpyxl", path)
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
        if path.suffix.lower() == ".xlsx":
            write_workbook(file, arrays)
            return
        if writer := {".csv": write_csv, ".json": write_json}.get(path.suffix.lower()):
            with io.TextIOWrapper(file, "utf-8", newline="") as text:
                writer(text, arrays)
            return
        # numpy.savez takes names as keywords, so it cannot write an array named "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
