"""`opgraph quantize`."""

from pathlib import Path

import numpy as np

import opgraph as og


def test_it_writes_a_smaller_file_that_runs(opgraph, program):
    weight = og.create_parameter([100, 256], initializer=0.5)
    og.sum(og.linear(og.data("x", ["n", 256]), weight), 1).named("y")
    og.save(program, "wide.opg")
    np.save("x.npy", np.ones((1, 256)))
    said = opgraph("quantize wide.opg small.opg --weights int4 --activations int8").stdout
    assert f"{Path('small.opg').stat().st_size:,} bytes" in said
    assert Path("small.opg").stat().st_size < Path("wide.opg").stat().st_size / 5
    assert "[12800.]" in opgraph("run small.opg --feed x=x.npy").stdout


def test_it_calibrates_reports_and_writes_onnx(opgraph, program):
    weight = og.create_parameter([2, 32], name="w", initializer=1)
    og.linear(og.data("x", ["n", 32]), weight).named("y")
    og.save(program, "wide.opg")
    np.save("x.npy", np.outer([0.4, 0.4, 255], np.ones(32)))
    options = "--activations int8 --calibrate --feed x=x.npy --batch-size 2"
    assert "0.22%  w\n" in opgraph(f"quantize wide.opg small.onnx {options}").stdout
    assert (
        og.Executor().run(og.from_onnx("small.onnx"), {"x": np.full((1, 32), 7.3)}, "y")[0][0, 0]
        == 224
    )


def test_refusals(opgraph):
    assert "--calibrate needs" in opgraph("quantize model.opg small.opg --calibrate").stderr
    assert "write to another" in opgraph("quantize model.opg model.opg").stderr
    assert "only .opg and .onnx files" in opgraph("quantize model.opg small.pb").stderr
    assert "nothing to quantize" in opgraph("quantize model.opg small.opg").stderr
