"""A small GPT with dropout and a tied table, marked for every mesh. Its sizes are uneven."""

import numpy as np

import opgraph as og
from opgraph import nn
from opgraph.nn.distributed import shard, stage

WORDS, LENGTH, HEADS, WIDTH = 23, 5, 5, 10


def layer(dropout):
    made = nn.TransformerEncoderLayer(
        WIDTH, HEADS, 14, dropout, "gelu", batch_first=True, norm_first=True
    )
    for weight in (made.self_attn.in_proj_weight, made.linear1.weight):
        shard(weight, 0, "model")
    for weight in (made.self_attn.out_proj.weight, made.linear2.weight):
        shard(weight, 1, "model")
    return made


def built(layers=2, dropout=0.2, clip=1.0):
    with og.program_guard(og.Program(seed=5, default_dtype="float64")) as program:
        tokens, targets = (og.data(x, ["batch", LENGTH], "int64") for x in ("tokens", "targets"))
        table, places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        shard(table.weight, 0, "model")
        with stage(0):
            x = og.dropout(table(tokens) + places(og.arange(LENGTH)), dropout)
        for number in range(layers):
            with stage(number):
                x = layer(dropout)(x, is_causal=True)
        logits = (nn.LayerNorm(WIDTH)(x) @ table.weight.T).named("logits")
        loss = og.cross_entropy(og.reshape(logits, [-1, WORDS]), og.flatten(targets)).named("loss")
        og.optimizer.AdamW(0.01, eps=1e-4, clip_grad_norm=clip).minimize(loss)
    return program


def data(rows, seed=0):
    text = np.random.default_rng(seed).integers(0, WORDS, (rows, LENGTH + 1))
    return {"tokens": text[:, :-1], "targets": np.where(text[:, 1:] == 3, -100, text[:, 1:])}
