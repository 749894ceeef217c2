"""Holds the driver to the real CuPy and NVIDIA's bindings, as far as that needs no GPU."""

import ast
import ctypes
import functools
import inspect
import re
from unittest import mock

import cupy
import numpy as np
import pytest
from cuda.bindings import driver as api
from nvmath.bindings import cublasLt

import opgraph as og
from gpu.emulator import Emulator
from opgraph.executor.cuda.runtime import cublas, driver, nvrtc
from opgraph.executor.cuda.runtime.calls import STREAMS, Clear, Copy, Gemm, Launch, Matrices, Node
from opgraph.framework.types.dtypes import bfloat16


def test_every_name_that_the_driver_uses_is_in_its_library():
    roots = {"self._cuda": cupy.cuda, "self._runtime": cupy.cuda.runtime, "self.xp": cupy}
    roots |= {"cupy": cupy, "nvrtc": cupy.cuda.nvrtc, "self._api": api, "api": api}
    roots |= {"lt": cublasLt, "self._lt": cublasLt}
    nodes = ast.walk(ast.parse("".join(map(inspect.getsource, (driver, nvrtc, cublas)))))
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    checked = [
        functools.reduce(getattr, name.removeprefix(f"{root}.").split("."), module)
        for name in used
        for root, module in roots.items()
        if name.startswith(f"{root}.") and "(" not in name
    ]
    assert len(checked) > 40
    assert issubclass(cupy.cuda.memory.OutOfMemoryError, MemoryError)


def test_the_emulator_has_the_drivers_methods():
    for name, method in vars(driver.Driver).items():
        if not name.startswith("_"):
            parameters = list(inspect.signature(getattr(Emulator(), name)).parameters)
            assert parameters == list(inspect.signature(method).parameters)[1:], name


def test_the_emulator_refuses_what_cupy_would():
    xp = Emulator.xp
    assert xp.lib.stride_tricks.sliding_window_view(xp.arange(3), 2).tolist() == [[0, 1], [1, 2]]
    with pytest.raises(TypeError, match="sparse"):
        xp.indices((2, 2), sparse=True)
    with pytest.raises(AttributeError):
        xp.matrix  # noqa: B018


@pytest.fixture
def recorded():
    """A driver of GPU 3 on stand-ins with the real signatures, and the calls that they get."""
    log, fake = mock.MagicMock(), mock.MagicMock()
    streams = [mock.create_autospec(cupy.cuda.Stream, instance=True) for _ in range(STREAMS)]
    for number, stream in enumerate(streams):
        stream.ptr = 100 + number
        stream.record.side_effect = lambda event: event
        log.attach_mock(stream, f"stream{number}")
    fake.cuda.Stream.side_effect = streams
    fake.cuda.Event.side_effect = (f"event{number}" for number in range(99))
    fake.cuda.Device.return_value.compute_capability = "90"
    fake.cuda.runtime = mock.create_autospec(cupy.cuda.runtime)
    fake.cuda.runtime.CUDARuntimeError = cupy.cuda.runtime.CUDARuntimeError
    fake.empty = lambda shape, dtype: mock.Mock(size=shape[0], **{"data.ptr": 4096})
    log.context.return_value, log.start.return_value = (0, api.CUcontext(0)), (api.CUresult(0),)
    calls = {
        "cuCtxGetCurrent": log.context,
        "cuCtxSetCurrent": log.restore,
        "cuLaunchKernelEx": log.start,
    }
    with mock.patch.multiple(api, **calls):
        made = driver.Driver(fake, 3)
        log.reset_mock()
        yield made, log


@pytest.mark.parametrize("before", [0, 77], ids=["no context", "another GPU's"])
def test_only_a_context_that_was_there_is_gone_back_to(recorded, before):
    made, log = recorded
    log.context.return_value = 0, api.CUcontext(before)
    with made.active():
        pass
    assert {call.args for call in made._runtime.setDevice.mock_calls} == {(3,)}
    assert [int(call.args[0]) for call in log.restore.mock_calls] == [before] * bool(before)


@pytest.fixture
def products(monkeypatch):
    """Stands in for cuBLASLt's functions. Calls are noted by the real names of parameters."""
    described, calls = [{}], {}

    def stand_in(name):
        names = re.findall(r"(\w+)[,)]", getattr(cublasLt, name).__doc__.splitlines()[0])

        def call(*arguments):
            given = calls[name] = dict(zip(names, arguments, strict=True))
            if name.endswith("set_attribute"):
                value = int.from_bytes(ctypes.string_at(*arguments[2:]), "little")
                described[arguments[0]][given["attr"].name] = value
            for scalar in ("alpha", "beta") * (name == "matmul"):
                given[scalar] = ctypes.string_at(given[scalar], 4 + 4 * described[1]["scale_type"])
            if name.endswith("_create"):
                described.append(given)
            return len(described) - 1

        return call

    names = "create|matmul|.*(desc|layout|preference)_(create|destroy|set_attribute)|.*_heuristic"
    for name in [x for x in dir(cublasLt) if re.fullmatch(names, x)]:
        monkeypatch.setattr(cublasLt, name, stand_in(name))
    return described, calls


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
    recorded, products, dtype, result, batch, tf32, types, compute
):
    (made, _), (described, calls) = recorded, products
    a = Matrices(1024, np.dtype(dtype), True, 11, 12)
    b = Matrices(2048, np.dtype(dtype), False, 256, 512)
    c = Matrices(3072, np.dtype(result), False, 256, 512)
    made.capture([Node(Gemm(a, b, c, 3, 4, 5, batch, tf32, 32, "relu"), 2, ())])
    given = calls["matmul"]
    assert [np.frombuffer(given[x], result) for x in ("alpha", "beta")] == [1, 0]
    assert [given[x] for x in ("a", "b", "c", "d", "workspace", "stream")] == [
        1024,
        2048,
        3072,
        3072,
        4096,
        102,
    ]
    operation = {"compute_type": compute, "scale_type": types[1], "TRANSA": 1, "TRANSB": 0}
    assert described[given["compute_desc"]] == operation | {"EPILOGUE": 6, "BIAS_POINTER": 32}
    for name, x, kind, shape in zip(
        "abd", (a, b, c), (types[0], *types), [(5, 3), (5, 4), (3, 4)], strict=True
    ):
        strides = [batch, x.stride] * (batch > 1)
        assert [*described[given[f"{name}desc"]].values()] == [kind, *shape, x.leading, *strides]
    preference = described[calls["matmul_algo_get_heuristic"]["preference"]]
    assert [preference[f"MIN_ALIGNMENT_{x}_BYTES"] for x in "ABD"] == [a.dtype.itemsize, 256, 32]


def test_a_capture_forks_and_joins_its_streams(recorded):
    made, log = recorded
    made._kernels["text"] = mock.Mock(ptr=55)
    launch = Launch("text", 7, 128, (2**40, -1))
    made.capture(
        [Node(Copy(1, 2, 3), 0, ()), Node(launch, 2, (0,), True), Node(Clear(4, 5), 0, (1,))]
    )
    assert [(name, *arguments) for name, arguments, _ in log.mock_calls if "." in name] == [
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
    config, function, (arguments, types), _ = log.start.call_args.args
    assert (config.gridDimX, config.blockDimX, int(config.hStream), config.numAttrs) == (
        7,
        128,
        102,
        1,
    )
    assert (function, arguments, types) == (55, (2**40, -1), (ctypes.c_int64,) * 2)


def test_a_failed_capture_is_ended_and_named(recorded):
    made, log = recorded
    made._kernels["text"], log.start.return_value = mock.Mock(), (api.CUresult(1),)
    with pytest.raises(og.DeviceError, match=r"GPU 3 cannot launch a kernel: .*INVALID_VALUE"):
        made.capture([Node(Launch("text", 1, 32, ()), 0, ())])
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
