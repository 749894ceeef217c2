"""What a file remembers of the data that `opgraph train` fed its program.

Only the commands act on it. A run in Python is fed the numbers that come out.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    """One column of a table, or one channel of images. It is fed as `(value - shift) / scale`."""

    name: str = ""  # empty without a header
    position: int = 0
    categories: tuple[str, ...] = ()  # A word's value is its position among these.
    typical: float = 0.0  # the mean, or the most common category: it fills gaps
    shift: float = 0.0
    scale: float = 1.0

    @property
    def is_scaled(self) -> bool:
        return (self.shift, self.scale) != (0, 1)


@dataclass(frozen=True)
class Encoding:
    """How one input was made of a table, or of images."""

    input: str
    columns: tuple[Column, ...]
    selection: str = ""  # as it was written
    table_width: int = 0
    one_hot: bool = False  # Each category has a column of its own.
    missing: str = ""  # what was done with gaps
    image_size: tuple[int, ...] = ()  # the height and the width

    @property
    def changes_values(self) -> bool:
        return any(x.is_scaled or x.categories for x in self.columns)


@dataclass(frozen=True)
class Feeding:
    encodings: tuple[Encoding, ...] = ()
    task: str = ""  # "classify" or "regress", if the command attached the loss
    label: str = ""  # the input whose categories name the classes
    scores: str = ""  # the variable that is compared with that
    batch_size: int = 0
    checksum: int = 0  # of the data

    def encoding_of(self, name: str) -> Encoding | None:
        return next((x for x in self.encodings if x.input == name), None)

    @property
    def classes(self) -> tuple[str, ...]:
        found = self.encoding_of(self.label)
        return found.columns[0].categories if found else ()
