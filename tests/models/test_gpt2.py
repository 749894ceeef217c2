"""The GPT-2 example against transformers, on distilgpt2's published weights."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "gpt2.py")


@pytest.fixture(scope="module")
def program():
    files = (hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors"))
    return EXAMPLE["load"](*files)


@pytest.fixture(scope="module")
def peer():
    return AutoModelForCausalLM.from_pretrained(MODEL).eval()


@pytest.fixture(scope="module")
def ids():
    return AutoTokenizer.from_pretrained(MODEL).encode("A static graph is compiled once, and then")


def test_logits(exe, program, peer, ids):
    batch = [ids, ids[::-1]]
    (logits,) = exe.run(program, {"ids": batch}, ["logits"])
    with torch.no_grad():
        expected = peer(torch.tensor(batch)).logits.numpy()
    np.testing.assert_allclose(logits, expected, rtol=1e-5, atol=1e-3)


def test_greedy_text(program, peer, ids):
    expected = peer.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)
    assert EXAMPLE["generate"](program, ids, 12) == expected[0].tolist()
