"""What the compiler knows of the machine that it compiles for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from ..framework.operator import OperatorWithKernel
from ..framework.types.dims import Size
from ..framework.types.dtypes import DType


class Claim:
    """A target's own way to compute an op, such as a tuned kernel or a library call.

    Defining a subclass registers it. It says which op, on which kind of place, when it applies, and
    how: `lower(builder, op, *inputs)` is like a primitive's, and may use all that the builder has.
    """

    name: ClassVar[str]
    op: ClassVar[type[OperatorWithKernel]]
    place: ClassVar[str]
    # It may fail a run on values that it cannot compute. The run is then repeated without it.
    retries: ClassVar[bool] = False
    registered: ClassVar[list[Claim]] = []

    if TYPE_CHECKING:  # It has a signature of each claim's own.
        lower: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        Claim.registered.append(cls())

    def refusal(self, op: Any, fixed: Sequence[bool]) -> str | None:
        """Why it does not apply, or None if it does. `fixed` marks inputs that no run changes."""
        raise NotImplementedError


def claims_on(place: str) -> tuple[Claim, ...]:
    return tuple(claim for claim in Claim.registered if claim.place == place)


@dataclass(frozen=True)
class Target:
    """What the compiler needs to know of a back end."""

    # How many columns of a product it takes at once, given the dtype and how many there are.
    panel_width: Callable[[DType, Size], int]
    # Whether a product's operands may both be float16 or both bfloat16. Its sum is float32 anyway.
    multiplies_halves: bool = False
    # A GPU wants many short rows and small chunks. It leaves its products to a library, which takes
    # strided matrices (b as panels of one column) and runs no epilogue.
    is_gpu: bool = False
    place: str = "cpu"
    claims: tuple[Claim, ...] = ()

    def without_retries(self) -> Target:
        return replace(self, claims=tuple(claim for claim in self.claims if not claim.retries))
