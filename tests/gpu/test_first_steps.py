"""The smallest things that a driver must do, each by itself."""

import numpy as np
import pytest

from gpu.devices import REAL
from opgraph.executor.cuda.runtime.calls import Clear, Copy, Gemm, Launch, Matrices, Node
from opgraph.executor.cuda.runtime.storage import borrowed_feeds, to_device, to_host

ADD = """extern "C" __global__ void
KERNEL(float* out, const float* x, i64 n) {
  if (earlier_kernels_have_ended()) out[threadIdx.x] = x[threadIdx.x] + n;
}"""


@pytest.fixture
def driver(device):
    with device.active():
        device.load([ADD])
        yield device


def run(driver, *nodes, times=1):
    graph = driver.capture(nodes)
    for _ in range(times):
        driver.launch(graph)
    driver.synchronize()


def test_a_launch(driver):
    address = driver.address(x := to_device(driver, np.arange(32, dtype="float32")))
    run(driver, Node(Launch(ADD, 1, 32, (address, address, -3)), 0, ()))
    assert to_host(driver, x).tolist() == list(range(-3, 29))


def test_cublas(driver):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(4, 3)
    arrays = [to_device(driver, x) for x in (b, a, np.zeros((2, 4)))]
    forms = zip(arrays, (True, False, False), (3, 3, 4), strict=True)
    matrices = [Matrices(driver.address(x), a.dtype, *form, 0) for x, *form in forms]
    run(driver, Node(Gemm(*matrices, 4, 2, 3, 1, False), 0, ()))
    assert to_host(driver, arrays[2]).tolist() == (a @ b.T).tolist()


@pytest.mark.parametrize("early", [False, True])
def test_a_capture_of_several_streams(driver, early):
    arrays, host = [to_device(driver, np.ones(32, "float32")) for _ in range(2)], driver.pinned(128)
    x, y = map(driver.address, arrays)
    count = [Node(Launch(ADD, 1, 32, (y, y, 1)), 1, (), early)] * 50
    nodes = [Node(Clear(x, 128), 0, ()), Node(Launch(ADD, 1, 32, (y, x, 2)), 1, (0,)), *count]
    run(driver, *nodes, Node(Copy(host.ctypes.data, y, 128), 0, (len(nodes) - 1,)), times=2)
    assert host.view("float32").tolist() == [52] * 32


@pytest.mark.skipif(not REAL, reason="it needs another library's array on a GPU")
def test_dlpack(driver):
    tensor = pytest.importorskip("torch").arange(6.0, device="cuda").reshape(2, 3)
    lent = borrowed_feeds(driver, {"whole": tensor, "turned": tensor.T})
    assert driver.address(lent["whole"]) == tensor.data_ptr()
    assert to_host(driver, lent["turned"]).tolist() == tensor.T.tolist()
