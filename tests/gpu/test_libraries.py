"""Each path through cuDNN and cuBLASLt, forward and backward, against the reference kernels."""

import numpy as np
import pytest

import opgraph as og
from gpu.devices import executor_on
from opgraph.executor.cuda.claims import convolution, products
from opgraph.executor.cuda.runtime.calls import Gemm, Neural
from opgraph.executor.debug.listing import listing

TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}  # of the largest value


@pytest.fixture
def calls_of(program, feed, fed, device, monkeypatch):
    """Checks a function in a dtype, with its gradients, and gives the libraries' calls."""

    def check(function, shapes, dtype, **sizes):
        inputs, calls, capture = [fed(*shape, **sizes) for shape in shapes], [], device.capture
        result = og.cast(function(*(og.cast(x, dtype) for x in inputs)), "float32")
        fetches = [result, *og.gradients([result], inputs, [fed(*result.shape, **sizes)])]
        monkeypatch.setattr(device, "capture", lambda x: calls.extend(x) or capture(x))
        found = executor_on(device).run(program, feed, fetches)
        for x, expected in zip(
            found, og.Executor(compile=False).run(program, feed, fetches), strict=True
        ):
            scale = TOLERANCES[dtype] * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(x, expected, 0, scale, strict=True)
        return [node.call for node in calls if isinstance(node.call, (Gemm, Neural))]

    return check


CONVOLUTIONS = {
    "plain": (lambda *a: og.conv2d(*a, padding=1), ["n", 16, 9, 10], [24, 16, 3, 3], [24]),
    "a stem": (lambda *a: og.conv2d(*a, stride=2, padding=3), ["n", 3, 20, 20], [16, 3, 7, 7]),
    "one tap": (lambda *a: og.conv2d(*a, stride=2), ["n", 32, 7, 7], [8, 32, 1, 1]),
    "one pixel": (og.conv2d, [1, 5, 3, 3], [1, 5, 3, 3]),
    "uneven padding": (lambda *a: og.conv2d(*a, padding="same"), ["n", 8, 6, 7], [8, 8, 2, 4]),
    "groups": (lambda *a: og.conv2d(*a, dilation=2, groups=2), ["n", 16, 9, 9], [12, 8, 3, 3]),
    "a line": (lambda *a: og.conv1d(*a, stride=3, padding=2), ["n", 6, 50], [10, 6, 5], [10]),
    "a volume": (lambda *a: og.conv3d(*a, padding=1), ["n", 8, 4, 5, 6], [8, 8, 3, 3, 3]),
    "transposed": (
        lambda *a: og.conv_transpose2d(*a, stride=2, padding=1, output_padding=1),
        *(["n", 8, 5, 6], [8, 16, 3, 3], [16]),
    ),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(calls_of, monkeypatch, name, dtype):
    monkeypatch.setattr(convolution, "MOST_WINDOW_BYTES", 0)
    function, *shapes = CONVOLUTIONS[name]
    calls = calls_of(function, shapes, dtype, n=3)
    assert {x.name for call in calls for x in call.tensors if x.is_result} == {
        "image",
        "weight",
        "result",
    }


def test_a_convolution_of_no_images_gives_its_weight_a_gradient_of_zero(calls_of):
    assert not calls_of(og.conv2d, [["n", 8, 5, 5], [8, 8, 3, 3]], "float16", n=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("query", "key", "options"),
    [
        (["n", 2, 100, 64], ["n", 2, 100, 64], {"is_causal": True}),
        (["n", 6, 17, 24], ["n", 2, 150, 24], {"enable_gqa": True, "scale": 0.1}),
        ([3, 64, 128], [1, 16, 128], {}),
    ],
)
def test_attention(calls_of, query, key, options, dtype):
    def attend(*inputs):
        return og.scaled_dot_product_attention(*inputs, **options)

    assert [len(x.tensors) for x in calls_of(attend, [query, key, key], dtype, n=2)] == [5, 9]


def test_attention_reads_its_heads_where_a_product_left_them(calls_of):
    def attend(x, weight, bias):
        parts = og.chunk(og.linear(x, weight / 8, bias), 3, -1)
        heads = (og.transpose(og.unflatten(part, -1, [2, 32]), [0, 2, 1, 3]) for part in parts)
        return og.scaled_dot_product_attention(*heads, is_causal=True)

    calls = calls_of(attend, [["n", 40, 64], [192, 64], [192]], "float16", n=3)
    product, attention = (
        next(x for x in calls if isinstance(x, Gemm)),
        next(x for x in calls if isinstance(x, Neural)),
    )
    assert product.bias and attention.addresses[:3] == tuple(
        product.c.address + 128 * n for n in range(3)
    )


@pytest.mark.parametrize("mixed", [False, True], ids=["halves", "amp"])
@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_a_product_applies_its_activation_and_keeps_a_nan(program, fed, feed, gpu, name, mixed):
    x, weight, bias = fed("n", 32, n=40), fed(48, 32) / 6, fed(48)
    feed[x.name][3, 0], dtype = np.nan, "float32" if mixed else "float16"
    hidden = og.linear(*(og.cast(v, dtype) for v in (x, weight, bias)))
    hidden = og.relu(hidden) if name == "relu" else og.gelu(hidden, "tanh")
    y = og.linear(hidden, og.cast(weight.T, dtype)).named("y")
    program = og.amp(program) if mixed else program
    fetches = [program.var(y)]
    assert "): the epilogue of the product" in listing(program, fetches, "kernels", "cuda")
    found, expected = (
        exe.run(program, feed, fetches)[0] for exe in (gpu, og.Executor(compile=False))
    )
    np.testing.assert_allclose(
        found, expected, 0, TOLERANCES["bfloat16" if mixed else dtype] * np.nanmax(expected)
    )


def test_a_product_that_another_op_reads_keeps_its_activation_apart(calls_of):
    calls = calls_of(
        lambda *a: og.gelu(og.linear(*a), "tanh"), [[40, 32], [24, 32], [24]], "float16"
    )
    assert [(bool(x.bias), x.activation) for x in calls] == [(True, ""), (False, ""), (False, "")]


@pytest.mark.parametrize(
    ("dtype", "batch", "claimed"), [("float32", 2, 0), ("float32", 128, 1), ("float16", 2, 1)]
)
def test_a_float32_convolution_goes_to_cudnn_only_if_its_windows_are_large(
    program, dtype, batch, claimed
):
    y = og.conv2d(og.data("x", [batch, 64, 56, 56], dtype), og.data("w", [8, 64, 3, 3], dtype))
    assert listing(program, [y], "kernels", "cuda").count("): cuDNN") == claimed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_product_of_an_odd_size_is_padded(calls_of, monkeypatch, dtype):
    monkeypatch.setattr(products, "LEAST_WORK", 0)
    calls = calls_of(og.linear, [["n", 32], [1001, 32], [1001]], dtype, n=40)
    assert [sorted((x.m, x.n, x.k)) for x in calls] == [[32, 40, 1024]] * 3
