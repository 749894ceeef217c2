"""The example that generates text against transformers, on SmolLM2's published weights."""

import json
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import opgraph as og

MODEL = "HuggingFaceTB/SmolLM2-135M"
EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "generate.py")


@pytest.fixture(scope="module")
def program():
    program = EXAMPLE["build"](json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes()))
    og.load_state(program, hf_hub_download(MODEL, "model.safetensors"))
    return program


@pytest.fixture(scope="module")
def peer():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def ids():
    text = (
        "A static graph is compiled once, and then it is run many times. That is why, in the end,"
    )
    return AutoTokenizer.from_pretrained(MODEL).encode(text)


def test_logits(exe, program, peer, ids):
    (logits,) = exe.run(program, {"ids": [ids], "start": 0}, ["logits"])
    with torch.no_grad():
        expected = peer(torch.tensor([ids])).logits.numpy()
    np.testing.assert_allclose(logits, expected, rtol=1e-5, atol=1e-3)


def test_greedy_text(program, peer, ids):
    expected = peer.generate(torch.tensor([ids]), max_new_tokens=40, do_sample=False)
    assert ids + list(EXAMPLE["generate"](program, ids, 40)) == expected[0].tolist()


@pytest.mark.parametrize(
    ("weights", "activations", "most"),
    [("int8", None, 1.01), ("int8", "int8", 1.04), ("int4", None, 1.3), ("bfloat16", None, 1.0001)],
)
def test_the_perplexity_of_a_quantized_model(program, weights, activations, most):
    """On the first 1,024 tokens of the Python manual's page on special methods."""
    text = " ".join(topics["specialnames"].split()[:1024])
    ids = AutoTokenizer.from_pretrained(MODEL).encode(text)

    def perplexity(model):
        (logits,) = og.Executor().run(model, {"ids": [ids[:1024]], "start": 0}, ["logits"])
        targets = torch.tensor(ids[1:1025])
        return torch.nn.functional.cross_entropy(torch.from_numpy(logits[0]), targets).exp().item()

    ratio = perplexity(og.quantize(program, weights, activations)) / perplexity(program)
    print(f"perplexity: {ratio - 1:+.1%}")
    assert ratio < most
