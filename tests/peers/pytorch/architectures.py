"""Small models as transformers, timm and diffusers build them."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import transformers

WORDS = 50

# Each configuration takes those of these that it has.
SMALL = {
    **dict.fromkeys(["hidden_size", "embedding_size", "moe_intermediate_size"], 16),
    **dict.fromkeys(["intermediate_size", "encoder_ffn_dim", "decoder_ffn_dim"], 24),
    **dict.fromkeys(["d_ff", "ffn_dim", "hidden_dim", "shared_expert_intermediate_size"], 24),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_decoder_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "decoder_start_token_id"], 2),
    "pad_token_id": 1,
    "vocab_size": WORDS,
    "image_size": 32,
}


@functools.cache
def import_timm():
    """timm imports torchvision, though its models use none of it."""
    parts = "ops ops.misc datasets models.feature_extraction transforms transforms.functional"
    names = ["torchvision", *(f"torchvision.{part}" for part in parts.split())]
    stub = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
    sys.modules.update(dict.fromkeys(names, stub))
    try:
        return importlib.import_module("timm")
    finally:
        for name in names:
            del sys.modules[name]


def from_transformers(name, **options):
    def build():
        kind = getattr(transformers, name)
        usual = kind.config_class()
        known = {*usual.to_dict(), *usual.attribute_map, "decoder_start_token_id"}
        small = {usual.attribute_map.get(k, k): x for k, x in SMALL.items() if k in known}
        return kind(kind.config_class(**small | options))

    return build


def from_timm(name, **options):
    return lambda: import_timm().create_model(name, num_classes=5, **options)


def from_diffusers(name, **options):
    return lambda: getattr(importlib.import_module("diffusers"), name)(**options)


def wav2vec2():
    model = from_transformers("Wav2Vec2Model", **WAV2VEC, layerdrop=0.0)()
    # Else it sets `requires_grad` on a view of its input, which must then have no gradient.
    model.feature_extractor._requires_grad = False
    return model


def words(batch, length):
    return torch.randint(3, WORDS, (batch, length))


def padded(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": words(batch, length).where(mask, 1), "attention_mask": mask.long()}


def text(batch, length):
    given = padded(batch, length)
    return given | {"labels": given["input_ids"].where(given["attention_mask"] > 0, -100)}


def labelled_text(batch, length):
    return padded(batch, length) | {"labels": torch.randint(2, (batch,))}


def images(batch, _):
    return {"x": torch.randn(batch, 3, 64, 64)}


def pixels(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def labelled_pixels(batch, _):
    return pixels(batch, _) | {"labels": torch.randint(2, (batch,))}


def captioned_pixels(batch, length):
    return padded(batch, length) | pixels(batch, length)


def segmented_pixels(batch, _):
    return pixels(batch, _) | {"labels": torch.randint(2, (batch, 32, 32))}


def spectra(batch, length):
    return {"input_features": torch.randn(batch, 8, 20), "labels": words(batch, length)}


def waves(batch, _):
    return {"input_values": torch.randn(batch, 80)}


def latents(batch, _):
    return {"sample": torch.randn(batch, 4, 8, 8)}


def noisy_latents(batch, _):
    return latents(batch, _) | {"timestep": torch.randint(100, (batch,))}


def prompted_latents(batch, length):
    return noisy_latents(batch, length) | {"encoder_hidden_states": torch.randn(batch, length, 8)}


class Architecture(NamedTuple):
    build: Callable  # of nothing
    inputs: Callable  # of a batch size and a length, which both become dims
    in_training: bool = True  # whether `torch.export` can capture it in training mode


STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2}
SWIN = {"patch_size": 2, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
SEGFORMER = STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]}
SEGFORMER |= {"decoder_hidden_size": 8}
EFFICIENTNET = {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320}
DETR = {"backbone_config": transformers.ResNetConfig(embedding_size=8, **STAGES), "num_queries": 5}
CLIP = {"text_config": TOWER | {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 2}}
CLIP |= {"vision_config": TOWER | {"image_size": 32, "patch_size": 8}}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 10}
WAV2VEC = {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (5, 3), "mask_time_prob": 0.0}
WAV2VEC |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
TIMM_VIT = {"img_size": 64, "embed_dim": 16, "depth": 2, "num_heads": 2}
LEVELS = {"in_channels": 4, "out_channels": 4, "block_out_channels": (8, 16)}
LEVELS |= {"layers_per_block": 1, "norm_num_groups": 2}
UNET = LEVELS | {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"]}
UNET |= {"up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
PROMPTED = LEVELS | {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"]}
PROMPTED |= {"up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"]}
PROMPTED |= {"cross_attention_dim": 8, "attention_head_dim": 2}
VAE = LEVELS | {"down_block_types": ["DownEncoderBlock2D"] * 2}
VAE |= {"up_block_types": ["UpDecoderBlock2D"] * 2}

_TABLE = {
    # Text encoders
    "bert": (from_transformers("BertForMaskedLM"), text),
    "roberta": (from_transformers("RobertaForSequenceClassification"), labelled_text),
    "albert": (from_transformers("AlbertForMaskedLM"), text),
    "deberta": (from_transformers("DebertaV2ForMaskedLM", relative_attention=True), text),
    "modernbert": (from_transformers("ModernBertForMaskedLM", local_attention=4), text),
    # Decoders
    "gpt2": (from_transformers("GPT2LMHeadModel"), text),
    "llama": (from_transformers("LlamaForCausalLM"), text),
    "qwen3": (from_transformers("Qwen3ForSequenceClassification"), labelled_text),
    "gemma2": (from_transformers("Gemma2ForCausalLM"), text),
    "opt": (from_transformers("OPTForCausalLM"), text),
    "bloom": (from_transformers("BloomForCausalLM"), text),
    # Mixtures of experts
    "mixtral": (from_transformers("MixtralForCausalLM", output_router_logits=True), text),
    "qwen2_moe": (from_transformers("Qwen2MoeForCausalLM"), text),
    "gpt_oss": (from_transformers("GptOssForCausalLM"), text),
    # Encoders with decoders, and speech
    "t5": (from_transformers("T5ForConditionalGeneration"), text),
    "bart": (from_transformers("BartForConditionalGeneration"), text),
    "whisper": (from_transformers("WhisperForConditionalGeneration", **WHISPER), spectra),
    "wav2vec2": (wav2vec2, waves),
    # Images
    "vit": (from_transformers("ViTForImageClassification", patch_size=8), labelled_pixels),
    "dinov2": (from_transformers("Dinov2Model", patch_size=8), pixels),
    "swin": (from_transformers("SwinForImageClassification", **SWIN), labelled_pixels),
    "convnext": (from_transformers("ConvNextModel", num_stages=2, **STAGES), pixels),
    "resnet": (from_transformers("ResNetForImageClassification", **STAGES), labelled_pixels),
    "mobilenet_v2": (from_transformers("MobileNetV2Model", depth_multiplier=0.25), pixels),
    "efficientnet": (from_transformers("EfficientNetModel", **EFFICIENTNET), pixels),
    "segformer": (
        from_transformers("SegformerForSemanticSegmentation", **SEGFORMER),
        segmented_pixels,
    ),
    "detr": (from_transformers("DetrForObjectDetection", **DETR), pixels, False),
    "clip": (from_transformers("CLIPModel", **CLIP), captioned_pixels),
    "timm_mobilenet_v3": (from_timm("mobilenetv3_small_050"), images),
    "timm_efficientnet": (from_timm("test_efficientnet"), images),
    "timm_convnext": (from_timm("test_convnext"), images),
    "timm_nfnet": (from_timm("test_nfnet"), images),
    "timm_densenet": (from_timm("densenet121", growth_rate=4, block_config=(2, 2)), images),
    "timm_swin": (from_timm("swin_tiny_patch4_window7_224", img_size=64, **SWIN), images),
    "timm_eva": (from_timm("eva02_tiny_patch14_224", **TIMM_VIT), images),
    # Diffusion
    "unet": (from_diffusers("UNet2DModel", **UNET), noisy_latents),
    "prompted_unet": (from_diffusers("UNet2DConditionModel", **PROMPTED), prompted_latents),
    "vae": (from_diffusers("AutoencoderKL", **VAE), latents),
}
ARCHITECTURES = {name: Architecture(*row) for name, row in _TABLE.items()}
QUICK = ["bert", "mixtral", "resnet"]
