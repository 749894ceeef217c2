"""Runs llama.cpp's own tools, which `make bench-narrow` builds for this processor."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def write_gguf(
    path: Path, config: Mapping[str, Any], tokenizer: Mapping[str, Any], weights: Mapping[str, Any]
) -> None:
    """A Llama with float32 weights, which are given under the names of `transformers`."""
    out, depth = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    features = config["hidden_size"] // config["num_attention_heads"]
    out.add_block_count(depth)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_add_bos_token(False)
    out.add_token_list(sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get))
    out.add_token_merges(tokenizer["model"]["merges"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, depth)
    for name, value in weights.items():
        if re.search("[qk]_proj", name):  # Its rotary embedding pairs neighbours, and not halves.
            value = value.reshape(-1, 2, features // 2, value.shape[1]).swapaxes(1, 2)
            value = value.reshape(-1, value.shape[-1])
        out.add_tensor(names.get_name(name, [".weight"]), np.asarray(value, "float32"))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@dataclass(frozen=True)
class LlamaCpp:
    tools: Path
    threads: int

    def _run(self, tool: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [self.tools / f"llama-{tool}", *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")

    def quantized(self, model: Path, kind: str) -> Path:
        self._run("quantize", model, path := model.with_stem(kind), kind)
        return path

    def seconds(self, model: Path, prompt: int, tokens: int, repeats: int) -> list[float]:
        """For a prompt of that length, or else for each of so many tokens."""
        sizes = "-p", prompt, "-n", tokens, "-r", repeats
        found = self._run("bench", "-m", model, *sizes, "-t", self.threads, "-o", "json").stdout
        return [time / 1e9 / max(tokens, 1) for time in json.loads(found)[0]["samples_ns"]]

    def perplexity(self, model: Path, text: Path, context: int, pieces: int) -> float:
        """Of the second half of each piece of `context` tokens."""
        sizes = "-c", context, "--chunks", pieces, "--no-escape"
        found = self._run("perplexity", "-m", model, "-f", text, *sizes, "-t", self.threads)
        return float((found.stdout + found.stderr).split("PPL = ")[1].split()[0])
