"""One GPU, through CuPy and NVIDIA's driver. The rest knows only addresses and calls.

All work goes to CuPy's current stream, and a run waits for it before it returns. So arrays that
callers lend or get, and CuPy's memory pool, need no ordering beyond that stream's own.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from ....framework.errors import DeviceError
from ....framework.runtime.job import current_job
from ....framework.types.dtypes import UINT8, Array, DType
from . import cublas
from .calls import STREAMS, Clear, Copy, DeviceArray, Gemm, Launch, Neural, Node
from .cudnn import Cudnn
from .libraries import bindings, import_cupy
from .nccl import Nccl
from .nvrtc import compile_kernels

ALIGNMENT = 16  # what a kernel's widest access needs
ERROR_NO_DEVICE = 100  # from driver_types.h
EARLY_STARTS = 90  # the first compute capability on which a kernel may start before the last ends


class Graph(NamedTuple):
    captured: Any
    needs: object  # what its calls point into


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
    if (own := device or current_job().local_rank % count) != device:  # 0 means the rank's own.
        return open_driver(own)
    return Driver(cupy, device)


class Driver:
    """One GPU. All methods must be called while it is `active`."""

    def __init__(self, cupy: Any, device: int) -> None:
        self.xp, self.device = cupy, device
        self._cuda, self._runtime = cupy.cuda, cupy.cuda.runtime
        self._api = bindings("cuda.bindings.driver", "cuda-bindings")
        self._lock = threading.RLock()
        self._kernels: dict[str, Any] = {}
        self._links: dict[Sequence[int], Nccl] = {}
        self._link_stream: Any = None  # All share one, so that all ranks run them in one order.
        with self.active():
            self.capability = int(self._cuda.Device(device).compute_capability)
            # These only ever capture. The libraries' calls on each share a workspace.
            self._streams = [self._cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._workspaces = [self.empty((0,), UINT8)] * STREAMS

    @functools.cached_property
    def _cublas(self) -> cublas.Cublas:
        return cublas.Cublas()

    @functools.cached_property
    def _cudnn(self) -> Cudnn:
        return Cudnn()

    @contextmanager
    def active(self) -> Iterator[None]:
        """One thread at a time, with this GPU as the current one.

        A thread that had no GPU keeps this one. Going back to number 0 would make a context there.
        """
        _, before = self._api.cuCtxGetCurrent()
        try:
            with self._lock:
                self._runtime.setDevice(self.device)
                yield
        except self._cuda.memory.OutOfMemoryError as error:
            raise DeviceError(f"GPU {self.device}: {error} Use a smaller batch.") from error
        except (self._runtime.CUDARuntimeError, self._cuda.driver.CUDADriverError) as error:
            raise DeviceError(f"GPU {self.device} failed: {error}") from error
        finally:
            if int(before):
                self._api.cuCtxSetCurrent(before)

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
        """Compile the kernels that are new."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._kernels]:
            for cubin, names in compile_kernels(new, f"sm_{self.capability}"):
                (module := self._cuda.Module()).load(cubin)
                self._kernels |= {text: module.get_function(name) for text, name in names.items()}

    def capture(self, nodes: Sequence[Node]) -> Graph:
        """A CUDA graph. Its kernels must have been loaded."""
        prepared = {x.call: self._prepare(x) for x in nodes if isinstance(x.call, Gemm | Neural)}
        origin = self._streams[0]
        origin.begin_capture()
        try:
            self._issue_all(nodes, prepared)
        except BaseException:
            with suppress(self._runtime.CUDARuntimeError):
                origin.end_capture()
            raise
        return Graph(origin.end_capture(), (prepared, *self._workspaces))

    def _prepare(self, node: Node) -> Any:
        """Do what a library's call needs, and a capture forbids."""
        if isinstance(node.call, Neural):
            size = (found := self._cudnn.prepare(node.call)).get_workspace_size()
        else:
            size, found = cublas.WORKSPACE, self._cublas
        if size > self._workspaces[node.stream].size:
            self._workspaces[node.stream] = self.empty((size,), UINT8)
        return found

    def _issue_all(self, nodes: Sequence[Node], prepared: dict[Any, Any]) -> None:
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
            self._issue(node, stream.ptr, prepared)
            if number in awaited:
                events[number] = mark(stream)
        for stream in others:
            origin.wait_event(mark(stream))

    def _issue(self, node: Node, stream: int, prepared: dict[Any, Any]) -> None:
        workspace = self.address(self._workspaces[node.stream])
        match call := node.call:
            case Launch():
                self._start(call, stream, node.early and self.capability >= EARLY_STARTS)
            case Copy():
                kind = self._runtime.memcpyDefault
                self._runtime.memcpyAsync(call.target, call.source, call.size, kind, stream)
            case Clear():
                self._runtime.memsetAsync(call.target, 0, call.size, stream)
            case Gemm():
                self._cublas.multiply(call, workspace, stream)
            case Neural():
                self._cudnn.issue(prepared[call], call, workspace, stream)

    def _start(self, call: Launch, stream: int, early: bool) -> None:
        api, ids = self._api, self._api.CUlaunchAttributeID
        config, attribute = api.CUlaunchConfig(), api.CUlaunchAttribute()
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX, config.blockDimX = call.blocks, call.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream, config.attrs, config.numAttrs = stream, [attribute], int(early)
        arguments = call.arguments, (ctypes.c_int64,) * len(call.arguments)
        (status,) = api.cuLaunchKernelEx(config, self._kernels[call.text].ptr, arguments, 0)
        if status:
            raise DeviceError(f"GPU {self.device} cannot launch a kernel: {status.name}")

    def launch(self, graph: Graph) -> None:
        graph.captured.launch()

    def synchronize(self) -> None:
        self.finish_collectives()
        self._cuda.get_current_stream().synchronize()

    # Collectives

    def nccl(self, group: Sequence[int], rank: int, from_first: Callable[[Array], Array]) -> Nccl:
        """The link to the GPUs of a group of ranks. All of those make their first call together."""
        if group not in self._links:
            link = Nccl(self.xp, group.index(rank), len(group), from_first, self._link_stream)
            self._links[group], self._link_stream = link, link.stream
        return self._links[group]

    def finish_collectives(self) -> None:
        """Make later work wait for them."""
        if self._links:
            self._cuda.get_current_stream().wait_event(self._link_stream.record())
