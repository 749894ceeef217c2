"""Writes plain values, sizes and records of listed classes as JSON, and reads them back.

Unlike a pickle, such a text can build nothing but those classes. Each value is one entry of a list,
and names its parts by their places, so what was one object is one object again.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..framework.types.dims import Call, Dim
from ..framework.types.dtypes import as_dtype


class Unwritable(Exception):
    """A value is of no class that was listed."""


def to_json(root: object, classes: Sequence[type], outside: Mapping[str, object]) -> bytes:
    """`classes` are dataclasses and enums. What is `outside` is written by its name alone."""
    entries: list[Any] = []
    places: dict[int, tuple[int, object]] = {}  # Holding a value keeps its id its own.
    names = {id(x): name for name, x in outside.items()}

    def place(x: object) -> int:
        if id(x) not in places:
            entries.append(entry(x))
            places[id(x)] = len(entries) - 1, x
        return places[id(x)][0]

    def entry(x: Any) -> Any:
        if id(x) in names:
            return ["outside", place(names[id(x)])]
        match x:
            case None | bool() | int() | float() | str():
                return x
            case np.dtype():
                return ["dtype", place(x.name)]
            case np.ndarray():
                content = base64.b64encode(x.tobytes()).decode()
                return ["array", *map(place, (content, x.dtype, x.shape))]
            case tuple() | list():
                return ["tuple", *map(place, x)]
            case dict():
                return ["dict", *map(place, x.items())]
            case Dim():
                return ["Dim", place(x.terms)]
            case enum.Enum() if type(x) in classes:
                return [type(x).__name__, place(x.value)]
            case _ if type(x) in (*classes, Call):
                return [
                    type(x).__name__,
                    *(place(getattr(x, f.name)) for f in dataclasses.fields(x)),
                ]
        raise Unwritable

    place(root)
    return json.dumps(entries, separators=(",", ":")).encode()


def from_json(text: bytes, classes: Sequence[type], outside: Mapping[str, object]) -> Any:
    makers: dict[str, Any] = {cls.__name__: cls for cls in (*classes, Call, Dim)} | {
        "outside": outside.__getitem__,
        "dtype": as_dtype,
        "array": lambda text, dtype, shape: np.frombuffer(base64.b64decode(text), dtype).reshape(
            shape
        ),
        "tuple": lambda *items: items,
        "dict": lambda *items: dict(items),
    }
    values: list[Any] = []
    for x in json.loads(text):
        values.append(makers[x[0]](*map(values.__getitem__, x[1:])) if type(x) is list else x)
    return values[-1]
