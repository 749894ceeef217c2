"""Folders of images, whose files are decoded only when a batch needs them."""

from __future__ import annotations

import os
import re
import unicodedata
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...framework.errors import FileError
from ...framework.io.feeding import Encoding
from ...framework.runtime.allocation import require_memory
from ...framework.types.dtypes import Array, DType, is_float
from ...nn.training.lazy import LazyRows
from ..terminal import counted, listed, note
from .typed import library

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIX = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp|avif|p[gp]m)", re.IGNORECASE)
MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_FAULTS = (OSError, ValueError, SyntaxError, EOFError)  # what Pillow raises for a damaged file


@dataclass(frozen=True)
class Folder:
    path: Path
    files: Sequence[str]  # below it, in their order by name

    @staticmethod
    def at(path: Path) -> Folder:
        """The images anywhere in a folder, or the one that `path` is."""
        library("PIL", path)
        if not path.is_dir():
            return Folder(path.parent, [path.name])
        images, strays = [], []
        for name in sorted(_files_below(path)):
            (images if _is_image(path / name) else strays).append(name)
        if not images:
            raise FileError(f"cannot read {path}: it is a folder, and holds no images")
        if strays:
            note(f"{path}: skipped {counted(len(strays), 'file')} of no image: {listed(strays)}")
        return Folder(path, images)

    def with_classes(self) -> Folder:
        """Without the images that lie in no subfolder."""
        if not (inside := [name for name in self.files if "/" in name]):
            raise FileError(f"the images in {self.path} need a subfolder for each class")
        if loose := [name for name in self.files if "/" not in name]:
            note(f"{self.path}: skipped what is in no class's subfolder: {listed(loose)}")
        return Folder(self.path, inside)

    def classes(self) -> list[str]:
        """That of each file. macOS spells accents in another way than other systems."""
        return [unicodedata.normalize("NFC", spelt(x.partition("/")[0])) for x in self.files]

    def first_size(self) -> tuple[int, ...]:
        return _upright(self.path / self.files[0]).size[::-1]


def spelt(name: str) -> str:
    """A file's name as text, with escapes for the bytes that are none."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _files_below(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> list[str]:
    """It follows links, but not in a circle. Hidden files and folders are passed over."""
    found, above = [], (*above, folder.resolve())
    for x in (x for x in folder.iterdir() if not x.name.startswith((".", "__MACOSX"))):
        if not x.is_dir():
            found.append(prefix + x.name)
        elif x.resolve() not in above:
            found += _files_below(x, f"{prefix}{x.name}/", above)
    return found


def _is_image(path: Path) -> bool:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore"):
            return path.is_file() and not Image.open(path, formats=_FORMATS).close()
    except UnidentifiedImageError:
        return False
    except (*_FAULTS, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read {path}: {error}") from None


def _upright(path: Path, least: int | None = None) -> Image:
    """Turned as its EXIF data says. A JPEG is decoded smaller, while its sides are that `least`."""
    from PIL import Image, ImageOps

    try:
        # Given a path, Pillow maps an uncompressed TIFF, and scrambles one that is turned.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise ValueError("its pixels are floats or signed, so their range is unknown")
            image.draft(None, (least, least) if least else None)
            return ImageOps.exif_transpose(image)
    except (*_FAULTS, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read {path}: {error}") from None


def pixels(path: Path, height: int, width: int, channels: int) -> Array:
    """From 0 to 255, with the channels last. What is transparent lies on white."""
    from PIL import Image

    image = _upright(path, 2 * max(height, width))
    if is_deep := image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        image = Image.fromarray(np.asarray(image, np.float32) / 257)
    else:
        if image.has_transparency_data and channels < 4:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert(MODES[channels])
    found = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    return np.where(np.arange(channels) < 3, found, 255) if is_deep else found


class Images(LazyRows):
    """A folder as the array that an input takes."""

    def __init__(
        self, folder: Folder, encoding: Encoding, row: Sequence[int], dtype: DType
    ) -> None:
        """`row` is the shape of one image."""
        self.folder, self.shape, self.dtype = folder, (len(folder.files), *row), dtype
        height, width = encoding.image_size
        self._size = height, width, len(encoding.columns)
        self._is_planar = tuple(row) == (len(encoding.columns), *encoding.image_size)
        shift, scale = np.array([(x.shift, x.scale) for x in encoding.columns], np.float32).T
        self._shift, self._scale = (
            x[:, None, None] if self._is_planar else x for x in (shift, scale)
        )

    def __getitem__(self, rows: slice | Array) -> Array:
        chosen: list[int] = np.arange(len(self))[rows].tolist()
        require_memory(len(chosen) * int(np.prod(self._size)) * self.dtype.itemsize, "the images")
        batch = np.empty((len(chosen), *self.shape[1:]), self.dtype)

        def fill(at: int) -> None:
            found = pixels(self.folder.path / self.folder.files[chosen[at]], *self._size)
            found = np.array(
                found.transpose(2, 0, 1) if self._is_planar else found, np.float32, order="C"
            )
            found = (
                (found / 255 - self._shift) / self._scale if is_float(self.dtype) else found.round()
            )
            batch[at] = found.reshape(self.shape[1:])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill, range(len(chosen))))
        return batch

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)
