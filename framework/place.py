"""The devices that a program can run on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Place:
    """A device. Kernels are registered by its `kind`."""

    kind: ClassVar[str]


@dataclass(frozen=True)
class CPUPlace(Place):
    """The host's processors."""

    kind = "cpu"


@dataclass(frozen=True)
class CUDAPlace(Place):
    """An NVIDIA GPU, by its number."""

    kind = "cuda"
    device: int = 0
