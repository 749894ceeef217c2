"""Programs that must give one process's result on any number of ranks. All are float64 but amp's.

A model builds its loss, and may give more values to compare.
"""

import numpy as np

import opgraph as og
from opgraph import nn, optimizer

F = "float64"
MODELS = {}


def model(method=lambda: optimizer.SGD(0.1), rows=(7, 2), batch="batch", then=None):
    """`rows` are the sizes of the batches. Two rows leave one of three ranks without any."""

    def add(build):
        MODELS[build.__name__] = (build, method, rows, batch, then)
        return build

    return add


def built(name):
    """The program, and the names of its loss and of the other values."""
    build, method, _, batch, then = MODELS[name]
    program = og.Program(seed=3)
    with og.program_guard(program):
        x = og.data("x", [batch, 6], "float32" if then else F)
        loss, *others = build(x, og.data("y", [batch], "int64"))
        method().minimize(loss)
    return then(program) if then else program, [value.name for value in (loss, *others)]


def feeds(name):
    for seed, rows in enumerate(MODELS[name][2]):
        generator = np.random.default_rng(seed)
        yield {"x": generator.normal(size=(rows, 6)), "y": generator.integers(0, 4, rows)}


def weight(*shape):
    return og.create_parameter(shape, F, initializer=og.initializer.Normal(0, 0.5))


def dense(x, width=4):
    return x @ weight(x.shape[-1], width) + weight(width)


@model(lambda: optimizer.AdamW(0.05, clip_grad_norm=0.1, amsgrad=True), rows=(7, 2, 1))
def weighted_classes_and_dropout(x, y):
    logits = dense(og.dropout(og.tanh(dense(x, 5)), 0.3))
    labels = og.where((y == 1) & (og.arange(y.shape[0]) > 0), -100, y)
    loss = og.cross_entropy(logits, labels, np.array([1.0, 2, 3, 4]), label_smoothing=0.1)
    return loss, logits, og.argmax(logits, 1) == y, y


@model(lambda: optimizer.SGD(0.05, 0.9, accumulate_steps=2), rows=(5, 0, 2, 4))
def summed_loss_accumulated(x, y):
    return [og.cross_entropy(dense(x + og.randn_like(x)), y, reduction="sum")]


@model(lambda: optimizer.RMSProp(0.01, momentum=0.5, centered=True))
def batch_norm(x, y):
    images = og.conv2d(og.reshape(x, [-1, 1, 2, 3]), weight(3, 1, 2, 2), padding=1)
    running = [og.create_global_var([3], value, F) for value in (0, 1)]
    normed = og.batch_norm(images, *running, weight(3), weight(3), training=True)
    return [og.cross_entropy(dense(og.flatten(og.max_pool2d(normed, 2), 1)), y)]


@model(batch=None)
def rows_merged_with_other_axes(x, y):
    steps = og.transpose(og.reshape(x, [-1, 3, 2]), [1, 0, 2])
    flat = og.dropout(dense(og.reshape(steps, [-1, 2])), 0.5)
    labels = og.flatten(og.expand(y, [3, x.shape[0]]))
    return og.cross_entropy(flat, labels) + og.mse_loss(dense(x, 1)[:, 0], og.cast(y, F)), flat


@model(lambda: optimizer.Adam(0.05), rows=(5, 5), batch=5)
def fixed_batch(x, y):
    hidden = og.dropout(dense(x, 5), 0.2) * weight(5, 1)
    return [og.cross_entropy(dense(hidden), y) + og.mean(hidden * hidden)]


@model()
def rows_that_mix(x, y):
    z = dense(x)
    mixed = z + og.roll(z, 1, 0) + og.cumsum(z, 0) + z[og.randperm(x.shape[0])]
    both = og.concat([z, og.sort(mixed, 0).values])
    contrast = og.cross_entropy(z @ og.tanh(mixed).T, og.arange(x.shape[0]))
    return contrast + og.mean(dense(both) ** 2), mixed


@model()
def other_reductions(x, y):
    z = dense(x)
    loss = og.max(z) - og.sum(og.min(z, 0)) + og.sum(og.prod(og.tanh(z), 0)) + og.std(z)
    chosen = z[y > 0]
    return loss + og.logsumexp(z, [0, 1]) + og.sum(chosen**2), og.any(y > 2), og.argmax(z), chosen


@model()
def loops_and_branches(x, y):
    inner, outer = weight(4, 4), weight(2, 4)

    def step(carry, x):
        hidden = og.dropout(og.tanh(carry[0] @ inner + x @ outer), 0.2)
        return (hidden, carry[1] + og.sum(hidden)), hidden - og.mean(hidden, 0)

    steps = og.transpose(og.reshape(x, [-1, 3, 2]), [1, 0, 2])
    (last, total), all_steps = og.scan(step, (og.zeros([x.shape[0], 4], F), 0.0), steps)
    (small,) = og.while_loop(lambda h: og.max(og.abs(h)) > 0.1, lambda h: h * 0.5, [last])
    taken = og.cond(og.sum(y) > 6, lambda: small @ inner, lambda: og.zeros_like(small))
    along_rows, _ = og.scan(lambda c, row: (c * 0.5 + row, None), og.zeros([4], F), last)
    extra = total * 0.1 + og.mean(all_steps**2) + og.sum(along_rows)
    return og.cross_entropy(taken + last, y) + extra, all_steps


@model()
def gradient_penalty(x, y):
    scores = dense(og.tanh(dense(x)))
    (slope,) = og.gradients(og.mean(scores), x)
    return [og.cross_entropy(scores, y) + og.sum(slope**2)]


def looked_up(x, y, rows):
    table = weight(rows, 2)
    ids = og.stack([y, y * 2 + 1], 1)
    found = og.flatten(og.embedding(ids, table), 1) + dense(og.embedding_bag(ids, table))
    return [og.cross_entropy(found + dense(x), y)]


@model(lambda: optimizer.SGD(0.1, clip_grad_norm=0.2))
def sparse_descent(x, y):
    return looked_up(x, y, 1000)


@model(lambda: optimizer.Adam(0.05, lazy_mode=True))
def sparse_adam(x, y):
    return looked_up(x, y, 1000)


@model(lambda: optimizer.Adagrad(0.1, weight_decay=0.01))
def small_dense_table(x, y):
    return looked_up(x, y, 8)


@model(then=lambda program: og.amp(program, "float16", loss_scale=2.0**22), rows=(7, 2) * 5)
def loss_scaling(x, y):
    return [og.cross_entropy(nn.Linear(5, 4)(og.relu(nn.Linear(6, 5)(x))), y)]


@og.register
class Centered(og.CompositeOp):
    type = "test_centered"

    def decompose(self, x):
        return x - og.mean(x, 0)


@og.register
class Reversed(og.OperatorWithKernel):
    type = "test_reversed"

    def infer(self, x):
        return x.type

    def kernel(self, xp, x):
        return x[::-1]

    def grad(self, g, out, x):
        return self(g)


@model()
def ops_of_a_user(x, y):
    return [og.cross_entropy(Reversed()(Centered()(og.tanh(dense(x)))), y)]
