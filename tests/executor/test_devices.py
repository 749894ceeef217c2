"""Asking for a GPU where there is no CuPy. The rest is in tests/gpu."""

import sys

import pytest

import opgraph as og
from opgraph.framework.runtime.place import place_named


def test_without_cupy_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(og.DeviceError, match=r"needs CuPy .* pip install \"\.\[cuda\]\""):
        og.Executor(og.CUDAPlace(99))


def test_devices_by_name():
    places = [og.CPUPlace(), og.CUDAPlace(0), og.CUDAPlace(12)]
    assert [place_named(name) for name in ("cpu", "cuda", "cuda:12")] == places
    for name in ("gpu", "cuda:", "cuda:-1"):
        with pytest.raises(og.ArgumentError, match="cpu, cuda or cuda:N"):
            place_named(name)
