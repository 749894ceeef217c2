"""A Llama in opgraph's layers: loads published weights by name, and streams its text.

It needs `pip install huggingface_hub tokenizers`. The default model is a download of 270 MB.
"""

import argparse
import json
from pathlib import Path

import opgraph as og
from opgraph import nn


class Attention(nn.Module):
    def __init__(self, config, capacity):
        width, groups = config["hidden_size"], config["num_key_value_heads"]
        self.features, self.base = width // config["num_attention_heads"], config["rope_theta"]
        self.q_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in "qo")
        self.k_proj, self.v_proj = (
            nn.Linear(width, groups * self.features, bias=False) for _ in "kv"
        )
        self.cache = nn.KVCache(groups, self.features, capacity)

    def forward(self, x, positions):
        query, key, value = (
            og.swapaxes(og.unflatten(layer(x), -1, [-1, self.features]), 1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = (og.rotary_embedding(part, positions, self.base) for part in (query, key))
        mixed = self.cache(query, key, value, positions)
        return self.o_proj(og.flatten(og.swapaxes(mixed, 1, 2), 2))


class Mlp(nn.Module):
    def __init__(self, width, hidden):
        self.gate_proj, self.up_proj = (nn.Linear(width, hidden, bias=False) for _ in "gu")
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down_proj(og.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config, capacity):
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, capacity)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = Mlp(width, config["intermediate_size"])

    def forward(self, x, positions):
        x = x + self.self_attn(self.input_layernorm(x), positions)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    """Its table of tokens is also its last layer."""

    def __init__(self, config, capacity):
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        depth = config["num_hidden_layers"]
        self.layers = nn.ModuleList([Block(config, capacity) for _ in range(depth)])
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])

    def forward(self, ids, start):
        """The first of `ids` is token number `start` of the text."""
        x, positions = self.embed_tokens(ids), start + og.arange(ids.shape[1])
        for layer in self.layers:
            x = layer(x, positions)
        return self.norm(x)

    def logits(self, hidden):
        return og.linear(hidden, self.embed_tokens.weight)


def build(config, capacity=1024, temperature=0.0, top_k=None, top_p=None, seed=0):
    """A program from `ids` and `start` to `logits`, and to the token that comes `next`."""
    if not config.get("tie_word_embeddings") or config.get("rope_scaling"):
        raise ValueError("this example has tied embeddings, and does not scale its positions")
    with og.program_guard(og.Program(seed=seed)) as program:
        model = Llama(config, capacity).named("model")
        hidden = model(og.data("ids", [1, "length"], "int64"), og.data("start", [], "int64"))
        model.logits(hidden).named("logits")
        og.sample_token(model.logits(hidden[:, -1]), temperature, top_k, top_p).named("next")
    return program


def generate(program, prompt, count, end=None):
    """Yields up to `count` tokens. The first run reads the prompt, and each later one a token."""
    exe, ids, start = og.Executor(), [prompt], 0
    for _ in range(count):
        (token,) = exe.run(program, {"ids": ids, "start": start}, ["next"])
        if token == end:
            return
        yield token.item()
        ids, start = token[None], start + len(ids[0])


def main():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    def file(name):
        folder = Path(options.model)
        return folder / name if folder.is_dir() else Path(hf_hub_download(options.model, name))

    tokenizer = Tokenizer.from_file(str(file("tokenizer.json")))
    config, prompt = (
        json.loads(file("config.json").read_bytes()),
        tokenizer.encode(options.prompt).ids,
    )
    if not prompt:
        parser.error("the prompt is empty")
    sampling = options.temperature, options.top_k, options.top_p, options.seed
    program = build(config, max(len(prompt) + options.tokens, 1024), *sampling)
    og.load_state(program, file("model.safetensors"))
    stream = DecodeStream(skip_special_tokens=True)
    print(options.prompt, end="", flush=True)
    for token in generate(program, prompt, options.tokens, config.get("eos_token_id")):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
