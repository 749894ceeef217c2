"""Images lie channels-last from one convolution to the next, whatever kind each is."""

import numpy as np
import pytest

import opgraph as og
from opgraph.compiler.ir.loops import Contraction, RowKernel

rng = np.random.default_rng(0)


def weight(*shape):
    return og.create_parameter(
        shape, initializer=rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
    )


def sweeps(plan):
    return [x for step in plan.loops.steps if isinstance(step, RowKernel) for x in step.sweeps]


def strided_reads(plan):
    """Of the loops after the one that takes the feed in."""
    return [
        read.source.name
        for sweep in sweeps(plan)
        for store in sweep.stores
        for read in store.reads
        if read.source.name != plan.inputs[0].name
        and sweep.variables
        and not sweep.tiled
        and read.at[0].stride(sweep.variables[-1]) not in (0, 1)
    ]


def normalized(x):
    return og.moveaxis(og.layer_norm(og.moveaxis(x, 1, -1), [32]), -1, 1)


MIDDLES = {
    "depthwise": lambda x: og.conv2d(x, weight(32, 1, 3, 3), padding=1, groups=32),
    "wide depthwise": lambda x: og.conv2d(x, weight(32, 1, 5, 5), None, 2, 2, groups=32),
    "grouped": lambda x: og.conv2d(x, weight(32, 16, 3, 3), padding=1, groups=2) + x,
    "dilated": lambda x: og.conv2d(x, weight(32, 32, 3, 3), padding=2, dilation=2),
    "transposed": lambda x: og.conv_transpose2d(x, weight(32, 32, 4, 4), None, 2, 1),
    "unevenly transposed": lambda x: og.conv_transpose2d(x, weight(32, 32, 3, 3), None, 2, 1),
    "permuted": lambda x: og.conv2d(
        normalized(MIDDLES["wide depthwise"](normalized(x))), weight(32, 32, 2, 2), None, 2
    ),
    "pooled": lambda x: og.max_pool2d(x, 3, 2, 1),
}


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_nothing_between_convolutions_is_transposed(fed, agree, compile_plan, middle, batch):
    hidden = og.relu(middle(og.relu(og.conv2d(fed(batch, 3, 20, 18, n=2), weight(32, 3, 1, 1)))))
    agree(y := og.mean(og.conv2d(hidden, weight(16, 32, 1, 1)), [2, 3]))
    plan = compile_plan(y)
    assert not strided_reads(plan) and not any(sweep.tiled for sweep in sweeps(plan))


@pytest.mark.parametrize("length", [300, "t"])
def test_a_signal_is_read_in_place_and_its_weights_are_packed_once(
    fed, agree, compile_plan, length
):
    x = og.conv1d(fed(1, 1, length, t=77), weight(16, 1, 5), padding=2)
    x = og.conv1d(og.relu(x), weight(32, 16, 1))
    x = og.conv_transpose1d(og.relu(x), weight(32, 16, 8), None, 4, 2)
    agree(y := og.conv1d(og.relu(x), weight(16, 16, 3), padding=3, dilation=3))
    products = [x for x in compile_plan(y).loops.steps if isinstance(x, Contraction)]
    assert [x.column.extent for x in products] == [16, 32, 64, 16]
    assert all(x.streams_b for x in products)


def test_a_convolution_writes_into_the_padding_of_the_next(fed, agree, compile_plan):
    hidden = og.relu(og.conv2d(fed(1, 3, 30, 30), weight(16, 3, 1, 1)))
    agree(y := og.conv2d(og.pad(hidden, [0, 2, 1, 3], value=0.5), weight(16, 16, 3, 3)))
    first = next(x for x in compile_plan(y).loops.steps if isinstance(x, Contraction))
    assert [store.buffer.size for store in first.epilogue] == [16 * 34 * 32]


@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_training_agrees_with_the_reference(program, fed, agree, middle):
    hidden = og.tanh(middle(og.conv2d(fed(2, 8, 12, 10), weight(32, 8, 3, 3), padding=1)))
    og.optimizer.SGD(0.5).minimize(loss := og.mean(og.conv2d(hidden, weight(8, 32, 1, 1)) ** 2))
    agree(loss, *program.parameters(), steps=2)
