"""opgraph as an ONNX back end: `prepare(model).run(inputs)`, on the compiled executor."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from ..executor.executor import Executor
from ..executor.feeds import checked_feeds
from ..framework import Program
from ..framework.errors import ArgumentError, DeviceError, Error, FeedError, ShapeError
from ..framework.program import program_guard
from ..framework.runtime.place import CPUPlace, CUDAPlace
from ..framework.types.dtypes import Array
from .onnx.importer.inputs import declare_input, inputs_with_defaults
from .onnx.importer.model import Imported, import_model
from .onnx.importer.node import ValueNeeded, root_of
from .onnx.importer.schemas import NEWEST_IR, NEWEST_OPSET

__all__ = ["Backend", "prepare", "run_model", "run_node", "supports_device"]

_MOST_PINNED = 64  # elements of an input that may decide a shape
_MOST_PROGRAMS = 8  # for one model


class _Prepared(base.BackendRep):
    """One program for all inputs if there is one, or else one for each value of those it needs."""

    def __init__(self, model: onnx.ModelProto, executor: Executor) -> None:
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [x for x in model.graph.input if x.name not in stored]
        self._names = [x.name for x in inputs]
        self._optional = inputs_with_defaults(model).keys()
        self._results = base.namedtupledict("Outputs", [x.name for x in model.graph.output])
        self._executor = executor
        self._programs: deque[tuple[dict[str, Array], Imported]] = deque(maxlen=_MOST_PROGRAMS)
        self._model = onnx.ModelProto()
        try:
            imported = import_model(model)
        except Error as error:
            # Only these may come of not knowing an input's value.
            if not isinstance(root_of(error), (ValueNeeded, ShapeError)):
                raise
        else:
            if not imported.guessed:
                self._programs.append(({}, imported))
                return
        self._model.CopyFrom(model)
        with program_guard(Program()) as self._declarations:
            for info in inputs:
                declare_input(info)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """The outputs, by position or name, for a list of the inputs or a dict of them by name."""
        _refuse_options(kwargs)
        feed = _named(inputs, self._names, self._optional)
        program, outputs, *_ = self._program_for(feed)
        return self._results(*self._executor.run(program, feed, outputs))

    def _program_for(self, feed: Mapping[str, Any]) -> Imported:
        for values, imported in list(self._programs):
            if all(np.array_equal(feed[name], value) for name, value in values.items()):
                return imported
        arrays = checked_feeds(self._declarations, {name: feed[name] for name in self._names})
        given = {x.name: array.copy() for x, array in arrays.items() if _may_pin(array)}
        imported = import_model(self._model, given=given)
        self._programs.appendleft(({name: given[name] for name in imported.pinned}, imported))
        return imported


def _may_pin(array: Array) -> bool:
    return array.ndim <= 1 and array.size <= _MOST_PINNED


def _named(inputs: Any, names: Sequence[str], optional: Set[str] = frozenset()) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        if inputs.keys() - optional != set(names):
            raise FeedError(f"the model takes the inputs {names}, not {list(inputs)}")
        return dict(inputs)
    values = inputs if isinstance(inputs, (list, tuple)) else [inputs]
    if len(values) != len(names):
        raise FeedError(f"the model takes the inputs {names}, but got {len(values)} values")
    return dict(zip(names, values, strict=True))


def _refuse_options(options: Mapping[str, Any]) -> None:
    """ONNX's test runner passes a case's tolerances on to the back end."""
    if unknown := sorted(options.keys() - {"rtol", "atol"}):
        raise ArgumentError(f"the ONNX back end has no option {', '.join(unknown)}")


def _executor_on(device: str) -> Executor:
    kind, _, number = str(device).partition(":")
    if kind not in ("CPU", "CUDA") or not (number or "0").isdecimal():
        raise DeviceError(f"the device must be 'CPU', 'CUDA' or like 'CUDA:1', not {device!r}")
    return Executor(CPUPlace() if kind == "CPU" else CUDAPlace(int(number or 0)))


class Backend(base.Backend):
    """What `onnx.backend.test.BackendTest` drives. Whatever it cannot run raises an `og.Error`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """Import `model`. The first `run` of the result compiles it."""
        _refuse_options(kwargs)
        if not isinstance(model, onnx.ModelProto):
            raise ArgumentError(f"prepare takes what onnx.load gives, not {type(model).__name__}")
        return _Prepared(model, _executor_on(device))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        feed = {name: np.asarray(value) for name, value in _named(inputs, names).items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = kwargs.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(node.domain, opset)],
            ir_version=NEWEST_IR,
        )
        return cls.run_model(model, feed, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _executor_on(device)
        except Error:
            return False
        return True


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
