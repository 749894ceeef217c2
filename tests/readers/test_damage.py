"""A slice of the readers' fuzzer, and the smallest case of each fault that it or a review found."""

import json
import zipfile
from collections import Counter

import numpy as np
import pytest
from onnx_texts import imported, model_of

import opgraph as og
from opgraph.framework.io.desc_writer import describe
from opgraph.framework.runtime import allocation as memory
from opgraph.tools.data.arrays import read_arrays
from readers.check import check_file
from readers.samples import SAMPLES, SLOW_TO_START


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - SLOW_TO_START.keys()))
def test_damaged_files_are_refused_by_name_or_run(name, tmp_path):
    seeds = range(150 if name.startswith("feed") else 25)
    outcomes = Counter(check_file(name, seed, tmp_path) for seed in seeds)
    assert 0 < outcomes["refused"] < len(seeds)


FALSE_JSON = {
    "nest over 32 deep": '{"x": ' + "[" * 400 + "]" * 400 + "}",
    r"x\[0\]: .* is no number": json.dumps({"x": ["a" * 10**6, *[1] * 10**6]}),
    "2,000 different keys": json.dumps([{key: 1} for key in range(2000)]),
}


@pytest.mark.parametrize("cause", FALSE_JSON)
def test_json_that_would_take_far_more_than_its_size(tmp_path, cause):
    (path := tmp_path / "feed.json").write_text(FALSE_JSON[cause])
    with pytest.raises(og.FileError, match=f"feed.json.*{cause}"):
        read_arrays(path)["x"]


def test_many_carriage_returns_take_linear_time(tmp_path):
    (path := tmp_path / "feed.csv").write_bytes(b"1,2" + b"\r" * 300_000 + b"3,4\r\r\n5,6")
    assert read_arrays(path).numbers(1).tolist() == [2, 4, 6]


def test_an_archive_that_unpacks_to_more_than_memory(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "feed.npz", x=np.zeros(2**20))
    monkeypatch.setattr(memory, "available_memory", lambda: 2**20)
    monkeypatch.setattr(memory, "SMALLEST_CHECKED", 0)
    with pytest.raises(og.DeviceError, match=r"unpacking .*feed\.npz needs 8\.0 MiB"):
        read_arrays(path)


def test_a_bool_is_no_axis():
    with og.program_guard(og.Program()) as program:
        og.transpose(og.data("x", [2, 3]))
    desc = describe(program)
    desc.blocks[0].ops[0].attributes[0].value.tuple.items[0].boolean = True
    with pytest.raises(og.FileError, match=r"perm of transpose .* is \[True, 0\]"):
        og.Program.parse_from_string(desc.SerializeToString())


def test_attributes_for_which_onnx_has_no_function(tmp_path):
    model = model_of("(uint8[8] x) => (uint8[n] y) { y = Pack<bits = 99>(x) }", opset=29)
    with pytest.raises(og.FileError, match=r"model\.onnx: node 1 .*ONNX refuses its attributes"):
        imported(model, tmp_path / "model.onnx")


def test_a_damaged_lzma_member(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "feed.npz", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("x.npy", bytes(range(256)))
    path.write_bytes(path.read_bytes()[:44] + b"\xff" * 8 + path.read_bytes()[52:])
    with pytest.raises(og.FileError, match=r"feed\.npz: it is damaged"):
        read_arrays(path)
