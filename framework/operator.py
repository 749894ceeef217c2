"""The base class of all ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NamedTuple,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

import numpy as np

from .block import Block
from .context import Role, building, building_with, current_block, user_location
from .errors import ArgumentError, Error, GradientError, Location, NotFoundError, ProgramError
from .hints.calls import OUR_MODULES
from .hints.public import shows
from .io.text import format_op
from .labels import AxisLabels, broadcast_labels
from .liveness import all_ops, free_symbols
from .op_functions import program_of
from .registry import op_function_named, registered_ops
from .runtime.kernels import REFERENCE, Kernel, run_guarded
from .types import dims
from .types.dims import Dim, Shape, Size
from .types.dtypes import FLOAT32, converted, is_half, widened
from .types.limits import normal_type
from .types.shapes import Requirement, TensorType
from .variable import Variable

if TYPE_CHECKING:
    from .runtime.interpreter import Run
    from .types.dtypes import Array

Gradients: TypeAlias = "Variable | Sequence[Variable | None] | None"
T = TypeVar("T")


class Composite(NamedTuple):
    """What a composite's parts keep of it. The op itself would keep its whole graph in memory."""

    type: str
    requirements: tuple[Requirement, ...]
    operands: str | None = None  # If it is given, errors name the composite in place of its part.


@shows(
    *("type", "inputs", "outputs", "attributes", "is_product", "library"),
    *("infer", "kernel", "grad", "test_form", "require_equal", "require_at_most"),
)
@dataclass_transform(kw_only_default=True, eq_default=False)
class OperatorWithKernel:
    """One op: its attributes, shape and dtype rule, kernel and gradient rule.

    Annotated fields of a subclass are its attributes. `Op(**attributes)(*inputs)` adds it to the
    current block and gives its output, or a tuple of them if `infer` gives a tuple. An optional
    input may be None, and then is None in every method. A subclass defines:

    - `infer(*inputs)`: the `TensorType` of the output. It refuses what the op cannot take.
    - `kernel(xp, *arrays)`: the reference kernel. Dims in attributes are numbers by then.
    - `grad(g, out, *inputs)`: a gradient or None for each input, built of forward ops. The
      backward pass undoes broadcasting and casts. With several outputs `g` and `out` are tuples,
      and an unused output's `g` is None.
    - `lower(builder, *values)`, for a primitive of the compiler. Without it, compiled plans call
      the kernel.
    - `with_rows(rows, *inputs)`, for `vmap`: it builds the op for `rows` rows at once. An input
      that has them has one more axis, in front. Most ops get this from their family. A composite
      may give None, and is then taken apart.
    - `test_form(*inputs)`, if the op acts differently in test mode: it builds what replaces it.
    """

    type: ClassVar[str]
    random: ClassVar[bool] = False  # draws numbers, so it is never folded, nor merged with another
    writes_state: ClassVar[bool] = False  # its first input is state, and it has no output
    reads_update: ClassVar[bool] = False  # gives a state's next value, which test mode lacks
    can_fail: ClassVar[bool] = False  # some values of its inputs are an error
    only_moves: ClassVar[bool] = False  # copies or picks floats, and does no arithmetic on them
    is_product: ClassVar[bool] = False  # is a matrix product at heart, and gains from half operands
    communicates: ClassVar[bool] = False  # is a collective, which all ranks run in one order
    needs_numpy: ClassVar[bool] = False  # CuPy would give its kernel another meaning
    calls_library: ClassVar[bool] = False  # is computed by its kernel, on a GPU's own arrays too
    is_view: ClassVar[bool] = False  # gives its first input's elements, at other indices
    repeats_elements: ClassVar[bool] = False  # is a view that may give one element many times
    is_elementwise: ClassVar[bool] = False  # each result needs one element of each input
    is_cheap: ClassVar[bool] = False  # costs less to compute again than to store, as a view does
    # Groups of positions in `inputs`. It is linear in each group while its other inputs stay fixed,
    # so a sum has ((0, 1),) and a product ((0,), (1,)). Where attributes decide, `infer` sets it.
    linear_inputs: tuple[tuple[int, ...], ...] = ()
    library: ClassVar[str] = REFERENCE  # whose kernels it prefers
    attribute_names: ClassVar[tuple[str, ...]] = ()
    binds: Any = None  # the named dim that running it gives a size, as a property of those that do
    has_effect = False  # It runs even if nothing reads its outputs.

    # What it gets when it is added to a block.
    inputs: tuple[Variable, ...] = ()
    absent: tuple[int, ...] = ()  # the positions of the optional inputs that are None
    outputs: tuple[Variable, ...] = ()
    gives_tuple = False
    id = 0
    role = Role.FORWARD
    name_scope = ""
    recomputed_in: tuple[int, ...] = ()  # the calls of `recompute` that built it, outermost first
    pipeline_stage: int | None = None
    location: Location | None = None
    part_of: Composite | None = None  # that a pass took it out of
    requirements: tuple[Requirement, ...] = ()
    symbols: frozenset[str] = frozenset()  # the named dims that it needs bound

    if TYPE_CHECKING:  # These have a signature of each op's own.
        infer: ClassVar[Callable[..., TensorType | tuple[TensorType, ...]]]
        kernel: ClassVar[Callable[..., Any]]
        grad: ClassVar[Callable[..., Gradients]]
        lower: ClassVar[Callable[..., Any]]
        test_form: ClassVar[Callable[..., Variable | Sequence[Variable]]]

    def __init_subclass__(cls) -> None:
        own = [
            name
            for name, annotation in inspect.get_annotations(cls).items()
            if "ClassVar" not in str(annotation)
        ]
        if taken := _RESERVED.intersection(own):
            raise ProgramError(
                f"{cls.__name__} cannot have an attribute named {min(taken)!r}; choose another name"
            )
        if "backward" in vars(cls) and not cls.__module__.startswith(OUR_MODULES):
            raise ProgramError(
                f"{cls.__name__} cannot define backward; its rule is grad(self, g, out, *inputs)"
            )
        cls.attribute_names = tuple(dict.fromkeys([*cls.attribute_names, *own]))

    def __init__(self, *misplaced: object, **attributes: Any) -> None:
        if misplaced or not hasattr(self, "type"):
            name = type(self).__name__
            if misplaced:
                raise ArgumentError(f"call an op as {name}(attribute=value)(*inputs)")
            raise ProgramError(f'{name} needs a type = "..." of its own, and @og.register')
        for name in attributes:
            if name not in self.attribute_names:
                raise ArgumentError(f"{self.type} has no attribute {name!r}")
        for name in self.attribute_names:
            if name not in attributes and not hasattr(self, name):
                raise ArgumentError(f"{self.type} needs the attribute {name!r}")
            value = attributes[name] if name in attributes else getattr(self, name)
            setattr(self, name, _plain(value))

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.attribute_names}

    @property
    def is_additive(self) -> bool:
        """Whether the sum of several of its results is the op of its inputs' sums."""
        return tuple(range(len(self.inputs))) in self.linear_inputs

    def axis_labels(self) -> AxisLabels | None:
        """How its axes correspond, or None if it needs all of every input."""
        return broadcast_labels(self) if self.is_elementwise else None

    @property
    def is_unique(self) -> bool:
        """Whether it differs from an equal op with another id, on this rank or on some other."""
        return self.random or self.communicates

    @property
    def follows_from_types(self) -> bool:
        """Whether a copy of it is right for any other inputs of the same types.

        A user's rules may look at more than types, and a block or a requirement holds names.
        """
        uses_state = self.writes_state or self.reads_update
        is_special = uses_state or self.binds or self.requirements or self.blocks()
        return not is_special and type(self).__module__.startswith(OUR_MODULES)

    def changes_nothing(self) -> bool:
        """Whether its output is its first input, as that of a reshape to the same shape is."""
        return False

    def blocks(self) -> Sequence[Block]:
        """The blocks that this op runs."""
        if not self.attribute_names:
            return ()
        return [x for name in self.attribute_names if isinstance(x := getattr(self, name), Block)]

    def __repr__(self) -> str:
        return format_op(self)

    # Building

    def __call__(self, *inputs: Any) -> Any:
        if (block := building.block) is None:
            with program_of(inputs), building_with(block=current_block()):
                return OperatorWithKernel.__call__(self, *inputs)
        op = self.with_attributes()
        op.id, op.location = block.ids.take(), user_location()
        op.role, op.name_scope = building.role, building.name_scope
        op.recomputed_in, op.pipeline_stage = building.recomputed_in, building.stage
        op.attach(block, inputs)
        return op.outputs if op.gives_tuple else op.outputs[0]

    def attach(self, block: Block, inputs: Sequence[Any], names: Sequence[str] = ()) -> None:
        """Check the op against `inputs` and add it to `block`, which is the current one."""
        try:
            if registered_ops().get(self.type) is not type(self):
                raise ProgramError(f"{type(self).__name__} is not registered; add @og.register")
            variables, absent = [], ()
            for x in inputs:
                if x is None:
                    absent += (len(variables) + len(absent),)
                else:
                    x = x if isinstance(x, Variable) else op_function_named("constant")(x)
                    variables.append(block.resolve(x))
            self.inputs, self.absent, self.requirements = tuple(variables), absent, ()
            types = self._infer_types(self.arguments(variables) if absent else variables)
            self._gather_dims(types)
            block.append(self, types, names)
        except Error as error:
            self.blame(error)
            raise

    def _infer_types(self, arguments: Sequence[Variable | None]) -> list[TensorType]:
        """What `infer` gives, in normal form: it may write a shape as a list, a dtype as a name."""
        try:
            inferred = self.infer(*arguments)
        except TypeError:
            self._check_count(arguments)
            raise
        self.gives_tuple = isinstance(inferred, (tuple, list))
        types: list[Any] = list(inferred) if self.gives_tuple else [inferred]  # pyright: ignore[reportArgumentType]
        for position, found in enumerate(types):
            if not isinstance(found, TensorType):
                raise ProgramError(
                    f"{self.type} must infer og.TensorType(shape, dtype), or a tuple of those, "
                    f"not {inferred!r}"
                )
            if found.plain_dims is None:
                types[position] = found = normal_type(found)
                for size in found.shape if found.plain_dims is None else ():
                    self.require_at_most(0, size, "a size cannot be negative")
        return types

    def _check_count(self, arguments: Sequence[object]) -> None:
        signature = inspect.signature(getattr(self, "decompose", self.infer))
        try:
            signature.bind(*arguments)
        except TypeError:
            names = ", ".join(signature.parameters)
            raise ArgumentError(
                f"{self.type} takes the inputs ({names}), but got {len(arguments)}"
            ) from None

    def _gather_dims(self, types: Sequence[TensorType]) -> None:
        """Note the named dims that the op needs, and take over its blocks' conditions on them."""
        own = types[0].plain_dims if len(types) == 1 else None
        if own is None:
            own = dims.symbols_of(size for found in types for size in found.shape)
        for name in self.attribute_names:
            if isinstance(value := getattr(self, name), (Dim, tuple)) and value:
                own |= dims.symbols_of(_dims_in(value))
        binds, blocks = self.binds, self.blocks()
        if blocks:
            inner = [op for block in blocks for op in block.ops]
            local = {op.binds for op in inner} | {binds}
            inherited = (r for op in inner for r in op.requirements if local.isdisjoint(r.symbols))
            self.requirements += tuple(inherited)
        if self.requirements:
            self.requirements = tuple(dict.fromkeys(self.requirements))
            own = own.union(*[r.symbols for r in self.requirements])
        self.symbols = own - {binds} if binds else own
        for block in blocks:
            self.symbols |= free_symbols(block.ops)

    def with_attributes(self, **changes: Any) -> Self:
        """A copy that is in no block yet."""
        op = object.__new__(type(self))
        op.__dict__ = self.__dict__ | changes
        return op

    def with_blocks(self, change: Callable[[Block], Block]) -> Self:
        """The op with `change` applied to the blocks among its attributes, if it has any."""
        blocks = {k: change(v) for k, v in self.attributes.items() if isinstance(v, Block)}
        return self.with_attributes(**blocks) if blocks else self

    def arguments(self, values: Sequence[T]) -> list[T | None]:
        """`values`, one for each input, with None put back for the absent ones."""
        arguments: list[T | None] = list(values)
        for position in self.absent:
            arguments.insert(position, None)
        return arguments

    def result(self, values: Sequence[Any]) -> Any:
        """`values`, one for each output, in the form in which the op's methods pass them."""
        return tuple(values) if self.gives_tuple else values[0]

    def blame(self, error: Error) -> None:
        name = getattr(self, "type", type(self).__name__)
        if self.part_of and self.part_of.operands is not None:
            error.blame(self.part_of.type, self.part_of.operands, self.location)
        else:
            error.blame(name, ", ".join(map(repr, self.inputs)), self.location)

    # Conditions on sizes: refused at once if false, and checked before a run if not yet known.

    def _require(self, requirement: Requirement) -> None:
        if not requirement.check({}):
            self.requirements += (requirement,)

    def require_equal(self, first: Size, second: Size, what: str) -> Size:
        """Need two sizes to be equal, and give the better known of them."""
        if first != second:
            self._require(Requirement(first, "==", second, what))
        plainer = isinstance(second, int) or (
            isinstance(first, Dim) and second.name and not first.name
        )
        return second if plainer else first

    def require_at_most(self, low: Size, high: Size, what: str) -> None:
        if not dims.is_at_most(low, high):
            self._require(Requirement(low, "<=", high, what))

    def broadcast(self, *operands: Variable) -> Shape:
        """The shape that the operands broadcast to. Only a literal 1 stretches."""
        only = ()
        for x in operands:
            if only and x.shape not in (only, ()):
                return self._broadcast_unequal(operands)
            only = only or x.shape
        return only

    def _broadcast_unequal(self, operands: Sequence[Variable]) -> Shape:
        rank = max(x.ndim for x in operands)
        shape: list[Size] = [1] * rank
        for x in operands:
            for axis, size in enumerate(x.shape, rank - x.ndim):
                if shape[axis] == 1:
                    shape[axis] = size
                elif size not in (1, shape[axis]):
                    listed = " with ".join(map(repr, operands))
                    what = f"{self.type} cannot broadcast {listed} on axis {axis}"
                    if isinstance(size, Dim) or isinstance(shape[axis], Dim):
                        what += " (only a dim that is declared as 1 broadcasts)"
                    shape[axis] = self.require_equal(shape[axis], size, what)
        return tuple(shape)

    # Running

    def bound(self, sizes: Mapping[str, int]) -> Self:
        """The op with numbers for the dims in its attributes."""
        if not self.symbols:
            return self
        return self.with_attributes(**{k: _bind(v, sizes) for k, v in self.attributes.items()})

    def run(self, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        """Compute the outputs. Ops that need more than their inputs override this."""
        if not hasattr(self, "kernel"):
            raise NotFoundError(
                f"{self.type} has no kernel for {(*self.inputs, *self.outputs)[0].dtype} on the "
                f"{run.place.kind}; give its class a method kernel(self, xp, *arrays), or add one "
                "with og.register_kernel"
            )
        return self.run_kernel(type(self).kernel, run, arrays)

    def run_kernel(self, kernel: Kernel, run: Run, arrays: Sequence[Array]) -> Sequence[Array]:
        op, arrays = self.bound(run.sizes), [widened(array) for array in arrays]
        if is_ours(kernel):
            result = kernel(op, run.xp, *self.arguments(arrays))
            results = list(result) if self.gives_tuple else [result]
        else:
            results = list(run_guarded(op, kernel, run, arrays))
        for position, x in enumerate(self.outputs[: len(results)]):
            if is_half(x.dtype):  # Kernels compute in float32.
                results[position] = converted(run.xp.asarray(results[position]), x.dtype)
        return results

    # Differentiating

    def for_computing(self, values: Sequence[Any]) -> list[Any]:
        """`values`, with halves as float32 if the op's decomposition or rule would round them."""
        if self.only_moves or self.is_product:
            return list(values)
        cast = op_function_named("cast")
        return [x if x is None or not is_half(x.dtype) else cast(x, FLOAT32) for x in values]

    def backward(
        self, cotangents: Sequence[Variable | None], wanted: Sequence[bool]
    ) -> Sequence[Variable | None]:
        """A gradient or None for each of `inputs`. Those that are not `wanted` may be left out."""
        if not hasattr(self, "grad"):
            raise GradientError(
                f"{self.type} has no gradient rule; give its class a grad method, "
                "or cut the path with og.stop_gradient"
            )
        arguments = self.arguments(self.for_computing(self.inputs))
        g = self.result(self.for_computing(cotangents))
        found = self.grad(g, self.result(self.for_computing(self.outputs)), *arguments)
        gradients = list(found) if isinstance(found, (tuple, Sequence, Iterator)) else [found]
        if len(gradients) != len(arguments):
            raise GradientError(
                f"{self.type} has {len(arguments)} inputs, "
                f"but its rule gave {len(gradients)} gradients"
            )
        return [g for position, g in enumerate(gradients) if position not in self.absent]


# What an attribute would hide: the base's own members, and the methods that subclasses define.
_RESERVED = frozenset(dir(OperatorWithKernel)).union(
    ("type", "body", "decompose", "infer", "kernel", "grad", "lower", "test_form")
)


def communicates(op: OperatorWithKernel) -> bool:
    """Whether the op, or one that it runs, is a collective."""
    return any(x.communicates for x in all_ops([op]))


def is_ours(kernel: Kernel | None) -> bool:
    return getattr(kernel, "__module__", "").startswith(OUR_MODULES)


def _plain(value: Any) -> Any:
    """An attribute in the one form that is compared and saved."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_plain, value))
    if isinstance(value, np.ndarray) and value.flags.writeable:  # Its owner may yet change it.
        value = value.copy()
        value.flags.writeable = False
    return value.item() if isinstance(value, np.generic) else value


def _dims_in(value: object) -> Iterator[Dim]:
    if isinstance(value, Dim):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _dims_in(item)


def _bind(value: object, sizes: Mapping[str, int]) -> object:
    if isinstance(value, tuple):
        return tuple(_bind(item, sizes) for item in value)
    return dims.evaluate(value, sizes) if isinstance(value, Dim) else value
