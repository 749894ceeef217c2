"""Holds the driver to the real CuPy and cuBLAS, as far as that can be done without a GPU."""

import ast
import ctypes
import functools
import inspect
import re
from pathlib import Path
from unittest import mock

import cupy
import numpy as np
import pytest

import opgraph as og
from gpu.emulator import Emulator
from opgraph.executor.cuda.runtime import driver
from opgraph.executor.cuda.runtime.calls import Clear, Copy, Gemm, Launch, Matrices, Node
from opgraph.framework.types.dtypes import bfloat16


@functools.cache
def header(name):
    """Only NVIDIA's wheels are known to have the headers beside the libraries."""
    library = "cublas" if name.startswith("cublas") else "cudart"
    path = Path(driver.load_library(library)).parents[1] / "include" / name
    return path.read_text() if path.exists() else pytest.skip(f"there is no {path}")


def declared(function):
    """The types and names of the parameters of a function of cuBLAS."""
    listed = re.search(rf"\b{function}\((.*?)\);", header("cublas_api.h"), re.DOTALL)[1]
    return [tuple(parameter.strip().rsplit(" ", 1)) for parameter in listed.split(",")]


@pytest.mark.parametrize("function", driver.CUBLAS_SIGNATURES)
def test_a_signature_is_that_of_the_header(function):
    def ctype(name):
        if name.endswith("*") or name in ("cublasHandle_t", "cudaStream_t"):
            return ctypes.c_void_p
        sized = {"int64_t": ctypes.c_int64, "long long int": ctypes.c_int64}
        return {**sized, "size_t": ctypes.c_size_t}.get(name, ctypes.c_int)

    expected = [ctype(name) for name, _ in declared(function)]
    assert list(getattr(driver.open_cublas(), function).argtypes) == expected


def test_the_constants_are_those_of_the_headers():
    text = "".join(map(header, ("cublas_api.h", "library_types.h", "driver_types.h")))
    types = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}
    ours = {f"CUDA_R_{types[name]}": value for name, value in driver.DATA_TYPES.items()}
    for name in ("COMPUTE_32F", "COMPUTE_64F", "COMPUTE_32F_FAST_TF32", "GEMM_DEFAULT"):
        ours[f"CUBLAS_{name}"] = getattr(driver, name)
    ours["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"] = (
        driver.DISALLOW_REDUCED_PRECISION_REDUCTION
    )
    ours |= {"cudaErrorNoDevice": driver.ERROR_NO_DEVICE, "CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1}
    assert {name: int(re.search(rf"\b{name} *= *(-?\d+)", text)[1]) for name in ours} == ours


def test_every_name_that_the_driver_uses_is_in_cupy():
    roots = {"self._cuda": cupy.cuda, "self._runtime": cupy.cuda.runtime, "self.xp": cupy}
    roots |= {"cupy": cupy, "nvrtc": cupy.cuda.nvrtc}
    nodes = ast.walk(ast.parse(inspect.getsource(driver)))
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    checked = [
        functools.reduce(getattr, name.removeprefix(f"{root}.").split("."), module)
        for name in used
        for root, module in roots.items()
        if name.startswith(f"{root}.") and "(" not in name
    ]
    assert len(checked) > 25
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_the_emulator_has_the_drivers_methods():
    for name, method in vars(driver.Driver).items():
        if not name.startswith("_"):
            parameters = list(inspect.signature(getattr(Emulator(), name)).parameters)
            assert parameters == list(inspect.signature(method).parameters)[1:], name


@pytest.fixture
def recorded():
    """A driver on stand-ins with CuPy's and cuBLAS's signatures, and the calls that they get."""
    log, fake = mock.MagicMock(), mock.MagicMock()
    streams = [mock.create_autospec(cupy.cuda.Stream, instance=True) for _ in range(4)]
    for number, stream in enumerate(streams):
        stream.ptr = 100 + number
        stream.record.side_effect = lambda event: event
        log.attach_mock(stream, f"stream{number}")
    fake.cuda.Stream.side_effect = streams
    fake.cuda.Event.side_effect = (f"event{number}" for number in range(99))
    fake.cuda.runtime = mock.create_autospec(cupy.cuda.runtime)
    fake.cuda.runtime.CUDARuntimeError = cupy.cuda.runtime.CUDARuntimeError
    for name in driver.CUBLAS_SIGNATURES:
        getattr(log.cublas, name).return_value = 0
    with mock.patch.object(driver, "open_cublas", lambda: log.cublas):
        made = driver.Driver(fake, 0)
    log.reset_mock()
    return made, log


@pytest.mark.parametrize(
    ("dtype", "result", "batch", "tf32", "types", "compute"),
    [
        ("float32", "float32", 1, False, (0, 0), 68),
        ("float32", "float32", 6, True, (0, 0), 77),
        ("float64", "float64", 6, True, (1, 1), 70),
        (bfloat16(), "float32", 1, True, (14, 0), 68),
    ],
)
def test_a_product_gives_each_parameter_its_value(
    recorded, dtype, result, batch, tf32, types, compute
):
    made, log = recorded
    a = Matrices(1000, np.dtype(dtype), True, 11, 12)
    b = Matrices(2000, np.dtype(dtype), False, 21, 22)
    c = Matrices(3000, np.dtype(result), False, 31, 32)
    made.capture([Node(Gemm(a, b, c, 3, 4, 5, batch, tf32), 0, ())])
    ((function, arguments, _),) = log.cublas.method_calls
    given = dict(zip((name for _, name in declared(function)), arguments, strict=True))
    scalars = [given.pop(name)._obj for name in ("alpha", "beta")]
    assert [(x.value, ctypes.sizeof(x)) for x in scalars] == [(n, c.dtype.itemsize) for n in (1, 0)]
    expected = {
        "transa": 1,
        "transb": 0,
        "m": 3,
        "n": 4,
        "k": 5,
        "computeType": compute,
        "algo": -1,
    }
    expected |= {"A": 1000, "Atype": types[0], "lda": 11, "B": 2000, "Btype": types[0], "ldb": 21}
    expected |= {"C": 3000, "Ctype": types[1], "ldc": 31, "handle": made._handle}
    if batch > 1:
        expected |= {"strideA": 12, "strideB": 22, "strideC": 32, "batchCount": batch}
    assert given == expected


def test_a_capture_forks_and_joins_its_streams(recorded):
    made, log = recorded
    made._kernels["text"] = kernel = mock.Mock()
    launch = Launch("text", 7, 128, (2**40, -1))
    made.capture([Node(Copy(1, 2, 3), 0, ()), Node(launch, 2, (0,)), Node(Clear(4, 5), 0, (1,))])
    assert [(name, *arguments) for name, arguments, _ in log.mock_calls] == [
        ("stream0.begin_capture",),
        ("stream0.record", "event0"),
        ("stream2.wait_event", "event0"),
        ("stream0.record", "event1"),
        ("stream2.wait_event", "event1"),
        ("stream2.record", "event2"),
        ("stream0.wait_event", "event2"),
        ("stream2.record", "event3"),
        ("stream0.wait_event", "event3"),
        ("stream0.end_capture",),
    ]
    kernel.assert_called_once_with((7,), (128,), (2**40, -1), stream=made._streams[2])
    assert {type(argument) for argument in kernel.call_args[0][2]} == {np.int64}


def test_a_failed_capture_is_ended_and_named(recorded):
    made, log = recorded
    log.cublas.cublasGemmEx_64.return_value = 15
    log.cublas.cublasGetStatusString = driver.open_cublas().cublasGetStatusString
    x = Matrices(0, np.dtype("float32"), False, 1, 1)
    with pytest.raises(og.DeviceError, match=r"cublasGemmEx_64 failed on GPU 0: .*not supported"):
        made.capture([Node(Gemm(x, x, x, 1, 1, 1, 1, False), 0, ())])
    log.stream0.end_capture.assert_called_once()


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (cupy.cuda.runtime.CUDARuntimeError(35), "needs NVIDIA's driver.*install or update"),
        (cupy.cuda.runtime.CUDARuntimeError(100), "no GPU number 5: this process sees 0"),
        ([2], "no GPU number 5: this process sees 2"),
    ],
)
def test_what_is_missing_is_named(outcome, words):
    with (
        mock.patch.object(cupy.cuda.runtime, "getDeviceCount", side_effect=outcome),
        pytest.raises(og.DeviceError, match=words),
    ):
        og.Executor(og.CUDAPlace(5))
