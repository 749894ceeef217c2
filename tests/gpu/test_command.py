"""`opgraph run --device cuda`."""

import numpy as np
from click.testing import CliRunner

import opgraph as og
from gpu.devices import REAL, using
from opgraph.tools.main import main


def test_a_saved_program_runs_on_the_gpu(program, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (og.data("x", ["n", 2]) @ og.create_parameter([2, 2], initializer=2)).named("y")
    og.save(program, "model.opg")
    np.save("x.npy", np.array([[1.0, 2], [3, 4]]))
    with using(device):
        result = CliRunner().invoke(main, "run model.opg --feed x=x.npy --device cuda:0")
    assert result.output == "y: float32[2, 2]\n[[ 6.  6.]\n [14. 14.]]\n"
    assert REAL or device.launches == 1
