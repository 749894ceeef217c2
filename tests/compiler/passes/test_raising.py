"""Attention, norms and GELU in pieces become one op, and give the values of the pieces."""

import math

import numpy as np
import pytest

import opgraph as og
from opgraph.compiler.passes.raising.replacing import raise_pieces
from opgraph.executor.cpu.host import host_target
from opgraph.framework.liveness import all_ops
from opgraph.framework.rewrite import prune

QUERIES, KEYS, LOWEST = 24, 200, float(np.finfo("float32").min)
ATTENTION = "scaled_dot_product_attention"
rng = np.random.default_rng(0)


@pytest.fixture
def raised(program):
    def types(*fetches, target=None):
        graph = prune(program.global_block(), [*program.inputs(), *program.states()], fetches)
        return [op.type for op in raise_pieces(graph, target or host_target()).ops]

    return types


def cube(x):
    return x + 0.044715 * x**3


def centered(x):
    return x - og.mean(x, -1, keepdims=True)


def average(x):
    return og.mean(x, -1, keepdims=True)


def divided(x):
    return x / og.sqrt(average(x**2) + 1e-5)


ROOT = math.sqrt(2 / math.pi)
WHOLES = [
    ("gelu", lambda x: x * (og.erf(x / math.sqrt(2)) + 1) * 0.5),
    ("gelu", lambda x: (0.5 * x) * (1 + og.erf(x * math.sqrt(0.5)))),
    ("gelu", lambda x: x * (0.5 + 0.5 * og.erf(x / math.sqrt(2)))),
    ("gelu", lambda x: 0.5 * x * (1 + og.tanh(ROOT * cube(x)))),
    ("gelu", lambda x: 0.5 * x * (1 + og.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
    ("rms_norm", divided),
    ("rms_norm", lambda x: og.rsqrt(average(x * x) + 1e-6) * x),
    ("layer_norm", lambda x: divided(centered(x))),
    (
        "layer_norm",
        lambda x: centered(x) * (1 / og.sqrt(1e-5 + og.var(x, -1, correction=0, keepdims=True))),
    ),
]
LOOKALIKES = [
    lambda x: x * (og.erf(x / 1.414) + 1) * 0.5,
    lambda x: x * (og.erf(x / math.sqrt(2)) + 1),
    lambda x: x * (og.erf(-x / math.sqrt(2)) + 1) * 0.5,
    lambda x: 0.5 * x * (1 + og.tanh(ROOT * x)),
    lambda x: x / og.sqrt(og.mean(x**2, 0, keepdims=True) + 1e-5),
    lambda x: x / og.sqrt(og.mean(x**2, -1) + 1e-5),
    lambda x: x / og.sqrt(average(abs(x)) + 1e-5),
    lambda x: centered(x) / og.sqrt(og.var(x, -1, keepdims=True) + 1e-5),
    lambda x: x / og.sqrt(og.var(x, -1, correction=0, keepdims=True) + 1e-5),
]


@pytest.mark.parametrize(("whole", "pieces"), WHOLES)
def test_a_function_of_rows_is_raised(fed, agree, raised, whole, pieces):
    agree(y := pieces(fed("n", 12, n=12) + fed(12)))
    assert raised(y) == ["add", whole]


@pytest.mark.parametrize("pieces", LOOKALIKES)
def test_what_only_looks_alike_is_left(fed, agree, raised, pieces):
    agree(y := pieces(fed(12, 12)))
    assert {"gelu", "rms_norm", "layer_norm"}.isdisjoint(raised(y))


def zeros_for_nans(weights):
    return og.where(og.isnan(weights), 0, weights)


MASKINGS = {
    "none": lambda scores, seen: og.softmax(scores / 4),
    "added": lambda scores, seen: og.softmax(scores * 0.25 + og.where(seen, 0.0, LOWEST)),
    "scaled after": lambda scores, seen: og.softmax((og.where(seen, 0.0, -1e4) + scores) / 4),
    "filled": lambda scores, seen: og.softmax(og.masked_fill(scores / 4, ~seen, -1e9)),
    "selected": lambda scores, seen: og.softmax(og.where(seen, scores, -math.inf) / 4),
    "barely filled": lambda scores, seen: og.softmax(og.where(seen, scores / 4, -3)),
    "exported": lambda scores, seen: zeros_for_nans(
        og.softmax(scores / 4 + og.where(seen, 0.0, -math.inf))
    ),
}


@pytest.fixture
def attend(fed):
    def build(masking="added", seen=None, query=None, keys=KEYS):
        q = fed(2, 3, QUERIES, 16, array=query)
        k, v = fed(2, 3, keys, 16, t=KEYS), fed(2, 1, keys, 8, t=KEYS)
        seen = rng.random((2, 1, QUERIES, KEYS)) < 0.7 if seen is None else seen
        seen = fed(2, 1, QUERIES, keys, array=seen, dtype="bool")
        weights = MASKINGS[masking](q @ og.swapaxes(k, -1, -2), seen)
        return weights @ v, [q, k, v], weights

    return build


@pytest.mark.parametrize("keys", [KEYS, "t"])
@pytest.mark.parametrize("masking", MASKINGS)
def test_attention_and_its_gradient_are_raised(attend, fed, agree, raised, masking, keys):
    y, inputs, _ = attend(masking, keys=keys)
    agree(y)
    agree(y, *(gradients := og.gradients(y, inputs, fed(*y.shape))))
    assert ATTENTION in raised(y) and "softmax" not in raised(y)
    assert "attention_adjoints" in (both := raised(y, *gradients)) and "softmax" not in both


@pytest.mark.parametrize("masking", [name for name in MASKINGS if name != "barely filled"])
def test_ordinary_values_need_no_second_run(program, attend, feed, compile_plan, masking):
    plan = compile_plan(attend(masking)[0])
    plan.for_target = lambda target: pytest.fail("the run was repeated")
    assert np.isfinite(plan.run(feed, program.scope)).all()


@pytest.mark.parametrize("odd", [None, np.inf, np.nan])
@pytest.mark.parametrize("masking", MASKINGS)
def test_a_blind_query_or_an_odd_value_gives_what_the_pieces_give(attend, agree, masking, odd):
    seen, query = rng.random((2, 1, QUERIES, KEYS)) < 0.7, rng.normal(size=(2, 3, QUERIES, 16))
    if odd is None:
        seen[1, 0, 5], query[1, :, 5] = False, 0
    else:
        query[1, 2, 5, 0] = odd
    agree(attend(masking, seen, query)[0])


@pytest.mark.parametrize("keys", [KEYS, "t"])
def test_attention_with_dropout_keeps_its_draws(attend, fed, agree, raised, keys):
    _, inputs, weights = attend(keys=keys)
    y = og.dropout(weights, 0.3) @ inputs[2]
    agree(y, *(gradients := og.gradients(y, inputs, fed(*y.shape))))
    assert "attention_adjoints" in (both := raised(y, *gradients)) and "softmax" not in both


def test_einsums_with_a_learned_bias(fed, agree, raised):
    q, k, v, bias = fed(2, QUERIES, 3, 16), fed(2, KEYS, 3, 16), fed(2, KEYS, 3, 8), fed(3, 1, KEYS)
    weights = og.softmax(og.einsum("bkhd,bqhd->bhqk", k, q) * 0.25 + bias)
    y = og.einsum("bhqk,bkhd->bqhd", weights, v)
    agree(y, *(gradients := og.gradients(y, [q, k, v, bias], fed(*y.shape))))
    assert "softmax" not in raised(y, *gradients)


def test_attention_is_left_where_nothing_is_gained(attend, fed, agree, raised):
    y, (q, *_), weights = attend()
    assert ATTENTION not in raised(y, weights)
    assert ATTENTION not in raised(y, target=host_target().without_retries())
    (first,) = og.gradients(og.sum(y * y), [q])
    agree(*og.gradients(og.sum(first * first), [q]), tolerance=1e-4)
    short = fed(8, 16)
    assert ATTENTION not in raised(og.softmax(short @ og.transpose(short)) @ short)


def test_pieces_in_a_loop_are_raised(program, fed, agree):
    y, _ = og.scan(lambda x, row: (divided(x + row), x), fed(4, 12), fed(3, 12))
    agree(y)
    graph = prune(program.global_block(), program.inputs(), [y])
    assert "rms_norm" in [op.type for op in all_ops(raise_pieces(graph, host_target()).ops)]
