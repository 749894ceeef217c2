"""The examples that build a model, each at a small size."""

import runpy
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import opgraph as og

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_cnn_learns_digits():
    example = runpy.run_path(EXAMPLES / "mnist_cnn.py")
    assert example["train_and_score"](3, train_count=1000, test_count=300, width=8) > 0.85


def test_the_oscillator_matches_its_closed_form():
    assert runpy.run_path(EXAMPLES / "oscillator.py")["solve"](1500) < 1e-2


def test_the_gan_learns_its_distribution():
    example = runpy.run_path(EXAMPLES / "gan.py")
    np.testing.assert_allclose(example["train"](example["build"](), 2000), [2, 0.5], atol=0.15)


LLAMA = {"vocab_size": 11, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
LLAMA |= {"rope_theta": 100, "rms_norm_eps": 1e-5}


def test_a_llama_loads_weights_by_name_and_its_cache_changes_no_token(tmp_path):
    example, rng = runpy.run_path(EXAMPLES / "generate.py"), np.random.default_rng(0)
    program = example["build"](LLAMA, 32)
    weights = {x.name: rng.standard_normal(x.shape, "float32") for x in program.parameters()}
    assert weights["model.layers.1.self_attn.k_proj.weight"].shape == (16, 32)
    save_file(weights, tmp_path / "model.safetensors")
    og.load_state(program, tmp_path / "model.safetensors")
    text = [3, 4, *example["generate"](program, [3, 4], 12)]
    (logits,) = og.Executor(compile=False).run(program, {"ids": [text], "start": 0}, ["logits"])
    assert logits[0, 1:-1].argmax(-1).tolist() == text[2:] and len(set(text)) > 3
    assert list(example["generate"](program, [3, 4], 12, end=text[2])) == []
