"""Published architectures as `transformers` builds them, with seeded random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from torch import Tensor, nn


class FirstOutput(nn.Module):
    """A model of `transformers` as a function from one tensor to one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


@dataclass(frozen=True)
class Case:
    build: Callable[[], Any]
    shape: tuple[int, ...]  # of the input: tokens if it has two axes
    trains: bool = False
    is_causal: bool = False  # Half of its attention is then no work.

    def model(self) -> nn.Module:
        """Its batch norms have the statistics of such an input, so that values stay near 1."""
        torch.manual_seed(0)
        model = FirstOutput(self.build())
        norms = [x for x in model.modules() if isinstance(x, nn.BatchNorm2d)]
        if norms and not self.trains:
            for norm in norms:
                norm.momentum = 1.0
            model.train()(torch.randn(4, *self.shape[1:]))
        return model.train(self.trains)

    def input(self) -> Tensor:
        torch.manual_seed(1)
        return torch.randint(1000, self.shape) if len(self.shape) == 2 else torch.randn(self.shape)


def _built(model: str, config: str, **options: Any) -> Callable[[], Any]:
    return lambda: getattr(hf, model)(getattr(hf, config)(**options))


def _whisper_encoder() -> nn.Module:
    config = hf.WhisperConfig(decoder_layers=1)  # The other defaults are whisper-tiny's.
    return hf.WhisperModel(config).encoder


_LLAMA = _built(
    *("LlamaForCausalLM", "LlamaConfig"),
    **{"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 4096},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False},
)
_MOBILENET = _built(
    *("MobileNetV2ForImageClassification", "MobileNetV2Config"),
    **{"num_labels": 1000, "classifier_dropout_prob": 0.0},
)
_RESNET = _built("ResNetForImageClassification", "ResNetConfig", num_labels=1000)
_EFFICIENTNET = _built(  # B0
    *("EfficientNetModel", "EfficientNetConfig"),
    **{"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
)

CASES = {
    "llama": Case(_LLAMA, (1, 2048), is_causal=True),
    "llama-step": Case(_LLAMA, (1, 2048), trains=True, is_causal=True),
    "mobilenet": Case(_MOBILENET, (1, 3, 224, 224)),
    "mobilenet-step": Case(_MOBILENET, (16, 3, 128, 128), trains=True),
    "whisper": Case(_whisper_encoder, (1, 80, 3000)),
    "distilbert": Case(_built("DistilBertModel", "DistilBertConfig"), (1, 128)),
    "resnet50": Case(_RESNET, (1, 3, 224, 224)),
    "resnet50-step": Case(_RESNET, (8, 3, 128, 128), trains=True),
}
MORE = {
    "vit": Case(_built("ViTModel", "ViTConfig", num_hidden_layers=6), (1, 3, 224, 224)),
    "convnext": Case(_built("ConvNextModel", "ConvNextConfig"), (1, 3, 224, 224)),
    "efficientnet": Case(_EFFICIENTNET, (1, 3, 224, 224)),
    "regnet": Case(_built("RegNetModel", "RegNetConfig"), (1, 3, 224, 224)),
    "gpt2": Case(
        _built("GPT2Model", "GPT2Config", n_layer=6, use_cache=False), (1, 512), is_causal=True
    ),
}


def voice() -> tuple[Path, dict[str, np.ndarray]]:
    """A Piper voice with its own weights, and a sentence's worth of phonemes. It draws no noise."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    phonemes, scales = np.random.default_rng(0).integers(1, 100, (1, 100)), np.float32([0, 1, 0])
    feed = {"input": phonemes, "input_lengths": np.array([100]), "scales": scales}
    return Path(hf_hub_download("rhasspy/piper-voices", name)), feed
