"""Fitting images to an input: their size and layout come from its shape."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from ...framework import Variable
from ...framework.errors import ArgumentError, FeedError
from ...framework.io.feeding import Column, Encoding
from ...framework.types.dims import Size
from ...framework.types.dtypes import is_float
from ..data.images import MODES, Folder, Images, spelt
from ..data.table import Table
from ..terminal import listed, note, warn
from .options import IMAGENET

_GREY_IMAGENET = (0.449, 0.226)  # the means of its three channels' numbers


def images_for(
    x: Variable, folder: Folder, known: Encoding | None, scaling: tuple[float, ...]
) -> tuple[Images, Encoding]:
    order, sizes = _layout(x)
    if known and not known.image_size:
        warn(f"{x.name} was trained on a table, whose numbers may be scaled otherwise than images")
    channels = sizes["c"] if isinstance(sizes["c"], int) else 3
    if known is None or not known.image_size or len(known.columns) != channels:
        known = Encoding(x.name, (Column(),) * channels, image_size=_size(x, folder, sizes))
    if scaling:
        known = replace(known, columns=_channels(x, scaling, channels))
    sizes = dict(zip("chw", (channels, *known.image_size), strict=True))
    row = [sizes[letter] for letter in order] or [math.prod(known.image_size)]
    return Images(folder, known, [int(size) for size in row], x.dtype), known


def _layout(x: Variable) -> tuple[str, dict[str, Size]]:
    """The letters of a row's axes, or none if it is flat, and the size for each of c, h and w."""
    row = x.shape[1:]
    if len(row) == 3 and row[0] not in MODES and row[2] in MODES:
        return "hwc", dict(zip("hwc", row, strict=True))
    if len(row) == 3 and (row[0] in MODES or not isinstance(row[0], int)):
        return "chw", dict(zip("chw", row, strict=True))
    if len(row) == 2:
        return "hw", dict(zip("chw", (1, *row), strict=True))
    if len(row) == 1 and isinstance(row[0], int) and (side := math.isqrt(row[0])) ** 2 == row[0]:
        return "", {"c": 1, "h": side, "w": side}
    raise FeedError(
        f"images do not fit the input {x}; they need the shape [batch, channels, height, width] or "
        "[batch, height, width, channels], with 1, 3 or 4 channels, or [batch, height, width]"
    )


def _size(x: Variable, folder: Folder, sizes: dict[str, Size]) -> tuple[int, ...]:
    height, width = sizes["h"], sizes["w"]
    if isinstance(height, int) and isinstance(width, int):
        return height, width
    first = folder.first_size()
    size = tuple(
        s if isinstance(s, int) else n for s, n in zip((height, width), first, strict=True)
    )
    note(f"{x} leaves the size open, so all images get that of the first: {size[1]} x {size[0]}")
    return size


def _channels(x: Variable, scaling: tuple[float, ...], count: int) -> tuple[Column, ...]:
    scaling = _GREY_IMAGENET if scaling == IMAGENET and count == 1 else scaling
    if not is_float(x.dtype):
        raise ArgumentError(f"--normalize gives floats, but {x} takes pixels from 0 to 255")
    if (given := len(scaling) // 2) not in (1, count):
        raise ArgumentError(f"--normalize has numbers for {given} channels, but {x} has {count}")
    pairs = zip(scaling[:given], scaling[given:], strict=True)
    return tuple(Column(shift=mean, scale=spread) for mean, spread in pairs) * (count // given)


def in_order_of(folder: Folder, tables: Sequence[Table]) -> Folder:
    """The images that a column of one of the tables names, by their paths or their names."""
    paths = [PurePosixPath(spelt(name)) for name in folder.files]
    files: dict[str, list[str]] = defaultdict(list)
    for name, path in zip(folder.files, paths, strict=True):
        for form in {
            str(path),
            str(path.with_suffix("")),
            path.name,
            path.stem,
            f"{folder.path.name}/{path}",
        }:
            files[form].append(name)
    for table, at in [(x, at) for x in tables for at in range(x.width)]:
        cells = [x.strip().replace("\\", "/").removeprefix("./") for x in table.text(at).tolist()]
        names = {x for x in cells if len(files.get(x, ())) == 1}
        is_id = at == 0 or re.search("id|name|file|ima?g", "".join(table.names[at:][:1]).lower())
        if 2 * len(names) > len(cells) and (is_id or not all(map(str.isdecimal, names))):
            for row in (row for row, x in enumerate(cells) if x not in names):
                raise table.error(row, at, f"{folder.path} has no one image {cells[row]!r}")
            note(f"{table.path}: {table.label(at)} names the image of each row")
            return Folder(folder.path, [files[x][0] for x in cells])
    for table in tables:
        note(
            f"no column of {table.path} names an image, so its rows go with {listed(folder.files)}"
        )
    return folder
