"""Ranks on GPUs: a job on the emulator, and the calls to NCCL against CuPy's real signatures."""

import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cupy
import numpy as np
import pytest
from cupy.cuda import nccl
from distributed.jobs import run_checks

import opgraph as og
from gpu.devices import REAL
from opgraph.executor.cuda.runtime import driver
from opgraph.executor.cuda.runtime.libraries import load_library
from opgraph.executor.cuda.runtime.nccl import NCCL_UNIQUE_ID_BYTES, Nccl

KEY = bytes(range(NCCL_UNIQUE_ID_BYTES))


def test_a_job_of_two_ranks():
    if REAL and cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    run_checks(2, "gpu.on_ranks", "collectives", "training", "meshes", "failing")


def array(address, size, dtype="float32"):
    like = np.empty(size, dtype)
    fields = {name: getattr(like, name) for name in ("size", "nbytes", "itemsize", "dtype")}
    return SimpleNamespace(data=SimpleNamespace(ptr=address), **fields)


def parameters(method):
    """Cython gives a signature only as the first line of the docstring."""
    return re.findall(r", \w+ (\w+)", method.__doc__.splitlines()[0])


@pytest.fixture
def link():
    """Rank 1 of 3 on stand-ins, and a function that gives their calls by the real parameters."""
    real, log, fake = nccl.NcclCommunicator, mock.Mock(), mock.Mock()
    fake.cuda.Stream.return_value = log.stream = mock.create_autospec(
        cupy.cuda.Stream, instance=True, ptr=77
    )
    stand_ins = {"NcclCommunicator": log.make, "groupStart": log.start, "groupEnd": log.end}
    with mock.patch.multiple(nccl, **stand_ins):
        made = Nccl(fake, 1, 3, lambda _: np.frombuffer(KEY, "uint8"))
        log.make.assert_called_once_with(3, KEY, 1)
        assert real.__doc__.startswith("NcclCommunicator(int ndev, bytes commId, int rank,")

        def calls():
            log.stream.wait_event.assert_called_once_with(fake.cuda.get_current_stream().record())
            return [
                (name, dict(zip(parameters(getattr(real, name)), arguments, strict=True)))
                for name, arguments, _ in log.make.return_value.method_calls
            ]

        yield made, calls, log


def call(name, **arguments):
    return name, {"stream": 77, **arguments}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_all_reduce(link, dtype):
    made, calls, _ = link
    made.all_reduce(array(100, 6, dtype), array(200, 6, dtype), [6] * 3)
    kinds = {"float32": nccl.NCCL_FLOAT, "float64": nccl.NCCL_DOUBLE, "int32": nccl.NCCL_INT}
    sum_of = {"datatype": kinds.get(dtype, nccl.NCCL_INT64), "op": nccl.NCCL_SUM}
    assert calls() == [call("allReduce", sendbuf=100, recvbuf=200, count=6, **sum_of)]


def test_reduce_scatter(link):
    made, calls, _ = link
    made.reduce_scatter(array(100, 6), array(200, 2), [2] * 3)
    sum_of = {"datatype": nccl.NCCL_FLOAT, "op": nccl.NCCL_SUM}
    assert calls() == [call("reduceScatter", sendbuf=100, recvbuf=200, recvcount=2, **sum_of)]


def test_reduce_scatter_of_unequal_parts(link):
    made, calls, _ = link
    made.reduce_scatter(array(100, 3), array(200, 1), [2, 1, 0])
    common = {"recvbuf": 200, "datatype": nccl.NCCL_FLOAT, "op": nccl.NCCL_SUM}
    assert calls() == [
        call("reduce", sendbuf=100, count=2, root=0, **common),
        call("reduce", sendbuf=108, count=1, root=1, **common),
    ]


def sent(target, count, root):
    ends = {"sendbuff": 100, "recvbuff": target}
    return call("broadcast", **ends, count=count, datatype=nccl.NCCL_UINT8, root=root)


def test_broadcast(link):
    made, calls, _ = link
    made.broadcast(array(100, 6), array(200, 6), [6] * 3, 2)
    assert calls() == [sent(200, 24, 2)]


def test_all_gather_of_equal_parts(link):
    made, calls, _ = link
    made.all_gather(array(100, 2), array(200, 6), [2] * 3)
    ends = {"sendbuf": 100, "recvbuf": 200}
    assert calls() == [call("allGather", **ends, count=8, datatype=nccl.NCCL_UINT8)]


def test_all_gather_of_unequal_parts(link):
    made, calls, log = link
    made.all_gather(array(100, 1), array(200, 3), [2, 1, 0])
    assert calls() == [sent(200, 8, 0), sent(208, 4, 1)]
    order = [name.rpartition(".")[2] for name, *_ in log.mock_calls]
    assert order[-4:] == ["start", "broadcast", "broadcast", "end"]


def test_the_length_of_an_id_is_that_of_the_header():
    path = Path(load_library("nccl")).parents[1] / "include" / "nccl.h"
    found = re.search(r"#define NCCL_UNIQUE_ID_BYTES (\d+)", path.read_text())
    assert int(found[1]) == NCCL_UNIQUE_ID_BYTES


def test_without_nccl_a_job_says_so():
    with mock.patch.object(nccl, "available", False), pytest.raises(og.DeviceError, match="NCCL"):
        Nccl(cupy, 0, 2, None)


@pytest.mark.parametrize(("asked", "gpus", "given"), [(0, 4, 2), (0, 1, 0), (3, 4, 3)])
def test_the_ranks_of_a_host_divide_its_gpus(asked, gpus, given):
    job = {"PMI_RANK": "6", "PMI_SIZE": "8", "MPI_LOCALRANKID": "2", "MPI_LOCALNRANKS": "4"}
    with (
        mock.patch.dict(os.environ, job),
        mock.patch.object(cupy.cuda.runtime, "getDeviceCount", return_value=gpus),
        mock.patch.object(driver, "Driver", lambda _, device: device),
        mock.patch.object(driver, "open_driver", driver.open_driver.__wrapped__),
    ):
        assert driver.open_driver(asked) == given
