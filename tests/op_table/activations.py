"""Rows for activations, softmax, linear and dropout."""

import numpy as np
from scipy import special

import opgraph as og

from . import INF, NAN, SPECIAL, Case, integers, normal
from .functional import like_torch, refused

TAILS = np.array([-200.0, -40, -3, 3, 20, 21, 40, 200])
MASKED = np.array([[-INF, 1, 2], [-INF, -INF, -INF], [900, 901, -900], [NAN, 0, 1], [INF, 0, 1]])


def on_vectors(name, **options):
    """PyTorch's vector code. Its scalar code, for a loop's tail, has another slope at NaN."""

    def padded(torch, x):
        longer = torch.cat([x.flatten(), x.new_zeros(256)])
        return getattr(torch.nn.functional, name)(longer, **options)[: x.numel()].reshape(x.shape)

    return padded


def pointwise(name, reference, options=None, special=SPECIAL, **fields):
    edges = [[np.concatenate([special, TAILS])]]
    return like_torch(name, [3 * normal(21)], reference, options, edges=edges, **fields)


def tanh_gelu(x, approximate):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def softplus(x, beta=1, threshold=20):
    return np.where(x * beta > threshold, x, np.logaddexp(0, beta * x) / beta)


def leaky_relu(x, negative_slope=0.01):
    return np.maximum(x, 0) + negative_slope * np.minimum(x, 0)


def prelu(x, weight):
    return leaky_relu(x, weight.reshape(-1, *[1] * (x.ndim - 2)))


def glu(x, axis=-1):
    value, gate = np.split(x, 2, axis)
    return value * special.expit(gate)


def swiglu(x):
    gate, value = np.split(x, 2, -1)
    return gate * special.expit(gate) * value


def linear(x, weight, bias=0):
    return x @ weight.T + bias


def verify_dropout(outputs, inputs):
    kept = outputs[0] != 0
    assert 0.70 < kept.mean() < 0.80
    np.testing.assert_allclose(outputs[0][kept], inputs[0][kept] / 0.75, rtol=1e-6)


ROWS = [
    pointwise("relu", lambda x: x * (x > 0)),
    like_torch("relu/integers", [integers(-3, 4, 7)], lambda x: x * (x > 0)),
    pointwise("sigmoid", special.expit),
    pointwise("logsigmoid", special.log_expit),
    pointwise("silu", lambda x: x * special.expit(x)),
    # At +inf PyTorch gives NaN or inf, by the dtype and the library that it picks.
    pointwise("gelu", lambda x: x * special.ndtr(x), special=SPECIAL[SPECIAL != INF]),
    pointwise("gelu/tanh", tanh_gelu, {"approximate": "tanh"}),
    refused("gelu/unknown_form", [normal(3)], ["approximate", "'fast'"], approximate="fast"),
    pointwise("softplus", softplus),
    pointwise("softplus/options", softplus, {"beta": 2, "threshold": 3}),
    pointwise("leaky_relu", leaky_relu),
    pointwise("leaky_relu/falling", leaky_relu, {"negative_slope": -0.5}),
    like_torch("prelu", [normal(2, 3, 4), normal(3)], prelu, named=[0]),
    like_torch(
        "prelu/shared",
        [normal(7), normal(1)],
        prelu,
        edges=[[SPECIAL, [-0.5]], [[INF, 0.0, -2.0], [0.0]], [normal(), normal(seed=1)]],
    ),
    refused("prelu/channels", [normal(2, 3, 4), normal(4)], ["each channel", "4 != 3"]),
    pointwise(
        "elu",
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        {"alpha": 0.7},
        torch=on_vectors("elu", alpha=0.7),
    ),
    pointwise(
        "hardsigmoid",
        lambda x: np.clip(x / 6 + 0.5, 0, 1),
        special=SPECIAL[1:],
        # PyTorch's own op has a slope of float32 precision even in float64.
        torch=lambda torch, x: torch.nn.functional.relu6(x + 3) / 6,
    ),
    pointwise("hardswish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), torch=on_vectors("hardswish")),
    refused("silu/integers", [integers(0, 3, 2)], ["silu takes floats"]),
    like_torch("glu", [normal(3, 10)], glu, named=[0], edges=[[normal(0, 10)]]),
    like_torch("glu/named_axis", [normal(6, 2, 3)], glu, {"axis": 0}, named=[0]),
    refused("glu/odd_at_run_time", [normal(5, 2)], ["axis 0", "odd", "5"], named=[0], axis=0),
    Case(
        "swiglu",
        og.swiglu,
        [normal(3, 8)],
        swiglu,
        torch=lambda torch, x: torch.nn.functional.silu(x[:, :4]) * x[:, 4:],
    ),
    like_torch("softmax", [normal(4, 3)], special.softmax, {"axis": -1}, edges=[[MASKED]]),
    like_torch(
        "softmax/named_axis",
        [normal(4, 2, 3)],
        special.softmax,
        {"axis": 0},
        named=[0],
        edges=[[normal(0, 2, 3)]],
    ),
    like_torch("softmax/0d", [normal()], lambda x, axis: np.ones_like(x), {"axis": 0}),
    refused("softmax/axis", [normal(2, 3)], ["axis 2", "rank 2"], axis=2),
    like_torch(
        "log_softmax",
        [normal(4, 3)],
        special.log_softmax,
        {"axis": 1},
        named=[0],
        edges=[[MASKED], [normal(0, 3)]],
    ),
    like_torch("linear", [normal(2, 3, 4), normal(5, 4), normal(5)], linear, named=[0]),
    like_torch("linear/vectors", [normal(4), normal(4, seed=1)], linear),
    refused("linear/transposed", [normal(2, 4), normal(4, 5)], ["[out, in]", "4 != 5"]),
    refused("linear/bias", [normal(2, 4), normal(5, 4), normal(4)], ["bias", "[5]"]),
    Case(
        "dropout",
        lambda x: og.dropout(x, 0.25),
        [normal(50, 40)],
        None,
        verify=verify_dropout,
        named=[0],
    ),
    like_torch("dropout/all", [normal(13)], lambda x, p: 0 * x, {"p": 1}, edges=[[SPECIAL]]),
    like_torch("dropout/off", [normal(5)], lambda x, training: x, {"training": False}),
    refused("dropout/probability", [normal(3)], ["probability", "1.5"], p=1.5),
]
