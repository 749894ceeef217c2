"""A test double of the CUDA driver: it compiles the same CUDA C with g++, and runs it on the host.

It is as awkward as a GPU may be. Fresh memory is full of junk, a misaligned access or an overflow
of an index traps, cuBLAS's rules for arguments hold, and launched work happens only when it is
waited for. Threads, blocks and independent calls run in ascending or in descending order.
"""

import ctypes
import functools
import importlib
import inspect
import math
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import opgraph as og
from opgraph.executor.cuda.codegen.prelude import module_text
from opgraph.executor.cuda.runtime.calls import (
    STREAMS,
    Attending,
    Clear,
    Copy,
    Gemm,
    Launch,
    Neural,
)
from opgraph.executor.distributed.ranks import ranks
from opgraph.ops.linalg.lapack import each_matrix
from opgraph.ops.neural.convolution import Conv, ConvTranspose, ConvWeight

HERE = Path(__file__).parent
FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-w",
    "-pipe",
]
TRAPS = ["-fsanitize=alignment,signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]
JUNK, FENCE = 0xFF, 256  # as a float, NaN

ACTIVATIONS = {
    "": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}

_kernels = {}  # by their texts


def _build(arguments, text=None, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory(prefix="opgraph-emulator-") as folder:
        command = ["g++", *FLAGS, *arguments, "-o", f"{folder}/library.so"]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert not done.returncode, done.stderr[:4000]
        return ctypes.CDLL(f"{folder}/library.so", mode)


@functools.cache
def _scheduler():
    run_grid = _build(["-O2", str(HERE / "emulator.cpp")], mode=ctypes.RTLD_GLOBAL).run_grid
    run_grid.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 2 + [ctypes.c_bool]
    run_grid.restype = ctypes.c_bool
    return run_grid


def _entry(text, name):
    """A function that calls the kernel with arguments from an array."""
    parameters = re.search(r"KERNEL\((.*)\) \{", text)[1].split(", ")
    passed = (f"({p.rpartition(' ')[0]})values[{at}]" for at, p in enumerate(parameters))
    return f'extern "C" void enter_{name}(const i64* values) {{ {name}({", ".join(passed)}); }}\n'


def load(texts):
    """Compile the kernels that are new, with one call of g++."""
    if new := [text for text in dict.fromkeys(texts) if text not in _kernels]:
        _scheduler()
        text, names = module_text(new)
        text += "".join(map(_entry, new, names))
        library = _build([*TRAPS, "-include", str(HERE / "emulator.h"), "-x", "c++", "-"], text)
        _kernels.update(zip(new, (library[f"enter_{name}"] for name in names), strict=True))


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _matrices(x, batch, rows, columns):
    """What cuBLAS makes of an operand, as `batch` matrices of `rows` by `columns`."""
    rows, columns = (columns, rows) if x.transposed else (rows, columns)
    assert x.leading >= max(rows, 1) and x.stride >= 0 and x.address % x.dtype.itemsize == 0
    steps = np.array([x.stride, 1, x.leading]) * x.dtype.itemsize
    size = int(steps @ [batch - 1, rows - 1, columns - 1]) + x.dtype.itemsize
    found = np.ndarray((batch, rows, columns), x.dtype, _bytes_at(x.address, size), 0, tuple(steps))
    return found.swapaxes(1, 2) if x.transposed else found


def _gemm(call):
    assert min(call.m, call.n, call.k, call.batch) > 0 and call.a.dtype == call.b.dtype
    half = call.a.dtype.itemsize == 2
    assert call.c.dtype == call.a.dtype or (half and call.c.dtype == np.float32)
    a = _matrices(call.a, call.batch, call.m, call.k).astype("float32" if half else call.a.dtype)
    b = _matrices(call.b, call.batch, call.k, call.n).astype(a.dtype)
    if call.tf32 and call.a.dtype == np.float32:
        a, b = ((x.view("uint32") & 0xFFFFE000).view("float32") for x in (a, b))
    bias = (
        call.bias
        and _bytes_at(call.bias, call.m * call.c.dtype.itemsize).view(call.c.dtype)[:, None]
    )
    with np.errstate(all="ignore"):
        _matrices(call.c, call.batch, call.m, call.n)[...] = ACTIVATIONS[call.activation](
            a @ b + bias
        )


def _neural(call):
    """cuDNN's rules for layouts, and its results, by way of opgraph's own reference kernels."""
    arrays, operation = {}, call.operation
    for x, address in zip(call.tensors, call.addresses, strict=True):
        steps = np.array(x.strides) * x.dtype.itemsize
        size = int(steps @ (np.array(x.shape) - 1)) + x.dtype.itemsize
        arrays[x.name] = np.ndarray(x.shape, x.dtype, _bytes_at(address, size), 0, tuple(steps))
        assert address % 16 == 0 and len(x.shape) >= 4 and min(x.shape) > 0
        if not isinstance(operation, Attending):
            assert np.moveaxis(arrays[x.name], 1, -1).flags.c_contiguous
        elif x.name != "log_total":
            assert x.strides[-1] == 1 and not any(steps[:-1] % 16)
    with og.program_guard(og.Program()) as program:
        given = {x.name: arrays[x.name].astype("float32") for x in call.tensors if not x.is_result}
        x = {name: og.data(name, array.shape) for name, array in given.items()}
        found = (_attention if isinstance(operation, Attending) else _convolution)(
            operation, x, arrays
        )
    results = og.Executor(compile=False).run(program, given, [*found.values()])
    with np.errstate(all="ignore"):
        for name, result in zip(found, results, strict=True):
            arrays[name][...] = result


def _convolution(operation, x, arrays):
    geometry = {name: getattr(operation, name) for name in ("stride", "padding", "dilation")}
    geometry["groups"] = arrays["image"].shape[1] // arrays["weight"].shape[1]
    if "result" not in x:
        return {"result": Conv(**geometry)(x["image"], x["weight"], None)}
    if "image" not in x:
        op = ConvTranspose(lengths=arrays["image"].shape[2:], **geometry)
        return {"image": op(x["result"], x["weight"], None)}
    op = ConvWeight(kernel_size=arrays["weight"].shape[2:], **geometry)
    return {"weight": op(x["image"], x["result"])}


def _attention(operation, x, arrays):
    inputs, options = [x["query"], x["key"], x["value"]], vars(operation)
    out = og.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    if "cotangent" not in x:
        return {"out": out, "log_total": og.sum(x["query"], -1, keepdims=True)}
    # The adjoints must be handed just what the attention gave for the same operands.
    marks = arrays["query"].astype("float32").sum(-1, keepdims=True)
    np.testing.assert_allclose(arrays["log_total"], marks, 1e-4, 1e-4)
    adjoints = og.gradients([out], inputs, [x["cotangent"]])
    return dict(zip(("for_query", "for_key", "for_value"), adjoints, strict=True))


class OnDevice:
    """What another library's array on a GPU looks like."""

    def __init__(self, array, device=0):
        self.array, self._device = array, device

    def __dlpack_device__(self):
        return 2, self._device


class LikeCupy:
    """NumPy, with only those functions and arguments that the real CuPy has."""

    def __init__(self, *path):
        self._path = path

    def _in(self, module):
        return functools.reduce(getattr, self._path, importlib.import_module(module))

    def __getattr__(self, name):
        inner = LikeCupy(*self._path, name)
        inner._in("cupy")
        return found if isinstance(found := inner._in("numpy"), type | float) else inner

    def __call__(self, *arguments, **options):
        if hasattr(real := self._in("cupy"), "nin"):  # a ufunc
            assert len(arguments) == real.nin and options.keys() <= {"dtype", "out", "casting"}
        elif inspect.isbuiltin(real):  # Cython puts the signature at the head of the docstring.
            names = re.findall(r"(\w+)(?:=[^,)]*)?[,)]", real.__doc__.splitlines()[0])
            assert len(arguments) <= len(names) and options.keys() <= set(names)
        else:
            inspect.signature(real).bind(*arguments, **options)
        return self._in("numpy")(*arguments, **options)


def like_cupyx():
    """SciPy, behind the signatures of the functions that the real `cupyx` has."""
    import cupy.cuda
    import scipy.linalg

    with mock.patch.dict(vars(cupy.cuda), cublas=None):  # which need not be installed
        import cupyx.scipy.linalg

    def solve_triangular(a, b, trans, lower, unit_diagonal):
        def solve(a, b):
            return scipy.linalg.solve_triangular(
                a, b, trans, lower, unit_diagonal, check_finite=False
            )

        return each_matrix(np, solve, a, b)

    def expm(a):
        assert a.ndim == 2
        return scipy.linalg.expm(a)

    for own in (solve_triangular, expm):
        names, real = (
            list(inspect.signature(x).parameters)
            for x in (own, getattr(cupyx.scipy.linalg, own.__name__))
        )
        assert names == real[: len(names)]
    linalg = SimpleNamespace(solve_triangular=solve_triangular, expm=expm)
    return SimpleNamespace(errstate=cupyx.errstate, scipy=SimpleNamespace(linalg=linalg))


class _LateLink:
    """Stands in for NCCL: MPI carries the arrays, and they arrive only when they are waited for."""

    def __init__(self, emulator, group):
        self._emulator, self._group = emulator, group

    def __getattr__(self, name):
        def send(x, out, *arguments):
            self._emulator.synchronize()
            link = ranks().mpi.among(self._group)
            getattr(link, name)(x, result := np.empty_like(out), *arguments)
            out.reshape(-1).view(np.uint8)[...] = JUNK
            self._emulator.arriving.append((out, result))

        return send


class Emulator:
    xp, device, capability = LikeCupy(), 0, 90

    def __init__(self, descending=False, capacity=1 << 32):
        self.descending, self.capacity = descending, capacity
        self.texts = set()  # of the kernels that it has been asked to load
        self.graphs, self.launches, self.uploads, self.downloads = [], 0, 0, 0
        self.arriving = []  # the outputs of collectives, and their values
        self._queue, self._lock = [], threading.RLock()

    load = staticmethod(load)

    def active(self):
        return self._lock

    def empty(self, shape, dtype):
        if (size := math.prod(shape) * dtype.itemsize) > self.capacity:
            raise MemoryError
        raw = np.full(size + 3 * FENCE, JUNK, np.uint8)
        start = -raw.ctypes.data % FENCE + FENCE
        return raw[start : start + size].view(dtype).reshape(shape)

    def free_bytes(self):
        return self.capacity

    def pinned(self, size):
        return self.empty((size,), np.dtype("uint8"))

    def address(self, array):
        return array.ctypes.data

    def view(self, address, shape, dtype):
        self.synchronize()  # NumPy, unlike CuPy, will not wait its turn.
        return _bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def borrow(self, value):
        array = np.asarray(value.array if isinstance(value, OnDevice) else value)
        return array if array.flags.c_contiguous and array.ctypes.data % 16 == 0 else array.copy()

    def upload(self, address, array):
        assert array.flags.c_contiguous
        self.synchronize()
        self.uploads += 1
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        assert array.flags.c_contiguous
        self.synchronize()
        self.downloads += 1
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def capture(self, nodes):
        """The calls in an order that their streams and waits allow, far from the program's."""
        queues = [
            [at for at, node in enumerate(nodes) if node.stream == stream][::-1]
            for stream in range(STREAMS)
        ]
        done = {}
        while len(done) < len(nodes):
            ready = [q for q in queues if q and all(at in done for at in nodes[q[-1]].waits)]
            at = (max(ready, key=lambda q: q[-1]) if self.descending else ready[0]).pop()
            done[at] = nodes[at].call
        self.texts.update(call.text for call in done.values() if isinstance(call, Launch))
        self.graphs.append(nodes)
        return list(done.values())

    def launch(self, graph):
        self.launches += 1
        self._queue += graph

    def synchronize(self):
        queue, self._queue = self._queue, []
        for call in queue:
            match call:
                case Launch():
                    self.run_kernel(call)
                case Gemm():
                    _gemm(call)
                case Neural():
                    _neural(call)
                case Copy():
                    ctypes.memmove(call.target, call.source, call.size)
                case Clear():
                    ctypes.memset(call.target, 0, call.size)

    def nccl(self, group, rank, from_first):
        return _LateLink(self, group)

    def finish_collectives(self):
        self.synchronize()
        while self.arriving:
            out, result = self.arriving.pop()
            out[...] = result

    def run_kernel(self, call):
        assert 0 < call.blocks < 2**31 and call.threads % 32 == 0 and call.threads <= 1024
        values = np.array(call.arguments, np.int64)
        kernel = _kernels[call.text]
        met = _scheduler()(kernel, values.ctypes.data, call.blocks, call.threads, self.descending)
        assert met, f"threads wait at a barrier that others never reach, in\n{call.text}"
