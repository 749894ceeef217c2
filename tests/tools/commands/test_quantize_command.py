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


def test_refusals(opgraph):
    assert "write to another" in opgraph("quantize model.opg model.opg").stderr
    assert "only a .opg file" in opgraph("quantize model.opg small.pb").stderr
    assert "nothing to quantize" in opgraph("quantize model.opg small.opg").stderr
