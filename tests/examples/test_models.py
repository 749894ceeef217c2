"""The examples that build a model, each at a small size."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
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


def test_gpt2_loads_weights_by_name_and_continues_what_it_learned(tmp_path):
    example = runpy.run_path(EXAMPLES / "gpt2.py")
    config = {"vocab_size": 7, "n_positions": 8, "n_embd": 16, "n_head": 2, "n_layer": 1}
    program, exe = og.Program(), og.Executor(compile=False)
    text = np.array([np.arange(start, start + 9) % 7 for start in range(7)])
    with og.program_guard(program):
        model = example["GPT2"](config)
        logits = og.linear(model(og.constant(text[:, :-1])), model.wte.weight)
        loss = og.cross_entropy(og.reshape(logits, [-1, 7]), text[:, 1:].ravel())
        og.optimizer.Adam(1e-2).minimize(loss)
    for _ in range(40):
        exe.run(program)
    weights = {f"transformer.{name}": value for name, value in model.state_dict().items()}
    assert weights["transformer.h.0.mlp.c_fc.weight"].shape == (16, 64)
    files = tmp_path / "config.json", tmp_path / "model.safetensors"
    files[0].write_text(json.dumps(config))
    save_file(weights, files[1])

    loaded = example["load"](*files)
    assert example["generate"](loaded, [3, 4], 9) == [3, 4, 5, 6, 0, 1, 2, 3, 4, 5, 6]

    del weights["transformer.ln_f.bias"]
    save_file(weights, files[1])
    with pytest.raises(ValueError, match=r"lacks transformer\.ln_f\.bias"):
        example["load"](*files)
