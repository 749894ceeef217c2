"""GPT-2 in opgraph's layers: loads published weights by name, and continues a text.

It needs `pip install huggingface_hub tokenizers`. The default model is a download of 350 MB.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import opgraph as og
from opgraph import nn


class Projection(nn.Module):
    """A dense layer whose weight is [inputs, outputs], as in GPT-2's files."""

    def __init__(self, inputs, outputs):
        start = og.initializer.Normal(std=0.02)
        self.weight = og.create_parameter([inputs, outputs], initializer=start)
        self.bias = og.create_parameter([outputs])

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, width, heads):
        self.heads = heads
        self.c_attn = Projection(width, 3 * width)
        self.c_proj = Projection(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        query, key, value = (
            og.transpose(og.reshape(part, [batch, length, self.heads, -1]), [0, 2, 1, 3])
            for part in og.chunk(self.c_attn(x), 3, axis=-1)
        )
        mixed = og.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.c_proj(og.reshape(og.transpose(mixed, [0, 2, 1, 3]), [batch, length, width]))


class Block(nn.Module):
    def __init__(self, width, heads):
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            {
                "c_fc": Projection(width, 4 * width),
                "act": nn.GELU(approximate="tanh"),
                "c_proj": Projection(4 * width, width),
            }
        )

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    def __init__(self, config):
        width, start = config["n_embd"], og.initializer.Normal(std=0.02)
        self.wte = nn.Embedding(config["vocab_size"], width, weight_initializer=start)
        self.wpe = nn.Embedding(config["n_positions"], width, weight_initializer=start)
        self.h = nn.Sequential(*(Block(width, config["n_head"]) for _ in range(config["n_layer"])))
        self.ln_f = nn.LayerNorm(width)

    def forward(self, ids):
        return self.ln_f(self.h(self.wte(ids) + self.wpe(og.arange(ids.shape[1]))))


def load(config_file, weights_file):
    """A program from `ids` to `logits`, and to `next`: those of the last position alone."""
    config = json.loads(Path(config_file).read_text("utf-8"))
    program = og.Program()
    with og.program_guard(program):
        model = GPT2(config).named("transformer")
        hidden = model(og.data("ids", ["batch", "length"], "int64"))
        og.linear(hidden, model.wte.weight).named("logits")
        og.linear(hidden[:, -1], model.wte.weight).named("next")
    # The file also holds each layer's causal mask, which this model has no use for.
    missing, _ = og.load_state(program, weights_file, strict=False)
    if missing:
        raise ValueError(f"{weights_file} lacks {', '.join(missing)}")
    return program


def generate(program, ids, count, temperature=0.0, seed=0):
    """`ids` and `count` more tokens. At a temperature of 0, each is the likeliest one."""
    exe, rng, ids = og.Executor(), np.random.default_rng(seed), list(ids)
    context = program.var("transformer.wpe.weight").shape[0]
    for _ in range(count):
        (logits,) = exe.run(program, {"ids": [ids[-context:]]}, ["next"])
        ids.append(int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape))))
    return ids


def main():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()

    def file(name):
        folder = Path(options.model)
        return str(folder / name) if folder.is_dir() else hf_hub_download(options.model, name)

    tokenizer = Tokenizer.from_file(file("tokenizer.json"))
    program = load(file("config.json"), file("model.safetensors"))
    prompt = tokenizer.encode(options.prompt).ids
    print(tokenizer.decode(generate(program, prompt, options.tokens, options.temperature)))


if __name__ == "__main__":
    main()
