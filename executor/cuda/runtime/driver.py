"""Every call to CuPy, NVRTC, cuBLAS and NCCL. The rest knows only addresses and calls.

All work goes to CuPy's current stream, and a run waits for it before it returns. So arrays that
callers lend or get, and CuPy's memory pool, need no ordering beyond that stream's own.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypeAlias

import numpy as np

from ....framework.errors import DeviceError
from ....framework.runtime.job import current_job
from ....framework.types.dtypes import UINT8, Array, DType
from ...cache import DiskCache, cache_folder
from ..codegen.prelude import module_text
from .calls import STREAMS, Call, Clear, Copy, Gemm, Launch, Node

DeviceArray: TypeAlias = Any  # a cupy.ndarray

INSTALL = 'run pip install ".[cuda]" in the folder of opgraph\'s source'
# Contracted multiplications would let one value differ between two kernels that compute it.
NVRTC_OPTIONS = (
    "--std=c++17",
    "--disable-warnings",
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
)
ALIGNMENT = 16  # what a kernel's widest access needs
CUBLAS_WORKSPACE = 32 << 20  # what cuBLAS asks for on Hopper

# From cublas_api.h, library_types.h and driver_types.h.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
GEMM_DEFAULT = -1
DISALLOW_REDUCED_PRECISION_REDUCTION = 16
ERROR_NO_DEVICE = 100
NCCL_UNIQUE_ID_BYTES = 128  # from nccl.h

_SHAPE = [c_void_p, c_int, c_int, c_int64, c_int64, c_int64]  # handle, transa, transb, m, n, k
_MATRIX = [c_void_p, c_int, c_int64]  # address, type, leading dimension
_BATCH = [*_MATRIX, c_int64]  # and stride
CUBLAS_SIGNATURES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasGemmEx_64": [*_SHAPE, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx_64": [
        *(*_SHAPE, c_void_p, *_BATCH * 2, c_void_p, *_BATCH),
        *(c_int64, c_int, c_int),
    ],
}


def import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        cause = str(error).strip().splitlines()[0]
        raise DeviceError(f"CUDAPlace needs CuPy ({cause}); {INSTALL}") from error


def load_library(name: str) -> str:
    """The path of one of NVIDIA's libraries, found and loaded as CuPy does it."""
    pathfinder = importlib.import_module("cuda.pathfinder")
    try:
        return pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(f"CUDAPlace needs NVIDIA's library {name}; {INSTALL}") from error


def compile_ptx(text: str, architecture: str) -> str:
    import_cupy()
    load_library("nvrtc")
    return compile_module(text, architecture, ptx=True).decode()


def compile_module(text: str, architecture: str, ptx: bool = False) -> bytes:
    """A cubin or PTX. It needs no GPU. CuPy's own functions would flush subnormals to zero."""
    nvrtc = import_cupy().cuda.nvrtc
    program = nvrtc.createProgram(text, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, (f"--gpu-architecture={architecture}", *NVRTC_OPTIONS))
        return nvrtc.getPTX(program) if ptx else nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC cannot compile for {architecture}: {error}\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def open_cublas() -> ctypes.CDLL:
    library = ctypes.CDLL(load_library("cublas"))
    for name, types in CUBLAS_SIGNATURES.items():
        getattr(library, name).argtypes = types
    library.cublasGetStatusString.restype = ctypes.c_char_p
    return library


@functools.cache
def open_driver(device: int) -> Driver:
    cupy = import_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != ERROR_NO_DEVICE:
            raise DeviceError(
                f"CUDAPlace needs NVIDIA's driver, version 580 or newer ({error}); "
                "install or update it, or use CPUPlace()"
            ) from error
        count = 0
    if not 0 <= device < count:
        raise DeviceError(
            f"there is no GPU number {device}: this process sees {count}, numbered from 0; "
            "check CUDA_VISIBLE_DEVICES, or use CPUPlace()"
        )
    load_library("nvrtc")
    if (own := device or current_job().local_rank % count) != device:  # 0 means the rank's own.
        return open_driver(own)
    return Driver(cupy, device)


class Driver:
    """One GPU. All methods must be called while it is `active`."""

    def __init__(self, cupy: Any, device: int) -> None:
        self.xp, self.device = cupy, device
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        self._lock = threading.RLock()
        self._kernels: dict[str, Any] = {}
        self._nccl: Nccl | None = None
        self._cache = DiskCache(cache_folder())
        with self.active():
            self._architecture = f"sm_{self._cuda.Device(device).compute_capability}"
            # These only ever capture.
            self._streams = [self._cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._workspace = self.empty((CUBLAS_WORKSPACE,), UINT8)
            self._library, self._handle = open_cublas(), c_void_p()
            self._cublas("cublasCreate_v2", ctypes.byref(self._handle))
            self._cublas("cublasSetMathMode", self._handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
            # In this order, since setting the stream resets the workspace.
            self._cublas("cublasSetStream_v2", self._handle, self._streams[0].ptr)
            address = self.address(self._workspace)
            self._cublas("cublasSetWorkspace_v2", self._handle, address, CUBLAS_WORKSPACE)

    @contextmanager
    def active(self) -> Iterator[None]:
        """One thread at a time, with this GPU as the current one."""
        try:
            with self._lock, self._cuda.Device(self.device):
                yield
        except self._cuda.memory.OutOfMemoryError as error:
            raise DeviceError(f"GPU {self.device}: {error} Use a smaller batch.") from error
        except (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
            raise DeviceError(f"GPU {self.device} failed: {error}") from error

    # Memory

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """Raises MemoryError if there is no room."""
        return self.xp.empty(shape, dtype)

    def free_bytes(self) -> int:
        return self._runtime.memGetInfo()[0]

    def pinned(self, size: int) -> Array:
        return np.frombuffer(self._cuda.alloc_pinned_memory(size), UINT8, size)

    def address(self, array: DeviceArray) -> int:
        return array.data.ptr

    def view(self, address: int, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """An array on memory that something else keeps alive."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return self.empty(shape, dtype)
        memory = self._cuda.UnownedMemory(address, size, None, self.device)
        return self.xp.ndarray(shape, dtype, self._cuda.MemoryPointer(memory, 0))

    def borrow(self, value: Any) -> DeviceArray:
        """An array from DLPack, copied on the device only if kernels cannot read it as it lies."""
        array = value if isinstance(value, self.xp.ndarray) else self.xp.from_dlpack(value)
        usable = array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0
        return array if usable else array.copy(order="C")

    def upload(self, address: int, array: Array) -> None:
        """`array` is contiguous."""
        self._transfer(address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int) -> None:
        self._transfer(array.ctypes.data, address, array.nbytes)

    def _transfer(self, target: int, source: int, size: int) -> None:
        if size:
            stream = self._cuda.get_current_stream()
            self._runtime.memcpyAsync(target, source, size, self._runtime.memcpyDefault, stream.ptr)
            stream.synchronize()

    # Work

    def load(self, texts: Iterable[str]) -> None:
        """Compile the kernels that are new, as one module."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._kernels]:
            text, names = module_text(new)
            parts = (text, self._architecture, NVRTC_OPTIONS, self._cuda.nvrtc.getVersion())
            key = hashlib.sha256(repr(parts).encode()).hexdigest()
            if (cubin := self._cache.get(key)) is None:
                self._cache.put(key, cubin := compile_module(text, self._architecture))
            module = self._cuda.Module()
            module.load(cubin)
            self._kernels.update(zip(new, map(module.get_function, names), strict=True))

    def capture(self, nodes: Sequence[Node]) -> Any:
        """A CUDA graph. Its kernels must have been loaded."""
        origin = self._streams[0]
        origin.begin_capture()
        try:
            self._issue_all(nodes)
        except BaseException:
            with suppress(self._runtime.CUDARuntimeError):
                origin.end_capture()
            raise
        return origin.end_capture()

    def _issue_all(self, nodes: Sequence[Node]) -> None:
        """Other streams join the capture by waiting for an event of it, and must be waited for."""

        def mark(stream: Any) -> Any:
            return stream.record(self._cuda.Event(disable_timing=True))

        origin, awaited = self._streams[0], {number for node in nodes for number in node.waits}
        others = [self._streams[number] for number in {node.stream for node in nodes} - {0}]
        events = {-1: mark(origin)}
        for stream in others:
            stream.wait_event(events[-1])
        for number, node in enumerate(nodes):
            stream = self._streams[node.stream]
            for earlier in node.waits:
                stream.wait_event(events[earlier])
            self._issue(node.call, stream)
            if number in awaited:
                events[number] = mark(stream)
        for stream in others:
            origin.wait_event(mark(stream))

    def _issue(self, call: Call, stream: Any) -> None:
        match call:
            case Launch():
                arguments = tuple(map(np.int64, call.arguments))
                self._kernels[call.text]((call.blocks,), (call.threads,), arguments, stream=stream)
            case Copy():
                kind = self._runtime.memcpyDefault
                self._runtime.memcpyAsync(call.target, call.source, call.size, kind, stream.ptr)
            case Clear():
                self._runtime.memsetAsync(call.target, 0, call.size, stream.ptr)
            case Gemm():
                self._gemm(call)

    def _gemm(self, call: Gemm) -> None:
        """On stream 0. cuBLAS reads alpha and beta during the call, in the type of the sum."""
        double, batched = call.c.dtype.name == "float64", call.batch > 1
        tf32 = call.tf32 and call.a.dtype.name == "float32"
        compute = COMPUTE_64F if double else COMPUTE_32F_FAST_TF32 if tf32 else COMPUTE_32F
        alpha, beta = map(ctypes.c_double if double else ctypes.c_float, (1, 0))
        a, b, c = (
            (x.address, DATA_TYPES[x.dtype.name], x.leading, *[x.stride] * batched)
            for x in (call.a, call.b, call.c)
        )
        self._cublas(
            "cublasGemmStridedBatchedEx_64" if batched else "cublasGemmEx_64",
            *(self._handle, int(call.a.transposed), int(call.b.transposed), call.m, call.n, call.k),
            *(ctypes.byref(alpha), *a, *b, ctypes.byref(beta), *c),
            *(*[call.batch] * batched, compute, GEMM_DEFAULT),
        )

    def _cublas(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            cause = self._library.cublasGetStatusString(status).decode()
            raise DeviceError(f"{name} failed on GPU {self.device}: {cause}")

    def launch(self, graph: Any) -> None:
        graph.launch()

    def synchronize(self) -> None:
        self.finish_collectives()
        self._cuda.get_current_stream().synchronize()

    # Collectives

    def nccl(self, rank: int, size: int, from_first: Callable[[Array], Array]) -> Nccl:
        """The link to the other ranks' GPUs. All make their first call together."""
        self._nccl = self._nccl or Nccl(self.xp, rank, size, from_first)
        return self._nccl

    def finish_collectives(self) -> None:
        """Make later work wait for them."""
        if self._nccl:
            self._cuda.get_current_stream().wait_event(self._nccl.stream.record())


class Nccl:
    """What `Mpi` does, for arrays on a GPU. Each call is only started, on a stream of its own."""

    def __init__(
        self, cupy: Any, rank: int, size: int, from_first: Callable[[Array], Array]
    ) -> None:
        self._cuda, self._nccl = cupy.cuda, importlib.import_module("cupy.cuda.nccl")
        if not self._nccl.available:
            raise DeviceError(f"ranks on GPUs need NVIDIA's library NCCL; {INSTALL}")
        self.stream = self._cuda.Stream(non_blocking=True)
        key = bytes(NCCL_UNIQUE_ID_BYTES) if rank else self._nccl.get_unique_id()
        key = from_first(np.frombuffer(key, UINT8)).tobytes()
        try:
            self._link = self._nccl.NcclCommunicator(size, key, rank)
        except self._nccl.NcclError as error:
            raise DeviceError(
                f"NCCL cannot join the {size} ranks, each of which needs a GPU of its own: {error}"
            ) from error

    def _begin(self) -> int:
        self.stream.wait_event(self._cuda.get_current_stream().record())
        return self.stream.ptr

    def _sum_of(self, x: DeviceArray) -> tuple[int, int]:
        return getattr(self._nccl, f"NCCL_{x.dtype.name.upper()}"), self._nccl.NCCL_SUM

    def all_reduce(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int]) -> None:
        self._link.allReduce(x.data.ptr, out.data.ptr, x.size, *self._sum_of(x), self._begin())

    def reduce_scatter(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int]) -> None:
        ends = x.data.ptr, out.data.ptr
        self._link.reduceScatter(*ends, out.size, *self._sum_of(x), self._begin())

    def broadcast(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int], src: int) -> None:
        ends = x.data.ptr, out.data.ptr
        self._link.broadcast(*ends, x.nbytes, self._nccl.NCCL_UINT8, src, self._begin())

    def all_gather(self, x: DeviceArray, out: DeviceArray, counts: Sequence[int]) -> None:
        """NCCL gathers only equal parts. Others are a group of broadcasts."""
        source, target, stream = x.data.ptr, out.data.ptr, self._begin()
        if len(set(counts)) == 1:
            return self._link.allGather(source, target, x.nbytes, self._nccl.NCCL_UINT8, stream)
        self._nccl.groupStart()
        for rank, size in enumerate(count * x.itemsize for count in counts):
            if size:
                self._link.broadcast(source, target, size, self._nccl.NCCL_UINT8, rank, stream)
            target += size
        self._nccl.groupEnd()
