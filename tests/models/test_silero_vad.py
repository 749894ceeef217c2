"""The voice detectors that ship in the package silero-vad, against onnxruntime."""

from importlib.metadata import distribution

import numpy as np
import onnxruntime
import pytest

import opgraph as og

DATA = distribution("silero-vad").locate_file("silero_vad/data")
WINDOWS = {16000: 576, 8000: 288}  # samples, with those that overlap


@pytest.mark.parametrize(
    ("name", "rates", "batches"),
    [
        ("silero_vad", [16000, 8000], [1, 3, 8]),
        ("silero_vad_op18_ifless", [16000, 8000], [1, 3, 8]),
        ("silero_vad_16k_op15", [16000], [1, 3, 8]),
        ("silero_vad_half", [16000], [1, 3, 8]),
        ("silero_vad_16k_sequence", [16000], [1, 5]),
        ("silero_vad_openvino_16k", [16000], [1]),
    ],
)
def test_a_stream_that_carries_its_state(exe, name, rates, batches):
    path, rng = f"{DATA}/{name}.onnx", np.random.default_rng(0)
    program, session = og.from_onnx(path), onnxruntime.InferenceSession(path)
    inputs, outputs = ([x.name for x in xs] for xs in (session.get_inputs(), session.get_outputs()))
    states = [name for name in inputs if name not in ("input", "sr")]
    for rate, batch in ((rate, batch) for rate in rates for batch in batches):
        shape = (2, batch, 128) if states == ["state"] else (1, 1, 128)
        ours = theirs = [None, *(np.zeros(shape, "float32") for _ in states)]
        for _ in range(6):
            feed = {"input": rng.normal(0, 0.2, (batch, WINDOWS[rate])).astype("float32")}
            feed |= {"sr": np.array(rate)} if "sr" in inputs else {}
            ours = exe.run(program, feed | dict(zip(states, ours[1:], strict=True)), outputs)
            theirs = session.run(None, feed | dict(zip(states, theirs[1:], strict=True)))
            for mine, expected in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(mine, expected, 1e-4, 1e-4, strict=True)
