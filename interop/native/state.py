"""An exported model's state: its first file, and what its runtime knows of such files."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ...executor.arena import aligned
from ...framework import State
from ...framework.io.archive import STEP_KEY, check_names, dtype_code
from ...framework.runtime.scope import Scope
from .runtime.messages import DIGITS
from .runtime.state_file import HEADER_START
from .runtime.tables import Tensor


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


class States:
    def __init__(self, states: Sequence[State]) -> None:
        self.states = sorted(states, key=lambda x: -x.dtype.itemsize)  # All stay aligned in a file.
        sizes = [x.type.count_bytes({}) for x in self.states]
        *offsets, self.total_bytes = itertools.accumulate(map(aligned, sizes), initial=0)
        self.tensors = [
            Tensor(
                _json(x.name) + b":{",
                b'"dtype":' + _json(dtype_code(x.dtype)),
                b'"shape":' + _json(x.shape),
                repr(x).encode(),
                offset,
                size,
            )
            for x, offset, size in zip(self.states, offsets, sizes, strict=True)
        ]

    def header(self) -> bytes:
        """What follows the step in a saved file's header."""
        ranges = itertools.pairwise(itertools.accumulate((x.size for x in self.tensors), initial=0))
        entries = (
            b',%b%b,%b,"data_offsets":%b}' % (x.key, x.dtype, x.shape, _json(offsets))
            for x, offsets in zip(self.tensors, ranges, strict=True)
        )
        text = b'"}' + b"".join(entries) + b"}"
        return text + b" " * (-(len(HEADER_START) + DIGITS + len(text)) % 8)

    def write(self, path: Path, scope: Scope) -> None:
        check_names(path, (x.name for x in self.states))
        arrays = {x.name: np.asarray(scope.read(x), order="C") for x in self.states}
        save_file(arrays, path, {STEP_KEY: str(scope.step)})
