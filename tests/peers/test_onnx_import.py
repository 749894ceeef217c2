"""Modules from both of PyTorch's exporters, held to PyTorch in values and in gradients."""

import pytest
import torch
from torch import nn
from torch_exports import Residual, assert_matches, export

import opgraph as og


class Encoder(nn.Module):
    """New, so that its biases and its norms' weights are equal, and with a scalar."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, padding):
        return self.layer(x, src_key_padding_mask=padding) * self.scale


def padded(batch, length):
    padding = torch.arange(length) > torch.arange(batch)[:, None] + 2
    return {"x": torch.randn(batch, length, 16), "padding": padding}


def sequences(batch, length):
    return {"x": torch.randn(batch, length, 6)}


def images(batch, length):
    return {"x": torch.randn(batch, 3, 2 * length, 9)}


def cnn():
    module = nn.Sequential(nn.MaxPool2d(3, 2, 1), Residual(3, 4, 2), nn.AdaptiveAvgPool2d(1))
    module(torch.randn(4, 3, 9, 9))  # moves the running statistics
    return module


MODELS = {
    "cnn": (cnn, images),
    "encoder": (Encoder, padded),
    "lstm": (lambda: nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True), sequences),
    "gru": (lambda: nn.GRU(6, 5, batch_first=True), sequences),
}


@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_values_and_all_gradients(tmp_path, name, dynamo):
    torch.manual_seed(0)
    make, inputs = MODELS[name]
    module, sample = make(), inputs(2, 7)
    axes = {key: {0: "batch"} for key in sample}
    path = export(module, tmp_path / "m.onnx", sample, axes, dynamo, folded=False)
    program, parameters = og.from_onnx(path), dict(module.named_parameters()).keys()
    assert {x.name for x in program.parameters()} == parameters
    assert assert_matches(program, module, inputs(3, 7)) == parameters


def test_what_the_optimizing_exporter_folds_is_a_weight_only_if_it_was(tmp_path):
    torch.manual_seed(0)
    module = Encoder()
    for x in module.parameters():
        nn.init.normal_(x, std=0.3)  # This exporter ties weights that are equal.
    axes = {name: {0: "batch", 1: "length"} for name in ("x", "padding")}
    program = og.from_onnx(export(module, tmp_path / "m.onnx", padded(2, 7), axes, dynamo=True))
    assert program.global_block().outputs[0].shape == ("batch", "length", 16)
    assert len(assert_matches(program, module, padded(3, 9))) == len(program.parameters()) == 13


@pytest.mark.parametrize(
    ("mode", "dynamo"), [("mean", False), ("sum", False), ("mean", True), ("max", True)]
)
def test_an_empty_bag_of_embeddings_is_zeros(tmp_path, mode, dynamo):
    module = nn.EmbeddingBag(6, 2, mode=mode)
    sample = {"input": torch.tensor([1, 2, 4, 3]), "offsets": torch.tensor([0, 1, 2])}
    axes = {"input": {0: "ids"}, "offsets": {0: "bags"}}
    program = og.from_onnx(export(module, tmp_path / "m.onnx", sample, axes, dynamo))
    feed = {"input": torch.tensor([1, 2, 4]), "offsets": torch.tensor([0, 2, 2, 3])}
    (found,) = og.Executor().run(program, feed, program.global_block().outputs[:1])
    torch.testing.assert_close(torch.tensor(found), module(**feed))
