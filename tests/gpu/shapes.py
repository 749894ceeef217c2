"""Small programs that reach each shape of kernel, with a pattern that shows it in their code."""

import numpy as np

import opgraph as og


def with_gradients(function, *shapes, **sizes):
    def build(fed):
        inputs = [fed(*shape, **sizes) for shape in shapes]
        result = function(*inputs)
        return [result, *og.gradients([result], inputs, [fed(*result.shape, **sizes)])]

    return build


def layer_norm(x, scale, shift):
    return og.layer_norm(x, x.shape[-1:], scale, shift)


def batch_norm(x):
    centred = x - og.mean(x, [0, 2, 3], keepdims=True)
    return centred / og.sqrt(og.mean(centred * centred, [0, 2, 3], keepdims=True) + 1e-5)


def embedding(fed):
    ids = fed(array=np.random.default_rng(1).integers(0, 400, (9, 133)), dtype="int64")
    return with_gradients(lambda table: og.embedding(ids, table), [400, 36])(fed)


def scatter_elements(fed):
    index = fed(array=np.random.default_rng(1).integers(0, 70, (1, 900, 30)), dtype="int64")
    x, updates = fed(1, 70, 30), fed(1, 900, 30)
    return [og.scatter(x, 1, index, updates), og.scatter_reduce(x, 1, index, updates, "amax")]


def small_types(fed):
    x = fed(array=np.arange(4096).reshape(4, 1024) % 200, dtype="uint8")
    return [x + 100, x > 7, og.max(x, 1), og.any(x == 199, 1), og.min(og.cast(x, "int16") - 9, 0)]


def halves(fed):
    x, y = og.cast(fed(8, 256), "float16"), og.cast(fed(8, 256), "bfloat16")
    return [og.where(x > 0, x, 2), og.pad(y, [1, 1], value=float("inf")), og.abs(y)]


def attention(query, key, value):
    return og.scaled_dot_product_attention(query, key, value, is_causal=True)


def convolution(x, weight):
    return og.max_pool2d(og.conv2d(x, weight, stride=2, padding=1), 2)


SHAPES = {
    "wide accesses": (
        with_gradients(lambda x, b: og.tanh(x + b), ["n", 512], [512], n=37),
        "Pack<",
    ),
    "odd and transposed": (with_gradients(lambda x, y: x.T * y, [51, 43], [43, 51]), "%"),
    "halves": (halves, "Pack<float16>"),
    "small types": (small_types, "Pack<unsigned char>"),
    "softmax, a thread a row": (with_gradients(og.softmax, [300, 3]), "expf"),
    "softmax, a warp a row": (with_gradients(og.softmax, ["n", 50], n=11), "across<32>"),
    "softmax, a block a row": (with_gradients(og.softmax, [5, 1001]), "__shared__.*across<128>"),
    "rows too long for the chip": (with_gradients(og.softmax, [3, 20_000]), "across<512>"),
    "rows of a named length": (with_gradients(og.softmax, [200, "n"], n=333), "double.*across<"),
    "layer norm": (with_gradients(layer_norm, ["n", 512], [512], [512], n=70), "Pack<.*across<"),
    "column sums": (lambda fed: [og.sum(fed("n", 130, n=900), 0)], "across<32>"),
    "two-stage sum": (lambda fed: [og.sum(fed(70_001)), og.max(fed(9, 8192))], "op_minimum<I>"),
    "a few long rows": (lambda fed: [og.mean(fed(300, 2, 150), [0, 2])], "across<"),
    "batch norm": (with_gradients(batch_norm, ["n", 6, 9, 9], n=10), "across<"),
    "scatter": (embedding, "continue"),
    "scatter of elements": (scatter_elements, "continue"),
    "running sums": (lambda fed: [og.cumsum(fed(40, 300), axis) for axis in (0, 1)], "double"),
    "attention": (with_gradients(attention, *[["n", 3, 40, 8]] * 3, n=2), "across<32>"),
    "windows": (with_gradients(convolution, ["n", 3, 13, 13], [8, 3, 3, 3], n=3), ">= 0"),
}
