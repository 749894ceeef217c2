"""Exports a program, links it as a shared library, and calls it as a C program would."""

import ctypes
import subprocess

import numpy as np

from opgraph.executor.plan import Plan
from opgraph.framework.types.dims import evaluate_shape
from opgraph.interop.native.exporter import write_export

WORD = ctypes.c_int64


class Refused(Exception):
    """Its arguments are the code and the message."""


class Exported:
    def __init__(self, program, path, fetches=None, train=False, cpu="native"):
        self.interface = write_export(program, path, fetches, train, None, cpu)
        self.state = f"{path}.safetensors"
        link = ["cc", "-shared", "-o", f"{path}.so", f"{path}.o", "-lm", "-lpthread"]
        subprocess.run(link, check=True)
        self._library = ctypes.CDLL(f"{path}.so")

    def call(self, name, *words, result=ctypes.c_int):
        function = getattr(self._library, f"{self.interface.name}_{name}")
        function.restype = result
        return function(*(WORD(x) if isinstance(x, int) else x for x in words))

    def open(self, state=None, threads=2):
        return Handle(self, state or self.state, threads)


class Handle:
    def __init__(self, exported, state, threads):
        self._exported, self._model = exported, WORD()
        self._check(exported.call("open", ctypes.byref(self._model), str(state).encode(), threads))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._exported.call("close", self._model, result=None)

    def _check(self, code):
        if code:
            text = self._exported.call("error", self._model, result=ctypes.c_char_p)
            raise Refused(code, text.decode())

    def save(self, path):
        self._check(self._exported.call("save", self._model, str(path).encode()))

    def call(self, *words):
        self._check(self._exported.call("run", self._model, *words))

    def run(self, feed):
        interface = self._exported.interface
        program = (*interface.inputs, *interface.fetches)[0].program
        plan = Plan(program, [])
        plan.inputs, plan.symbols = [], set()
        arrays, sizes = plan.bind(feed)
        inputs = [np.asarray(arrays[x], order="C") for x in interface.inputs]
        results = [
            [np.zeros((), "int64"), np.zeros(x.ndim, "int64")]
            if interface.is_late(x)
            else [np.empty(evaluate_shape(x.shape, sizes), x.dtype)]
            for x in interface.fetches
        ]
        addresses = [x.ctypes.data for x in (*inputs, *(y for own in results for y in own))]
        self.call(*map(sizes.get, interface.dims), *addresses)
        return [
            own[0] if len(own) == 1 else _lent(*own, x.dtype)
            for x, own in zip(interface.fetches, results, strict=True)
        ]


def _lent(address, shape, dtype):
    content = ctypes.string_at(int(address), int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(content, dtype).reshape(shape)
