"""Runs tests/ops.json: single ops, modelled on faults that users of other frameworks reported."""

import json
from pathlib import Path

import numpy as np
import pytest

import opgraph as og

CASES = json.loads((Path(__file__).parents[1] / "ops.json").read_text())

# The file says in prose what each refusal must name. These are the patterns that hold it to that.
NAMED_BY_ERROR = {
    "embedding-negative-id": [r"-1\b", r"\b5\b"],
    "bag-weights-need-sum": ["per_sample_weights", r"\bsum\b"],
    "bag-last-offset-short": ["last offset", r"\b3\b", r"\b4\b"],
    "bag-offsets-decrease": ["offsets", "decrease"],
    "glu-odd-size": ["axis", r"\b3\b"],
    "glu-axis-out-of-range": ["axis -3", "rank 2"],
    "ce-bad-target": [r"-2\b", r"\b3 classes"],
    "floor-divide-int-by-zero": ["integer division by zero"],
    "max-over-empty-axis": ["axis 1", "size 0"],
}


def as_array(tensor):
    values = [float(x) if isinstance(x, str) else x for x in tensor["data"]]
    return np.array(values, tensor["dtype"]).reshape(tensor["shape"])


def run(case, compile):
    """The value, then the gradients that the case lists."""
    given = {str(position): x for position, x in enumerate(case["args"])} | case["kwargs"]
    feed = {key: as_array(x) for key, x in given.items() if isinstance(x, dict)}
    with og.program_guard(og.Program()) as program:
        given |= {key: og.data(key, x.shape, x.dtype) for key, x in feed.items()}
        args = [x for key, x in given.items() if key.isdigit()]
        out = getattr(og, case["op"])(*args, **{key: given[key] for key in case["kwargs"]})
        inputs = [given[key] for key in case["grads"]]
        gradients = og.gradients(out, inputs) if inputs else []
    return og.Executor(compile=compile).run(program, feed, [out, *gradients])


@pytest.mark.parametrize("compile", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_case(case, compile):
    if case["error"]:
        with pytest.raises(og.Error) as caught:
            run(case, compile)
        for pattern in NAMED_BY_ERROR[case["id"]]:
            caught.match(pattern)
        return
    expected = map(as_array, [case["expect"], *case["grads"].values()])
    for found, wanted in zip(run(case, compile), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)
