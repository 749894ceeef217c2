"""A model as a program: its inputs, outputs, weights and names."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx

from .... import ops
from ....framework import Block, Parameter, Program, State, Variable
from ....framework.context import building_with, current_block
from ....framework.declare import create_global_var, create_parameter
from ....framework.errors import DTypeError, Error, FileError, Location
from ....framework.io.stored import Aside, StoredArray
from ....framework.program import program_guard
from ....framework.types.dims import Size
from ....framework.types.dtypes import INT8, UINT8, Array
from ....ops.linalg.narrow import UnpackNibbles
from ....ops.tensor.checks import check
from . import schemas
from .forks import Attempt, best_of
from .graph import NONSENSE, Graph, cause
from .inputs import declare_input, has_open_shape, inputs_with_defaults, lists_all_weights
from .known_values import KnownValues, as_array
from .reading import FOUR_BITS, TensorReader, dtype_of
from .source import Source
from .stacks import only_tensors
from .weights import Roles

_MAX_CONSTANT_BYTES = 1 << 20  # A larger tensor is state, since a saved graph holds 2 GiB at most.
_PINNED = (
    "the input {!r} can only have its default, since the import needed its value; "
    "change its initializer in the model"
)


class Imported(NamedTuple):
    program: Program
    outputs: list[Variable]
    pinned: set[str]  # the inputs whose given values the program is built for
    guessed: bool  # whether it chose between the ranks of an If without knowing the condition


def import_model(
    proto: onnx.ModelProto, source: Source | None = None, given: Mapping[str, Array] | None = None
) -> Imported:
    """The program of a model, which was read from `source`.

    `given` has values for inputs. One is used only if a shape, an axis or the like depends on it.
    """

    def build(attempt: Attempt, pins_defaults: bool) -> Imported:
        with program_guard(Program()):
            return Model(proto, source, attempt, pins_defaults).build(given or {})

    try:
        if inputs_with_defaults(proto) and not lists_all_weights(proto):
            with suppress(FileError):  # It may need the value of a default, such as an axis.
                return best_of(partial(build, pins_defaults=False))
        return best_of(partial(build, pins_defaults=True))
    except (Error, *NONSENSE) as error:
        what = source.path if source else "the ONNX model"
        raise FileError(f"cannot load {what}: {cause(error)}") from error


class Model:
    """What all graphs of one model share.

    With `pins_defaults`, converters see the defaults of inputs as constants. An input whose
    default they looked at then takes no other value.
    """

    def __init__(
        self, proto: onnx.ModelProto, source: Source | None, attempt: Attempt, pins_defaults: bool
    ) -> None:
        if not proto.HasField("graph") or not proto.graph.output:
            raise FileError("it is no ONNX model, or its graph has no outputs")
        if proto.ir_version > schemas.NEWEST_IR:
            raise FileError(
                f"it has IR version {proto.ir_version}, "
                f"and the newest that can be read is {schemas.NEWEST_IR}"
            )
        self.proto = proto
        self.roles = Roles(proto)
        self.file = source.path.name if source else "model.onnx"
        self.tensors = TensorReader(source)
        self._aside = Aside()
        self.block = current_block()
        self.functions = {
            (schemas.domain_of(f.domain), f.name, f.overload): f for f in proto.functions
        }
        # The first values of state, and those of the inputs that are given.
        self.starts: dict[Variable, Array | StoredArray] = {}
        self.optional, self.pins_defaults = inputs_with_defaults(proto), pins_defaults
        self.defaults: dict[Variable, Array] = {}  # those that count as constants
        self.constants, self.settings = KnownValues(self.defaults), KnownValues(self.starts)
        self.joint_sizes: dict[Size, set[Size]] = {}  # a broadcast size, and its parts
        self.named: set[Variable] = set()  # those that have their names from the model
        self.nibbles: set[Variable] = set()  # those that have 4 bits in the model
        self.attempt = attempt
        self.assumptions: defaultdict[Block, list[Variable]] = defaultdict(list)
        self.called_bytes = self.nested_nodes = 0
        self._state: dict[Hashable, Variable] = {}  # by its place in the file

    def build(self, given: Mapping[str, Array]) -> Imported:
        proto, opsets = self.proto.graph, schemas.opsets_of(self.proto.opset_import)
        schemas.Survey(self.functions).check(proto, opsets)
        graph, initialized = Graph(self, opsets), {tensor.name for tensor in proto.initializer}
        with building_with(location=Location(self.file, 0)):
            inputs = [declare_input(info) for info in proto.input if info.name not in initialized]
            self.starts.update((x, given[x.name]) for x in inputs if x.name in given)
            self.named.update(inputs)
            graph.values.update((x.name, x) for x in inputs)
            outputs = only_tensors(graph.walk(proto))
            self._pin_defaults(graph)
            outputs = self._named_outputs(only_tensors(graph.checked(outputs)))
        for info, x in zip(proto.output, outputs, strict=True):
            _check_output(info, x)
            if (tensor := info.type.tensor_type).HasField("shape"):
                self.attempt.misfit += abs(len(tensor.shape.dim) - x.ndim)
        self.block.outputs = list(dict.fromkeys(outputs))
        self.block.keep_only(outputs)
        for x in self.settings.used:
            if isinstance(x, Parameter):
                x.trainable = False
        pinned = {x.name for x in inputs if x in self.settings.used}
        return Imported(self.block.program, outputs, pinned, bool(self.attempt.forks))

    def _pin_defaults(self, graph: Graph) -> None:
        """Refuse another value for an input whose default the program is built for."""
        used, tests = self.constants.used | self.settings.used, []
        for x in self.starts:
            if x in used and x.name in self.optional and graph.values[x.name] is x:
                value = as_array(self.starts[x], x)
                fed, fixed = ops.reshape(x, value.shape), ops.constant(value)
                same = ops.all(ops.where(fixed == fixed, fed == fixed, fed != fed))
                tests.append(check(same, same, _PINNED.format(x.name)))
        if tests:
            self.assumptions[self.block].append(ops.all(ops.stack(tests)))

    def _named_outputs(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Those that got a check of an assumption give it their names."""
        names = [info.name for info in self.proto.graph.output]
        found = dict(zip(names, outputs, strict=True))
        found = {
            name: x if x in self.named else self.with_name(x, name) for name, x in found.items()
        }
        return [found[name] for name in names]

    def initializer(self, tensor: onnx.TensorProto, place: Hashable) -> Variable:
        if (key := (place, tensor.name)) in self._state:
            return self._state[key]
        if tensor.data_type in FOUR_BITS and self.roles.are_codes(tensor.name):
            return self._unpacked(tensor, place)
        array = self.tensors.read(tensor)
        if place or tensor.name not in self.optional:
            return self.stored(tensor.name, array, place)
        return self._optional_input(self.optional[tensor.name], array)

    def _unpacked(self, tensor: onnx.TensorProto, place: Hashable) -> Variable:
        """A tensor of 4 bits as one of 8, which is stored in pairs."""
        pairs, shape = self.tensors.read(tensor, in_pairs=True), tuple(tensor.dims)
        if shape and not shape[-1] % 2:
            pairs = pairs.reshape(*shape[:-1], shape[-1] // 2)
        codes = UnpackNibbles()(self.stored(f"{tensor.name}.codes", pairs, place))
        codes = ops.identity(ops.reshape(ops.flatten(codes)[: math.prod(shape)], shape))
        self.nibbles.add(codes)
        return codes

    def _optional_input(self, info: onnx.ValueInfoProto, default: Array) -> Variable:
        """With a fixed shape it is state, so runs that do not feed it share the work on it."""
        is_state = self._is_state(info.name, default)
        if has_open_shape(info) and not (is_state and info.name in self.roles.in_layers):
            self._vacated(info.name)
            x, is_state, first = declare_input(info, default), False, default
            self.named.add(x)
        else:
            x, first = self._new_state(info.name, default)
            x.feedable = True
        if self.pins_defaults and not is_state:
            self.defaults[x] = default
        if self.pins_defaults or is_state:
            self.starts[x] = first
        return x

    def stored(self, name: str, array: Array, place: Hashable = ()) -> Variable:
        """The variable for an initializer or a `Constant` node, the same each time it is built."""
        if (key := (place, name)) in self._state:
            return self._state[key]
        if not self._is_state(name, array):
            return ops.constant(array)
        x, first = self._new_state(name, array)
        self._state[key], self.starts[x] = x, first
        return x

    def _is_state(self, name: str, array: Array) -> bool:
        is_large = array.nbytes > _MAX_CONSTANT_BYTES
        # Zero points stay constants: a vector, or one number throughout.
        if array.dtype in (INT8, UINT8) and array.ndim > 1 and array.size and np.ptp(array):
            is_large |= self.roles.are_codes(name.removesuffix(".codes"))
        return is_large or name in self.roles.statistics or self.roles.is_weight(name, array)

    def _new_state(self, name: str, array: Array) -> tuple[State, Array | StoredArray]:
        """It, and its first value. The model's own file will not do to keep that in, since people
        export over it while they use the program.
        """
        stored = self._aside.put(array)
        value = 0 if stored else array
        if self.roles.is_weight(name, array):
            x = create_parameter(array.shape, array.dtype, self._vacated(name), value)
        else:
            x = create_global_var(array.shape, value, array.dtype, self._vacated(name))
        if stored:
            x.initializer = stored
            x.program.scope.leave_in_file(x, stored)
        self.named.add(x)
        return x, stored or array

    def with_name(self, x: Variable, name: str) -> Variable:
        """`x` under its name in the model, or a copy if it has one already."""
        if x in self.named and x.name == name:
            return x
        if (holder := self.block.vars.get(name)) in self.named:  # a subgraph's weight
            self.named.discard(holder)
        x = ops.identity(x) if x in self.named or not x.op else x
        if x.name != name:
            self.block.relabel(x, self._vacated(name))
        self.named.add(x)
        return x

    def _vacated(self, name: str) -> str:
        """`name`, taken from a variable that has it only by chance, or else numbered."""
        holder = self.block.vars.get(name)
        if holder is not None and holder not in self.named:
            self.block.rename(holder, self.block.unique_name(holder.op.type if holder.op else name))
        return self.block.free_name(name)


def _check_output(info: onnx.ValueInfoProto, x: Variable) -> None:
    """Only its dtype. Exporters often declare the shape that they saw in one run."""
    code = info.type.tensor_type.elem_type
    if code and (declared := dtype_of(code)) != x.dtype:
        raise DTypeError(f"it declares the output {info.name!r} as {declared}, but computes {x}")
