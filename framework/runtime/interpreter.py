"""Runs ops one by one, on the user's kernels or their own. It is the oracle for the compiler."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..block import Block
from ..errors import DeviceError, Error, RunError
from ..liveness import needed_ops
from ..operator import OperatorWithKernel
from ..types.dims import evaluate_shape
from ..types.dtypes import Array, ArrayModule
from ..types.shapes import TensorType
from ..variable import Variable
from .allocation import require_memory
from .job import current_job
from .kernels import user_kernel
from .place import CPUPlace, Place
from .random import mix


@dataclass(frozen=True)
class Run:
    """What ops may need beside their inputs."""

    key: int = 0  # of the seed, the counter and the enclosing loops' indices
    sizes: dict[str, int] = field(default_factory=dict)
    writes: dict[Variable, Array] = field(default_factory=dict)  # applied once all has run
    place: Place = field(default_factory=CPUPlace)
    xp: ArrayModule = np
    first_trip: int = 0  # the index from which a loop counts its trips, for their draws

    def iteration(self, index: int) -> Run:
        """The run as the body of a loop sees it. The dims that a trip binds stay its own."""
        key = mix(self.key, self.first_trip + index)
        return replace(self, key=key, sizes=dict(self.sizes), first_trip=0)

    def exchange(self, op: OperatorWithKernel, *arrays: Array) -> None:
        """Run a collective on its input and output. An executor's runs can reach other ranks."""
        if current_job().size > 1:
            raise RunError(f"{op.type} needs the other ranks, which only an Executor's run reaches")
        arrays[1][...] = arrays[0]

    def call(self, block: Block, arrays: Sequence[Array]) -> list[Array]:
        values = dict(zip(block.inputs, arrays, strict=True))
        return self.evaluate(needed_ops(block.ops, block.outputs), values, block.outputs)

    def evaluate(
        self,
        ops: Sequence[OperatorWithKernel],
        values: dict[Variable, Array],
        outputs: Sequence[Variable],
    ) -> list[Array]:
        """Run `ops` from `values`, which it uses up, dropping each value after its last use."""
        last_use: dict[Variable, OperatorWithKernel | None] = {
            x: op for op in ops for x in (*op.outputs, *op.inputs)
        }
        last_use.update(dict.fromkeys(outputs))
        for op in ops:
            before = self.sizes.get(name := op.binds or "")
            results = self.apply(op, [values[x] for x in op.inputs])
            if before is not None and before != self.sizes[name]:
                message = f"the dim {name} is {before}, and cannot become {self.sizes[name]}"
                raise RunError(message, op.location)
            values.update(zip(op.outputs, results, strict=True))
            for x in (*op.inputs, *op.outputs):
                if last_use[x] is op:
                    values.pop(x, None)
        return [values[x] for x in outputs]

    def apply(self, op: OperatorWithKernel, arrays: Sequence[Array]) -> list[Array]:
        """Run one op, and hold it to the types that it declared."""
        try:
            for requirement in op.requirements:
                requirement.check(self.sizes)
            declared = [] if op.binds else self._declared(op)
            if self.xp is np:
                require_memory(sum(type.count_bytes({}) for type in declared), "the result")
            try:
                with np.errstate(all="ignore"):
                    own = user_kernel(op, self.place.kind)
                    given = (
                        op.run_kernel(own.function, self, arrays) if own else op.run(self, arrays)
                    )
                    results = [self.xp.asarray(result) for result in given]
            except MemoryError as error:
                raise DeviceError(f"the kernel ran out of memory: {error}") from None
            found = [TensorType(result.shape, result.dtype) for result in results]
            declared = declared or self._declared(op)
            if found != declared:
                gave, expected = (", ".join(map(str, types)) for types in (found, declared))
                raise RunError(f"the kernel gave {gave}, but infer declared {expected}")
        except Error as error:
            op.blame(error)
            raise
        return results

    def _declared(self, op: OperatorWithKernel) -> list[TensorType]:
        return [TensorType(evaluate_shape(x.shape, self.sizes), x.dtype) for x in op.outputs]


def check_requirements(ops: Iterable[OperatorWithKernel], sizes: Mapping[str, int]) -> None:
    """Refuse sizes that break a condition of one of `ops`."""
    for op in ops:
        try:
            for requirement in op.requirements:
                requirement.check(sizes)
        except Error as error:
            op.blame(error)
            raise
