"""The example of an op of one's own."""

import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "custom_op.py"


def python(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_the_example_learns_and_its_file_runs_only_with_the_plugin(tmp_path):
    trained = python(tmp_path, EXAMPLE)
    assert "The resistance is 3.000 ohms" in trained.stdout, trained.stderr
    amps = np.array([0.5, 1.5])
    np.save(tmp_path / "volts.npy", np.log(amps) + 3 * amps)
    run = [
        "-m",
        "opgraph.tools",
        "run",
        "diode.opg",
        "--feed",
        "volts=volts.npy",
        "--fetch",
        "amps",
    ]

    refused = python(tmp_path, *run)
    assert refused.returncode and "Traceback" not in refused.stderr
    assert "lambert_w" in refused.stderr and "--plugin" in refused.stderr

    result = python(tmp_path, *run, "--plugin", EXAMPLE, "--output", "out.npz")
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["amps"], amps, rtol=1e-3)
