"""The devices that a program can run on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import ClassVar

from ..errors import ArgumentError
from ..hints.calls import Checked
from ..hints.public import shows


@shows()
@dataclass(frozen=True)
class Place(metaclass=Checked):
    """A device. Kernels are registered by its `kind`."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class CPUPlace(Place):
    """The host's processors."""

    kind = "cpu"


@shows("device")
@dataclass(frozen=True)
class CUDAPlace(Place):
    """An NVIDIA GPU, by its number."""

    kind = "cuda"
    device: int = 0


def place_named(name: str) -> Place:
    """The place that a command line calls "cpu", "cuda" or "cuda:1"."""
    if name == "cpu":
        return CPUPlace()
    if found := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name):
        return CUDAPlace(int(found[1] or 0))
    raise ArgumentError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
