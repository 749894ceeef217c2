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


def depthwise(x, weight):
    return og.max_pool2d(og.conv2d(x, weight, stride=2, padding=1, groups=3), 2)


def mirrored(x):
    powers = og.exp(x - og.max(x, 1, keepdims=True))
    return og.sum(og.sin(og.tan(og.sinh(powers))) * og.flip(og.sin(og.tan(og.sinh(powers))), 1), 1)


def running_sums(fed):
    return [og.cumsum(fed(70, 300), axis) for axis in (0, 1)] + [og.cumprod(1 + fed(3, 90) / 9, 1)]


def moments(fed):
    """Each has its own sum over the teams, and together they would not fit in shared memory."""
    x = fed("n", 64, n=40)
    return [og.sum(x**power, 0) for power in range(1, 8)]


SHAPES = {
    "wide accesses": (with_gradients(lambda x, b: og.tanh(x + b), [300, 512], [512]), "Pack<"),
    "elements left over": (lambda fed: [og.exp(fed(140_003))], "% 4"),
    "a guard that some lanes fail": (
        lambda fed: [og.pad(fed(300, 512)[:, :509], [0, 3])],
        "else LANES",
    ),
    "odd and transposed": (with_gradients(lambda x, y: x.T * y, [51, 43], [43, 51]), "%"),
    "tiles": (
        with_gradients(lambda x, y: og.transpose(x, [2, 1, 0]) * y, [70, 5, 99], [99, 5, 70]),
        "tile",
    ),
    "halves": (halves, "Pack<bfloat16, 8>"),
    "small types": (small_types, "Pack<unsigned char, 8>"),
    "softmax, a thread a row": (with_gradients(og.softmax, [300, 3]), "threadIdx.x % 1;"),
    "softmax, a warp a row": (with_gradients(og.softmax, [300, 100]), "across<32>"),
    "softmax, a block a row": (with_gradients(og.softmax, [5, 1000]), "held.*across<256>"),
    "rows in shared memory": (lambda fed: [mirrored(fed(300, 1400))], "__shared__"),
    "rows too long for the chip": (lambda fed: [mirrored(fed(3, 20_001))], "across<1024>"),
    "rows of a named length": (with_gradients(og.softmax, [200, "n"], n=333), "double.*across<"),
    "layer norm": (with_gradients(layer_norm, [300, 512], [512], [512]), "Pack<.*partial"),
    "narrow layer norm": (
        with_gradients(layer_norm, ["n", 10], [10], [10], n=700),
        "across_teams<32, 8>",
    ),
    "column sums": (lambda fed: [og.sum(fed("n", 130, n=900), 0)], "across_teams.*across<32>"),
    "many column sums": (moments, "(across_teams.*){7}"),
    "sums of few columns": (lambda fed: [og.sum(fed(9000, 3), 0)], "across_teams<4, 64>"),
    "two-stage sum": (lambda fed: [og.sum(fed(70_001)), og.max(fed(9, 8192))], "op_minimum<I>"),
    "split rows": (lambda fed: [og.sum(fed(2, 70_001), 1), og.max(fed(3, 90_000, 2), 1)], ">= 0"),
    "a few long rows": (lambda fed: [og.mean(fed(300, 2, 150), [0, 2])], "across<"),
    "batch norm": (with_gradients(batch_norm, ["n", 6, 18, 18], n=10), "across<"),
    "scatter": (embedding, "break"),
    "scatter of elements": (scatter_elements, "break"),
    "running sums": (running_sums, "double"),
    "attention": (with_gradients(attention, *[["n", 3, 40, 8]] * 3, n=2), "across<"),
    "windows": (with_gradients(depthwise, ["n", 3, 13, 13], [6, 1, 3, 3], n=3), ">= 0"),
}
