"""Exports a program, links it as a shared library, and calls it as a C program would."""

import ctypes
import io
import subprocess
from pathlib import Path

import numpy as np

from opgraph.executor.feeds import bind_dims, checked_feeds
from opgraph.framework.types.dims import evaluate_shape
from opgraph.interop.native.exporter import write_export

WORD = ctypes.c_int64
ARM = "aarch64-linux-gnu"


class Refused(Exception):
    """Its arguments are the code and the message."""


def compiler(target):
    return f"{target}-gcc" if target else "cc"


def built_caller(folder, target=None):
    source = Path(__file__).with_name("caller.c")
    subprocess.run([compiler(target), source, "-ldl", "-o", folder / "caller"], check=True)
    return folder / "caller"


class Exported:
    def __init__(self, program, path, fetches=None, train=False, target=None, cpu="native"):
        self._program, self.path, self.state = program, path, f"{path}.safetensors"
        self.interface = write_export(program, path, fetches, train, target, cpu)
        link = [compiler(target), "-shared", "-o", f"{path}.so", f"{path}.o", "-lm", "-lpthread"]
        subprocess.run(link, check=True)

    def call(self, name, *words, result=ctypes.c_int):
        function = getattr(ctypes.CDLL(f"{self.path}.so"), f"{self.interface.name}_{name}")
        function.restype = result
        return function(*(WORD(x) if isinstance(x, int) else x for x in words))

    def open(self, state=None, threads=2):
        return Handle(self, state or self.state, threads)

    def arguments(self, feed):
        """The dims' sizes, the inputs, and for each fetch its array, or its address and shape."""
        arrays, interface = checked_feeds(self._program, feed), self.interface
        sizes, named = bind_dims(arrays), {x.name: array for x, array in arrays.items()}
        results = [
            [np.zeros((), "int64"), np.zeros(x.ndim, "int64")]
            if interface.is_late(x)
            else [np.empty(evaluate_shape(x.shape, sizes), x.dtype)]
            for x in interface.fetches
        ]
        inputs = [np.asarray(named[x.name], order="C") for x in interface.inputs]
        return [sizes[name] for name in interface.dims], inputs, results

    def run_by(self, caller, feed):
        """One run in a process of its own. `caller` is the command for a build of caller.c."""
        dims, inputs, results = self.arguments(feed)
        arrays, words, memory = [*inputs, *(x for own in results for x in own)], [], b""
        late = {
            id(own[0]): x for x, own in zip(self.interface.fetches, results, strict=True) if own[1:]
        }
        for array in arrays:
            x = late.get(id(array))
            words.append(
                f"a{len(memory)}" if x is None else f"l{len(memory)},{x.dtype.itemsize},{x.ndim}"
            )
            memory += array.tobytes() + bytes(-array.nbytes % 8)
        (path := Path(f"{self.path}.memory")).write_bytes(memory)
        files = f"{self.path}.so", self.interface.name, self.state, path
        done = subprocess.run(
            [*caller, *files, *(f"n{x}" for x in dims), *words], capture_output=True
        )
        if done.returncode:
            raise Refused(done.returncode, done.stderr.decode())
        printed = io.BytesIO(done.stdout)
        found = {
            id(x): _array(printed.read(x.nbytes + -x.nbytes % 8)[: x.nbytes], x.shape, x.dtype)
            for x in arrays
        }
        results = [[found[id(x)] for x in own] for own in results]
        return self.fetched(results, lambda address, size: printed.read(size))

    def fetched(self, results, read):
        def lent(address, shape, dtype):
            return _array(read(int(address), int(np.prod(shape)) * dtype.itemsize), shape, dtype)

        pairs = zip(self.interface.fetches, results, strict=True)
        return [lent(*own, x.dtype) if own[1:] else own[0] for x, own in pairs]


def _array(content, shape, dtype):
    return np.frombuffer(content, dtype).reshape(shape)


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
        dims, inputs, results = self._exported.arguments(feed)
        self.call(*dims, *(x.ctypes.data for x in (*inputs, *(y for own in results for y in own))))
        return self._exported.fetched(results, ctypes.string_at)
