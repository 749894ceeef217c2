"""Rows for rotary embeddings, attention over a cache, and sampling."""

import numpy as np

import opgraph as og

from . import INF, Case, normal
from .attention import attention
from .functional import refused


def rotated(x, positions, interleaved):
    angles = positions[..., None, :, None] * 100.0 ** -np.linspace(0, 1, x.shape[-1] // 2, False)
    half = x.shape[-1] // 2
    real, imaginary = (
        (np.s_[..., ::2], np.s_[..., 1::2])
        if interleaved
        else (np.s_[..., :half], np.s_[..., half:])
    )
    found, turned = np.empty_like(x), (x[real] + 1j * x[imaginary]) * np.exp(1j * angles)
    found[real], found[imaginary] = turned.real, turned.imag
    return found


def over_cache(query, keys, values, positions):
    visible = np.arange(keys.shape[2]) <= positions[..., None, :, None]
    return attention(query, keys, values, visible, enable_gqa=True)


def likeliest_two(outputs, inputs):
    assert (np.argsort(-inputs[0])[:, :2] == outputs[0][:, None]).any(1).all()


QUERY, KEYS, VALUES = normal(2, 4, 2, 4), normal(2, 2, 6, 4), normal(2, 2, 6, 3)
POSITIONS = np.array([[1, 2], [4, 3]])
STALE, SEEN_LATER = (np.where(np.arange(6)[:, None] == at, INF, VALUES) for at in (5, 2))

ROWS = [
    *(
        Case(
            f"rotary_embedding/{name}",
            lambda x, at, way=interleaved: og.rotary_embedding(x, at, 100, way),
            [normal(2, 3, 2, 6), positions],
            lambda x, at, way=interleaved: rotated(x, at, way),
        )
        for name, positions, interleaved in [
            ("halves", POSITIONS[0], False),
            ("pairs", POSITIONS, True),
        ]
    ),
    Case(
        "cached_attention",
        og.cached_attention,
        [QUERY, KEYS, VALUES, POSITIONS],
        over_cache,
        edges=[
            [QUERY, KEYS + STALE[..., :1], STALE, POSITIONS],
            [QUERY, KEYS, SEEN_LATER, POSITIONS],
        ],
    ),
    Case(
        "sample_token",
        lambda x: og.sample_token(x, 2, 2, 0.99),
        [normal(9, 5)],
        None,
        smooth=False,
        verify=likeliest_two,
    ),
    refused("rotary_embedding/odd", [normal(1, 1, 2, 3), [0, 1]], ["even number of features"]),
    refused("rotary_embedding/axes", [normal(2, 4), [0, 1]], ["[batch, heads, length, features]"]),
    refused("cached_attention/full", [QUERY, KEYS, VALUES, [5, 6]], ["position 6", "cache of 6"]),
    refused("cached_attention/count", [QUERY, KEYS, VALUES, [1]], ["a position for each token"]),
    refused("sample_token/cold", [normal(3)], ["temperature", "at least 0"], temperature=-1),
    refused("sample_token/top_p", [normal(3)], ["top_p", "from 0 to 1"], top_p=1.5),
    refused("sample_token/top_k", [normal(3)], ["top_k", "at least 1"], top_k=0),
]
