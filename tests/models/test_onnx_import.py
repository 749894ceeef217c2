"""Published models, imported from ONNX."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from op_table.exported import run_session, session_of
from safetensors.torch import load_file
from torch_exports import ResNet18, assert_matches, export
from transformers import AutoConfig, AutoModelForCausalLM

import opgraph as og

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "fine_tune.py")


def test_minilm_matches_onnxruntime(exe):
    path, rng = hf_hub_download(EXAMPLE["MODEL"], "onnx/model.onnx"), np.random.default_rng(0)
    program, session = og.from_onnx(path), onnxruntime.InferenceSession(path)
    assert program.var("last_hidden_state").shape == ("batch_size", "sequence_length", 384)
    for shape in [(1, 1), (1, 16), (3, 37), (8, 128), (1, 512)]:
        feed = {
            "input_ids": rng.integers(30522, size=shape),
            "attention_mask": 1
            * (np.arange(shape[1]) <= rng.integers(shape[1], size=(shape[0], 1))),
            "token_type_ids": rng.integers(2, size=shape),
        }
        ours = exe.run(program, feed, ["last_hidden_state"])
        np.testing.assert_allclose(ours, session.run(None, feed), rtol=0, atol=1e-4)


def test_minilm_as_onnxruntime_optimizes_it(exe, tmp_path):
    original, rng = hf_hub_download(EXAMPLE["MODEL"], "onnx/model.onnx"), np.random.default_rng(0)
    optimized = optimize_model(original, "bert", num_heads=12, hidden_size=384)
    counts = optimized.get_fused_operator_statistics()
    assert (counts["EmbedLayerNormalization"], counts["Attention"], counts["BiasGelu"]) == (1, 6, 6)
    optimized.save_model_to_file(str(tmp_path / "m.onnx"))
    feed = {
        "input_ids": rng.integers(30522, size=(3, 37)),
        "attention_mask": 1 * (np.arange(37) < [[37], [20], [1]]),
        "token_type_ids": rng.integers(2, size=(3, 37)),
    }

    def output_and_gradient(path):
        with og.program_guard(program := og.from_onnx(path)):
            assert sum(np.prod(x.shape) for x in program.parameters()) == 22_565_376
            y = program.var("last_hidden_state")
            table = program.var("embeddings.position_embeddings.weight")
            return exe.run(program, feed, [y, *og.gradients(og.mean(og.sin(y)), [table])])

    ours, gradient = output_and_gradient(tmp_path / "m.onnx")
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feed)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
    _, unfused = output_and_gradient(original)
    np.testing.assert_allclose(gradient, unfused, rtol=0, atol=1e-4 * np.abs(unfused).max())


def test_the_example_fine_tunes_all_of_minilm_and_exports_it(tmp_path):
    program, train, test = EXAMPLE["load"]()
    errors = EXAMPLE["gradient_errors"](program, test)
    assert len(errors) == 101 + 2
    assert max(errors.values()) < 0.02
    before = {x: program.scope[x] for x in program.parameters()}
    assert EXAMPLE["fine_tune"](program, train, test) >= 7 / 8
    assert [x for x, value in before.items() if np.array_equal(value, program.scope[x])] == []

    og.to_onnx(program, tmp_path / "m.onnx", ["logits"])
    (ours,) = og.Executor().run(program.clone(for_test=True), test, ["logits"])
    theirs = run_session(session_of(tmp_path / "m.onnx"), test)["logits"]
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4)


@pytest.mark.parametrize("folded", [False, True], ids=["unfolded", "folded"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
def test_resnet18(tmp_path, dynamo, folded):
    torch.manual_seed(0)
    module, path = ResNet18(), tmp_path / "m.onnx"
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    export(module, path, {"x": torch.randn(2, 3, 224, 224)}, {"x": {0: "batch"}}, dynamo, folded)
    compared = assert_matches(og.from_onnx(path), module, {"x": torch.randn(3, 3, 224, 224)})
    assert len(compared) == (2 if folded else 62)


def test_a_voice_whose_sizes_depend_on_data():
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    phonemes, without_noise = (
        np.random.default_rng(0).integers(1, 100, (1, 13)),
        np.float32([0, 1, 0]),
    )
    feed = {"input": phonemes, "input_lengths": np.array([13]), "scales": without_noise}
    ours = og.Executor().run(og.from_onnx(path), feed, ["output"])
    np.testing.assert_allclose(ours, onnxruntime.InferenceSession(path).run(None, feed), 0, 1e-4)


class LanguageModel(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model(kind, vocab_size=50, use_cache=False, **sizes)
        self.model = AutoModelForCausalLM.from_config(config)
        for x in self.parameters():
            torch.nn.init.normal_(x, std=0.3)

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_language_models_of_any_length(tmp_path, kind, dynamo):
    def text(batch, length):
        mask = torch.arange(length) < length - torch.arange(batch)[:, None]
        return {"ids": torch.randint(50, (batch, length)), "mask": mask.long()}

    torch.manual_seed(0)
    module, axes = LanguageModel(kind), {name: {0: "batch", 1: "length"} for name in text(1, 1)}
    program = og.from_onnx(export(module, tmp_path / "m.onnx", text(2, 7), axes, dynamo, False))
    compared = assert_matches(program, module, text(3, 9))
    assert len(compared) == len(program.parameters()) == len(list(module.parameters()))
