"""What the compiler knows of the machine that it compiles for.

A `Target` lists the machine's capabilities, and a `Claim` is one of its own kernels for an op. Each
back end fills in its target: see `executor/cpu/host.py` and `executor/cuda/target.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..framework import OperatorWithKernel
from ..framework.types.dims import Size, ceil_divide
from ..framework.types.dtypes import DType, is_half
from .ir.sizes import Classes, surely_at_most
from .microkernel import Microkernel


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
    activates: ClassVar[bool] = False  # Its `lower` also takes an `activation` to apply.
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


class Budget(NamedTuple):
    """The bytes that a run's arena may take."""

    limit: int  # the user's
    aim: int  # that, less what the device adds to the compiler's reckoning
    sizes: tuple[tuple[str, int], ...]  # of the run's named dims


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a machine can do. The compiler asks for these capabilities, never which device it is.

    Sizes are in bytes, and 0 stands for something that the machine does not offer to a kernel.
    """

    place: str  # the kind of place that runs the code: "cpu" or "cuda"

    # The instruction set, by the names of the compiler that turns our code into machine code.
    triple: str
    processor: str
    features: str = ""
    vector_bytes: int = 0  # the width of a vector register
    registers: int = 0  # how many of those there are
    # Its ways to multiply narrow types as they are, the quickest first.
    microkernels: tuple[Microkernel, ...] = ()

    # Memory on the chip.
    cache_line: int = 0
    first_cache: int = 0  # of one core
    second_cache: int = 0
    shared_memory: int = 0  # for the threads of one block to pass values through

    # How work is shared out. A kernel's rows are cut into chunks, which run side by side.
    shares_rows: bool = False  # Many threads can work on one row, so a row need not be long.
    fewest_rows: int  # Fusing loops into fewer rows would leave too many threads idle.
    chunk_work: int  # the work that pays for starting a chunk, in additions
    most_chunks: int
    summed_rows: int  # the most rows that a chunk of a reduction adds up one by one
    recomputed_cost: int = (
        0  # the additions that it does in the time of storing and loading a value
    )

    # What its back end brings.
    # A library that computes its matrix products. It takes strided matrices, and fuses nothing.
    product_library: str | None = None
    keeps_setup: bool = False  # It can keep what is computed from fixed weights between runs.
    undoes: bool = False  # It runs a program's `undo` steps, so that state may be written early.
    # Two targets that differ only in these are one machine, and share their machine code.
    claims: tuple[Claim, ...] = field(default=(), compare=False, repr=False)
    # Whether a failed run can be repeated, so that the compiler may rely on checked assumptions.
    retries: bool = field(default=True, compare=False, repr=False)
    # It may be only for some sizes of the named dims.
    sizes: Classes = field(default=(), compare=False, repr=False)
    budget: Budget | None = field(default=None, compare=False, repr=False)

    def without_retries(self) -> Target:
        claims = tuple(claim for claim in self.claims if not claim.retries)
        return replace(self, claims=claims, retries=False)

    def lanes(self, dtype: DType) -> int:
        """How many elements a vector holds. Narrow ones are computed in 32 bits."""
        return self.vector_bytes // max(dtype.itemsize, 4)

    def multiplies(self, dtype: DType) -> bool:
        """Whether a product takes two halves of this dtype as they are, and not as float32."""
        return is_half(dtype) and bool(self.product_library or self.microkernel(dtype))

    def microkernel(
        self, b: DType, fits: Callable[[Microkernel], bool] = bool
    ) -> Microkernel | None:
        return next((x for x in self.microkernels if x.b == b and fits(x)), None)

    def panel_width(self, dtype: DType, columns: Size) -> int:
        """How many of a product's columns are summed at once, in registers.

        That is as many as fit, unless fewer would waste much less on padding.
        """
        if self.product_library:
            return 1
        lanes, most = self.lanes(dtype), self.registers // 8
        if not isinstance(columns, int):
            return lanes if surely_at_most(columns, lanes) else most * lanes
        if 1 < columns <= lanes // 2:  # Padding would multiply the bytes of a long, thin operand.
            return columns

        def time(vectors: int) -> float:  # A narrow tile loads more for each multiplication.
            return int(ceil_divide(columns, vectors * lanes)) * max(vectors + 0.25, 1.6)

        return min(range(most, 0, -1), key=time) * lanes
