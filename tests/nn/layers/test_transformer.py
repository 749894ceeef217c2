"""The transformer's layers, and how a stack copies one. tests/peers compares their values."""

import numpy as np
import pytest

import opgraph as og
from opgraph import nn

X = np.random.default_rng(0).standard_normal((3, 2, 4)).astype("float32")
PLAIN = og.Executor(compile=False)


def pattern(**options):
    return nn.TransformerEncoderLayer(4, 2, 6, **options)


def test_a_stack_s_layers_start_as_the_pattern_and_train_apart(program):
    layer = pattern(activation=nn.PReLU())
    layer.linear1.freeze()
    first = layer.state_dict()
    stack = nn.TransformerEncoder(layer, 2)
    for copy in stack.layers:
        np.testing.assert_equal(copy.state_dict(), first)
    assert {x.name for x in program.states()} == {f"layers.{n}.{x}" for n in "01" for x in first}
    og.optimizer.SGD(0.1).minimize(og.sum(stack(og.constant(X)) * X))
    PLAIN.run(program)
    low, high = (copy.state_dict() for copy in stack.layers)
    alike = {name for name in first if np.array_equal(low[name], high[name])}
    assert alike == {"linear1.weight", "linear1.bias"}


def test_ties_hold_within_each_copy(program):
    layer = pattern()
    layer.norm2.weight = layer.norm1.weight
    low, high = nn.TransformerEncoder(layer, 2).layers
    assert low.norm1.weight is low.norm2.weight is not high.norm2.weight is high.norm1.weight


def test_a_pattern_that_the_model_keeps_stays_in_the_program(program, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            self.layer = pattern()
            self.encoder = nn.TransformerEncoder(self.layer, 1)

    values = Model().state_dict()
    assert "layer.linear1.weight" in values
    og.save(program, tmp_path / "m.opg")
    np.testing.assert_equal(dict(og.load(tmp_path / "m.opg").scope), values)


def test_the_whole_model_draws_each_matrix_anew(program):
    low, high = (x.state_dict() for x in nn.Transformer(4, 2, 2, 1, 6).encoder.layers)
    differing = {name for name in low if not np.array_equal(low[name], high[name])}
    assert differing == {name for name, x in low.items() if x.ndim == 2}


def test_a_causal_mask_of_a_named_length_is_the_flag(program):
    model, x = nn.Transformer(4, 2, 1, 1, 6, 0), og.data("x", ["length", "batch", 4])
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[0])
    outputs = [model(x, x, tgt_mask=mask), model(x, x, tgt_is_causal=True), model(x, x)]
    masked, flagged, unmasked = PLAIN.run(program, {"x": X}, outputs)
    np.testing.assert_allclose(masked, flagged, atol=1e-6)
    assert abs(masked - unmasked)[0].max() > 1e-3


def test_it_resumes_from_a_file_and_its_test_clone_has_no_dropout(program, tmp_path):
    model, x = nn.Transformer(4, 2, 1, 1, 6, 0.5), og.constant(X)
    outputs = [model(x, x), model.eval()(x, x)]
    og.optimizer.Adam().minimize(og.sum(outputs[0] * X))
    assert not np.allclose(*PLAIN.run(program, {}, outputs))
    np.testing.assert_allclose(*PLAIN.run(program.clone(for_test=True), {}, outputs), atol=1e-6)
    og.save(program, tmp_path / "m.opg")
    PLAIN.run(loaded := og.load(tmp_path / "m.opg"))
    PLAIN.run(program)
    np.testing.assert_equal(dict(loaded.scope), dict(program.scope))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.TransformerEncoderLayer(5, 2), r"d_model \(5\) must be a multiple of nhead"),
        (lambda: pattern(activation="swish"), "activation.*gelu"),
        (lambda: pattern(activation=nn.GELU), r"write GELU\(\)"),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer, 2), "copies a layer"),
        (lambda: nn.TransformerEncoder(pattern(), 0), "num_layers"),
        (lambda: nn.TransformerEncoder(pattern(), 1, nn.LayerNorm), "norm is a layer"),
        (lambda: nn.Transformer(4, 2, 1, 0), "num_decoder_layers"),
        (lambda: nn.TransformerDecoderLayer(4, 2, 6)(og.constant(X), None), "encoder's output"),
        (lambda: pattern()(og.zeros([3, 2, 5])), "in_proj_weight"),
    ],
)
def test_mistakes(program, mistake, message):
    with pytest.raises(og.Error, match=message):
        mistake()
