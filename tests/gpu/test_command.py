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


def test_training_moves_between_devices_by_its_file(program, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = og.data("x", ["n", 2])
    og.optimizer.Adam(0.1).minimize(og.mean(og.dropout(og.nn.Linear(2, 3)(x)) ** 2))
    og.save(program, "model.opg")
    np.save("x.npy", np.linspace(-1, 1, 16).reshape(8, 2))

    def train(model, options):
        line = f"train {model} --feed x=x.npy --batch-size 4 --log-every 3 {options}"
        assert CliRunner().invoke(main, line, catch_exceptions=False).exit_code == 0

    train("model.opg", "--steps 8 --output cpu.opg")
    train("model.opg", "--steps 2 --output moved.opg")
    with using(device):
        train("model.opg", "--steps 6 --output moved.opg --resume --device cuda --logdir logs")
    train("moved.opg", "--steps 2 --output back.opg")
    expected, found = og.load("cpu.opg").scope, og.load("back.opg").scope
    assert found.step == 8 and (REAL or device.launches >= 4)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-7)
