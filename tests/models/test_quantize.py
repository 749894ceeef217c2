"""MiniLM in int8 against its float32 embeddings, with its published weights."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import opgraph as og

MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS = ["A static graph is compiled once.", "Rain is likely in the north tomorrow.", "Hello!"]


@pytest.mark.parametrize("activations", [None, "int8"])
def test_embeddings_keep_their_direction(activations):
    program = og.from_onnx(hf_hub_download(MODEL, "onnx/model.onnx"))
    feed = dict(AutoTokenizer.from_pretrained(MODEL)(TEXTS, padding=True, return_tensors="np"))

    def embeddings(model):
        (tokens,) = og.Executor().run(model, feed, ["last_hidden_state"])
        sums = (tokens * feed["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    small = og.quantize(program, activations=activations)
    report = og.quantization_report(program, small)
    assert report.after < 0.27 * report.before
    assert np.vecdot(embeddings(small), embeddings(program)).min() > 0.99
