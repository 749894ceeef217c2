"""The layers, against values worked out in NumPy. tests/peers compares all of them with PyTorch."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import opgraph as og
from opgraph import nn

RNG = np.random.default_rng(0)


def test_batch_norm_statistics(program, exe):
    norm = nn.BatchNorm1d(1, eps=0)
    y, feed = norm(og.data("x", ["batch", 1])), {"x": [[1.0], [3.0]]}
    np.testing.assert_allclose(exe.run(program, feed, [y])[0], [[-1], [1]])
    (scored,) = exe.run(program.clone(for_test=True), feed, [y])
    np.testing.assert_allclose(scored, (np.array(feed["x"]) - 0.2) / np.sqrt(1.1), 1e-6)
    found = [value.item() for value in norm.state_dict().values()]
    assert found == pytest.approx([1, 0, 0.2, 1.1, 1])


def test_batch_norm_called_twice_chains_its_statistics(program, exe):
    norm = nn.BatchNorm1d(1, momentum=None)
    norm(og.constant([[1.0], [3.0]])), norm(og.constant([[4.0], [8.0]]))
    exe.run(program)
    assert [value.item() for value in norm.state_dict().values()] == [1, 0, 4, 5, 2]


def test_eval_builds_no_dropout_and_no_updates(program, exe):
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(4, eps=0)).eval()
    assert exe.run(program, fetch_list=[model(og.ones([3, 4]))])[0].tolist() == [[1] * 4] * 3
    assert not program.global_block().writes


def test_dropout2d_drops_whole_channels(program, exe):
    y = nn.Dropout2d()(og.ones([4, 8, 2, 3]))
    (found,) = exe.run(program, fetch_list=[y])
    assert set(found.sum((2, 3)).ravel()) == {0, 12}
    assert (exe.run(program.clone(for_test=True), fetch_list=[y])[0] == 1).all()


def lstm_step(x, state, w):
    i, f, g, o = np.split(x + state[0] @ w("weight_hh").T + w("bias_hh"), 4, -1)
    cell = expit(f) * state[1] + expit(i) * np.tanh(g)
    return expit(o) * np.tanh(cell), cell


def gru_step(x, state, w):
    mixed = state[0] @ w("weight_hh").T + w("bias_hh")
    (xr, xz, xn), (hr, hz, hn) = np.split(x, 3, -1), np.split(mixed, 3, -1)
    keep = expit(xz + hz)
    return ((1 - keep) * np.tanh(xn + expit(xr + hr) * hn) + keep * state[0],)


def recur(step, xs, first, weights, suffix):
    def w(name):
        return weights[name + suffix]

    state, outputs = (first, first), []
    for x in xs:
        state = step(x @ w("weight_ih").T + w("bias_ih"), state, w)
        outputs.append(state[0])
    return np.stack(outputs)


@pytest.mark.parametrize(("kind", "step"), [(nn.LSTM, lstm_step), (nn.GRU, gru_step)])
def test_recurrent_layers_at_any_length(program, exe, kind, step):
    layer = kind(2, 3, batch_first=True, bidirectional=True)
    h = og.data("h", [2, None, 3])
    y, last = layer(og.data("x", ["batch", "length", 2]), (h, h) if kind is nn.LSTM else h)
    assert [op.type for op in program.global_block().ops].count("scan") == 2
    for batch, length in [(1, 1), (3, 4)]:
        xs, first = RNG.standard_normal((length, batch, 2)), RNG.standard_normal((2, batch, 3))
        forth = recur(step, xs, first[0], layer.state_dict(), "_l0")
        back = recur(step, xs[::-1], first[1], layer.state_dict(), "_l0_reverse")
        fetches = [y, last[0] if kind is nn.LSTM else last]
        found = exe.run(program, {"x": xs.swapaxes(0, 1), "h": first}, fetches)
        np.testing.assert_allclose(found[0].swapaxes(0, 1), np.dstack([forth, back[::-1]]), 0, 1e-6)
        np.testing.assert_allclose(found[1], [forth[-1], back[-1]], 0, 1e-6)
    with pytest.raises(og.ShapeError):
        exe.run(program, {"x": np.ones((2, 1, 2)), "h": np.ones((2, 3, 3))}, [y])


def test_dropout_between_recurrent_layers_is_for_training(program):
    y, _ = nn.GRU(2, 8, 2, dropout=0.5)(og.ones([3, 1, 2]))
    exe, test = og.Executor(compile=False), program.clone(for_test=True)
    assert not np.array_equal(*(exe.run(program, fetch_list=[y]) for _ in range(2)))
    assert np.array_equal(*(exe.run(test, fetch_list=[y]) for _ in range(2)))


@pytest.mark.parametrize("need_weights", [True, False])
def test_causal_attention(program, exe, need_weights):
    layer, xs = nn.MultiHeadAttention(4, 2, batch_first=True), RNG.standard_normal((2, 3, 4))
    y, _ = layer(og.data("x", ["batch", "length", 4]), need_weights=need_weights, is_causal=True)
    w = layer.state_dict()
    q, k, v = (xs @ w["in_proj_weight"].T).reshape(2, 3, 3, 2, 2).transpose(2, 0, 3, 1, 4)
    scores = np.where(np.tri(3), q @ k.swapaxes(2, 3) / np.sqrt(2), -np.inf)
    mixed = (softmax(scores, -1) @ v).swapaxes(1, 2).reshape(2, 3, 4)
    (found,) = exe.run(program, {"x": xs}, [y])
    np.testing.assert_allclose(found, mixed @ w["out_proj.weight"].T, 0, 1e-6)


def test_embedding_tables(program):
    table = nn.Embedding(3, 2, padding_idx=-1).state_dict()["weight"]
    assert (table == 0).tolist() == [[False, False], [False, False], [True, True]]
    filled = nn.Embedding(2, 1, padding_idx=0, weight_initializer=0.5)
    assert filled.state_dict()["weight"].tolist() == [[0], [0.5]]
    bag = nn.EmbeddingBag.from_pretrained([[1, 2], [3, 5]], mode="sum")
    y = bag(og.constant([0, 1, 1]), og.constant([0, 2]))
    assert og.Executor(compile=False).run(program, fetch_list=[y])[0].tolist() == [[4, 7], [3, 5]]
    assert not bag.weight.trainable


def test_a_convolutional_stack_has_pytorchs_shapes(program):
    model = nn.Sequential(
        nn.Conv2d(4, 6, (3, 1), padding="same", groups=2, padding_mode="reflect"),
        nn.GroupNorm(3, 6),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(6, 2, 4, 2, 1, bias=False),
        nn.Flatten(2),
        nn.Conv1d(2, 5, 3, 2),
        nn.RMSNorm(31),
    )
    assert str(model(og.data("x", ["batch", 4, 8, 8])).type) == "float32[batch, 5, 31]"
    shapes = [(6, 2, 3, 1), (6,), (6,), (6,), (6, 2, 4, 4), (5, 2, 3), (5,), (31,)]
    assert [x.shape for x in model.parameters()] == shapes


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Linear(0, 2)", "in_features must be at least 1"),
        ("Linear(2, 2.5)", "out_features must be an integer"),
        ("Linear(2, 2, dtype='int32')", "must be a float"),
        ("Conv2d(3, 4, 3, groups=2)", r"in_channels \(3\) must be a multiple of groups \(2\)"),
        ("Conv2d(3, 4, (3, 3, 3))", "kernel_size must be one integer or a list of 2"),
        ("Conv1d(3, 4, 3, 2, 'same')", "needs a stride of 1"),
        ("Conv1d(3, 4, 3, padding_mode='edge')", "padding_mode must be one of"),
        ("ConvTranspose2d(1, 1, 3, output_padding=1)", "below the stride or the dilation"),
        ("BatchNorm2d(3, momentum=2)", "momentum must be from 0 to 1"),
        ("BatchNorm2d(3)(ones([2, 3]))", "takes 4 axes"),
        ("GroupNorm(2, 3)", "multiple of num_groups"),
        ("LayerNorm([])", "normalized_shape"),
        ("Dropout(1.5)", "from 0 to 1"),
        ("MaxPool2d(0)", "kernel_size must be at least 1"),
        ("GELU('fast')", "'none', 'tanh'"),
        ("Embedding(3, 2, 3)", "padding_idx 3 is no row"),
        ("EmbeddingBag(3, 2, mode='min')", "mode must be one of"),
        ("MultiHeadAttention(6, 4)", "multiple of num_heads"),
        ("MultiHeadAttention(2, 1)(ones([3, 2]), attn_mask=ones([3]))", "2 or 3 axes"),
        ("MultiHeadAttention(2, 1)(ones([1, 2]), attn_mask=[[1]])", "bools or floats"),
        ("LSTM(2, 2, proj_size=2)", "below hidden_size"),
        ("GRU(2, 3, proj_size=2)", "only an LSTM"),
        ("LSTM(2, 3)(ones([4, 1, 2]), ones([1, 1, 3]))", r"the pair \(h, c\)"),
        ("GRU(2, 3, 2)(ones([4, 1, 2]), ones([1, 2, 3]))", r"must be \[2, 1, 3\]"),
        ("Sequential([ReLU()])", "unpack the list"),
        ("Sequential(ReLU)", r"write ReLU\(...\)"),
    ],
)
def test_mistakes_are_named(program, code, message):
    with pytest.raises(og.Error, match=message) as caught:
        eval(code, {**vars(nn), "ones": og.ones})
    assert "built at" in str(caught.value)


def test_an_embedding_can_scale_its_gradient_by_frequency(exe):
    with og.program_guard(og.Program()) as program:
        table = og.nn.Embedding(4, 1, 3, scale_grad_by_freq=True, weight_initializer=0)
        rows = table(og.data("ids", ["batch", 3], "int64"))
        og.optimizer.SGD(1).minimize(og.sum(rows * [[[1], [2], [3]], [[4], [5], [9]]]))
    exe.run(program, {"ids": [[0, 2, 0], [3, 0, 2]]})
    np.testing.assert_allclose(table.state_dict()["weight"], [[-3], [0], [-5.5], [0]], rtol=1e-6)


def test_norms_can_go_without_a_bias():
    with og.program_guard(og.Program()):
        for layer in (og.nn.BatchNorm1d(4, bias=False), og.nn.GroupNorm(2, 4, bias=False)):
            assert [name for name, _ in layer.named_parameters()] == ["weight"]
