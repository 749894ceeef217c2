"""What a primitive's `lower` may ask of the compiler.

A `Value` is a function from indices to a scalar expression. `lower` describes its outputs in terms
of its inputs, and the compiler decides which values get memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from .types.dims import Shape, Size
from .types.dtypes import Array, DType, Number, extreme

if TYPE_CHECKING:
    from .block import Block

# An integer expression of loop variables. It takes + and - with indices and sizes, and *, // and %
# with sizes. A plain size is an index too.
Index: TypeAlias = Any
Indices: TypeAlias = tuple[Index, ...]
Scalar: TypeAlias = Any  # one element, as an expression with a `dtype`
Combiner: TypeAlias = Literal["add", "multiply", "maximum", "minimum"]


def neutral(combiner: Combiner, dtype: DType) -> Number:
    """The value that a reduction starts from."""
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    return extreme(dtype, highest=combiner == "minimum")


class Value(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    def __getitem__(self, indices: Sequence[Index], /) -> Scalar: ...


class Builder(Protocol):
    # Scalars

    def number(self, value: Number, dtype: DType) -> Scalar: ...

    def apply(self, function: str, *operands: Scalar) -> Scalar:
        """One of the scalar functions that `compiler/ir/expr.py` lists."""

    def cast(self, x: Scalar, dtype: DType) -> Scalar: ...

    def position(self, index: Index) -> Scalar:
        """An index as an int64."""

    def index(self, x: Scalar, size: Size) -> Index:
        """An integer that is known to lie in `range(size)`, as an index."""

    def within(self, bounds: Sequence[tuple[Index, Size]], x: Scalar, otherwise: Scalar) -> Scalar:
        """`x` where each index lies in the range of its size. Elsewhere `x` reads no memory."""

    def random_key(self, op_id: int) -> Scalar:
        """The int64 key of an op's draws, in this run and this iteration."""

    # Values

    def compute(self, shape: Shape, element: Callable[[Indices], Scalar]) -> Value: ...

    def literal(self, array: Array) -> Value: ...

    def checked(self, x: Value, valid: Callable[[Indices], Scalar]) -> Value:
        """`x`, but the run fails unless every element is `valid`. Those that are not read as 0."""
        ...

    def reduce(
        self,
        combiner: Combiner,
        shape: Shape,
        extents: Shape,
        element: Callable[[Indices, Indices], Scalar],
    ) -> Value:
        """At each index of `shape`, the elements at all indices of `extents`, combined."""
        ...

    def cumulate(self, combiner: Combiner, x: Value, axis: int) -> Value: ...

    def concatenate(self, shape: Shape, values: Sequence[Value], axis: int) -> Value: ...

    def contract(self, x: Value, y: Value, labels: tuple[str, str, str], shape: Shape) -> Value:
        """The sum of products that the labels of x, y and the result describe."""
        ...

    def scatter(
        self,
        combiner: Combiner | None,
        base: Value,
        updates: Value,
        ordered: Sequence[int],
        target: Callable[[Indices], Indices],
    ) -> Value:
        """`base` with each update combined into its target, or replacing it.

        Only updates that differ along the `ordered` axes may share a target.
        """
        ...

    def argsort(self, x: Value, descending: bool) -> Value:
        """The stable order along the last axis, with NaN as the largest value."""
        ...

    def bind(self, name: str, size: Value) -> None:
        """Give a named dim the size that a 0-d int64 holds."""

    # Control flow

    def call(self, block: Block, inputs: Sequence[Value]) -> list[Value]: ...

    def branch(
        self, condition: Value, arms: tuple[Callable[[], list[Value]], Callable[[], list[Value]]]
    ) -> list[Value]:
        """The values of the first arm if the 0-d `condition` holds, else those of the second."""
        ...

    def loop(
        self,
        carries: Sequence[Value],
        body: Callable[[Index, list[Value]], tuple[list[Value], list[Value]]],
        until: Size | Callable[[list[Value]], Value],
        reverse: bool = False,
        start: Size = 0,
        span: Size = 0,
    ) -> tuple[list[Value], list[Value], Value]:
        """Repeat `body(position, carries) -> (carries, slices)`.

        `until` is a count, or a function that tells from the carries whether to go on. Gives the
        last carries, the slices stacked by position (with a count only), and the number of trips.
        `start` and `span` say how the trips draw, as they do for a scan.
        """
        ...
