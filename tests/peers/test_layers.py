"""Each layer against PyTorch's: names, shapes, first values, outputs, gradients and statistics."""

import numpy as np
import pytest
import torch

import opgraph as og

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape)


def flat(value):
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in flat(item)]
    return [] if value is None else [value]


def mapped(function, value):
    if isinstance(value, tuple):
        return tuple(mapped(function, item) for item in value)
    return function(value) if isinstance(value, np.ndarray) else value


def case(constructor, *inputs, **keywords):
    return pytest.param(constructor, inputs, keywords, id="-".join([constructor, *keywords]))


IMAGE, SIGNAL, STEPS = floats(2, 4, 7, 6), floats(2, 4, 9), floats(5, 2, 4)
VOLUME = floats(2, 4, 3, 5, 4)
IDS, CLASSES = np.array([[1, 0, 4], [4, 4, 2]]), np.array([1, 0, 3])
KEYS = floats(3, 2, 4)
LATER = np.triu(np.ones((5, 5), bool), 1)
PADDED = np.array([[False, False, True], [False, True, True]])
CASES = [
    case("Linear(4, 3)", STEPS),
    case("Linear(4, 3, bias=False)", floats(4)),
    case("Conv1d(4, 6, 3, 2, 1, groups=2)", SIGNAL),
    case("Conv1d(4, 2, 4, padding='same', padding_mode='replicate')", SIGNAL),
    case("Conv2d(4, 3, (3, 2), (2, 1), (1, 0), (1, 2), bias=False)", IMAGE),
    case("Conv2d(4, 4, 3, padding='same', groups=4)", IMAGE),
    case("Conv2d(4, 2, 3, padding=(2, 1), padding_mode='reflect')", IMAGE),
    case("ConvTranspose2d(4, 6, 3, 2, 1, 1, 2)", IMAGE),
    case("Conv3d(4, 2, (2, 3, 3), (1, 2, 1), (1, 2, 0), padding_mode='circular')", VOLUME),
    case("ConvTranspose1d(4, 2, 3, 2)", SIGNAL),
    case("ConvTranspose3d(4, 6, 2, (2, 1, 1), (0, 1, 0), (1, 0, 0), 2)", VOLUME),
    case("BatchNorm3d(4)", VOLUME),
    case("PReLU(4)", IMAGE),
    case("PReLU(init=0.1)", STEPS),
    case("BatchNorm1d(4)", floats(5, 4)),
    case("BatchNorm1d(4, momentum=None, affine=False)", SIGNAL),
    case("BatchNorm2d(4, 1e-3, 0.3)", IMAGE),
    case("BatchNorm2d(4).eval()", IMAGE),
    case("BatchNorm2d(4, track_running_stats=False).eval()", IMAGE),
    case("LayerNorm([7, 6])", IMAGE),
    case("LayerNorm(4, bias=False)", STEPS),
    case("RMSNorm(4)", STEPS),
    case("GroupNorm(2, 4)", IMAGE),
    case("Embedding(5, 3, -1)", IDS),
    case("EmbeddingBag(5, 3, padding_idx=4)", IDS),
    case("EmbeddingBag(5, 3, mode='sum')", IDS.ravel(), np.array([0, 2, 2]), floats(6)),
    case("EmbeddingBag(5, 3, mode='max', include_last_offset=True)", IDS[0], np.array([0, 1, 3])),
    case("LSTM(4, 3)", STEPS),
    case("LSTM(4, 3, 2, bidirectional=True)", STEPS, (floats(4, 2, 3), floats(4, 2, 3))),
    case("LSTM(4, 3, 2, False, True, proj_size=2)", STEPS),
    case("LSTM(4, 3, batch_first=True)", STEPS[:, 0], (floats(1, 3), floats(1, 3))),
    case("GRU(4, 3, 2, batch_first=True, bidirectional=True)", STEPS, floats(4, 5, 3)),
    case("GRU(4, 3, 2, bias=False, dropout=0.5).eval()", STEPS),
    case("RNN(4, 3, 2, 'relu')", STEPS),
    case("LSTMCell(4, 3)", STEPS[0], (floats(2, 3), floats(2, 3))),
    case("GRUCell(4, 3)", STEPS[0]),
    case("MultiheadAttention(4, 2)", STEPS, STEPS, STEPS),
    case("MultiheadAttention(4, 2)", STEPS, STEPS, STEPS, attn_mask=LATER, need_weights=False),
    case("MultiheadAttention(4, 2)", STEPS, KEYS, KEYS, attn_mask=floats(4, 5, 3)),
    case("MultiheadAttention(4, 2)", STEPS, KEYS, KEYS, key_padding_mask=PADDED),
    case("MultiheadAttention(4, 2)", STEPS[:, 0], KEYS[:, 0], KEYS[:, 1], None, True, None, False),
    case("MultiheadAttention(4, 2)", STEPS[:, 0], KEYS[:, 0], KEYS[:, 1], PADDED[0], False),
    case("MultiheadAttention(4, 2, 0, True, True, True)", STEPS, KEYS, KEYS, PADDED),
    case(
        "MultiheadAttention(4, 2, bias=False, kdim=3, vdim=5, batch_first=True)",
        STEPS,
        floats(5, 6, 3),
        floats(5, 6, 5),
        need_weights=False,
    ),
    case("TransformerEncoderLayer(4, 2, 6, 0)", STEPS, LATER, is_causal=True),
    case("TransformerEncoderLayer(4, 2, 6, 0, 'gelu', 1e-2, True, True, False)", STEPS),
    case("TransformerEncoderLayer(4, 1, 6).eval()", KEYS[:, 0], src_key_padding_mask=PADDED[0]),
    case("TransformerDecoderLayer(4, 2, 6, 0)", STEPS, KEYS, LATER, None, None, PADDED),
    case("TransformerDecoderLayer(4, 2, 6, 0, norm_first=True)", STEPS, KEYS, None, floats(5, 3)),
    case(
        "Transformer(4, 2, 2, 2, 6, 0)",
        *(
            KEYS,
            STEPS,
            floats(3, 3),
            floats(5, 5),
            floats(5, 3),
            floats(2, 3),
            floats(2, 5),
            floats(2, 3),
        ),
    ),
    case("Transformer(4, 2, 1, 2, 6, batch_first=True, bias=False).eval()", STEPS, STEPS[:, :1]),
    case("MaxPool1d(3, 2, 1)", SIGNAL),
    case("MaxPool2d(2, None, 0, 1, False, True)", IMAGE),
    case("AvgPool1d(2)", SIGNAL),
    case("AvgPool2d(3, 2, 1, True, False)", IMAGE),
    case("AdaptiveAvgPool1d(4)", SIGNAL),
    case("AdaptiveAvgPool2d((3, None))", IMAGE),
    case("AdaptiveMaxPool1d(1)", SIGNAL),
    case("AdaptiveMaxPool2d(2)", IMAGE),
    case("MaxPool3d(2, 1, 1, 1, True)", VOLUME),
    case("AvgPool3d(2, None, 1, True, True, 3)", VOLUME),
    case("AdaptiveAvgPool3d((2, None, 3))", VOLUME),
    case("AdaptiveMaxPool3d(2, True)", VOLUME),
    case("PixelShuffle(2)", IMAGE),
    case("PixelUnshuffle(3)", IMAGE[:, :, :6]),
    case("Upsample(scale_factor=2, mode='bilinear')", IMAGE),
    *(
        case(constructor, STEPS)
        for constructor in [
            *("ReLU()", "LeakyReLU(0.2)", "ELU(0.5)", "GELU()", "GELU('tanh')", "SiLU()"),
            *("Hardswish()", "Softplus(2)", "Sigmoid()", "Tanh()", "Softmax(dim=1)"),
            *("LogSoftmax(0)", "GLU()", "Flatten()", "Flatten(0, 1)", "Identity(3)"),
            "Dropout().eval()",
        ]
    ),
    case("MSELoss(reduction='sum')", KEYS, floats(3, 2, 4)),
    case("L1Loss()", KEYS, floats(3, 2, 4)),
    case("HuberLoss('none', 0.5)", KEYS, floats(3, 2, 4)),
    case("KLDivLoss(reduction='batchmean', log_target=True)", KEYS, floats(3, 2, 4)),
    case("BCEWithLogitsLoss()", KEYS, RNG.random((3, 2, 4))),
    case("CTCLoss(3, 'sum')", STEPS, IDS % 3, (5, 4), (2, 1)),
    case("NLLLoss(ignore_index=0)", KEYS[:, 0], CLASSES),
    case("CrossEntropyLoss(label_smoothing=0.1)", KEYS[:, 0], CLASSES),
]


def both(constructor):
    """The layer in both frameworks, in float64 and with the same random weights."""
    torch.manual_seed(0)
    peer = eval(constructor, vars(torch.nn).copy()).double()
    for parameter in peer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    typed = constructor.replace(").", ", dtype='float64').") if ")." in constructor else None
    typed = typed or constructor[:-1] + ", dtype='float64')"
    layer = eval(typed if peer.state_dict() else constructor, vars(og.nn).copy())
    layer.load_state_dict({name: value.numpy() for name, value in peer.state_dict().items()})
    return layer, peer


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("constructor", "inputs", "keywords"), CASES)
def test_layer(exe, constructor, inputs, keywords):
    compare(exe, lambda: both(constructor), inputs, keywords)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    ("constructor", "x", "name", "dim"),
    [
        ("Linear(4, 3)", STEPS, "weight", 0),
        ("Linear(4, 3)", STEPS, "bias", 0),
        ("Conv1d(4, 6, 3)", SIGNAL, "weight", 2),
        ("Conv2d(4, 3, 2)", IMAGE, "weight", None),
        ("Conv2d(4, 3, 2)", IMAGE, "weight", -1),
        ("ConvTranspose1d(4, 2, 3)", SIGNAL, "weight", -2),
        ("GRU(4, 3)", STEPS, "weight_hh_l0", 0),
    ],
    ids=lambda value: "x" if isinstance(value, np.ndarray) else None,
)
def test_weight_norm(exe, constructor, x, name, dim):
    def normalized():
        layer, peer = both(constructor)
        return og.nn.weight_norm(layer, name, dim), torch.nn.utils.weight_norm(peer, name, dim)

    compare(exe, normalized, (x,), {})


def test_weight_norm_exchanges_weights_with_a_parametrization(program):
    peer = torch.nn.Sequential(torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 3)))
    model = og.nn.Sequential(og.nn.weight_norm(og.nn.Linear(4, 3)))
    model.load_state_dict({name: x.numpy() for name, x in peer.state_dict().items()})
    program.scope["0.weight_g"] *= 2
    (weight,) = og.Executor(compile=False).run(program, {}, [model[0].weight])
    np.testing.assert_allclose(weight, 2 * peer[0].weight.detach(), 1e-6)
    peer.load_state_dict({name: torch.tensor(x) for name, x in og.to_state_dict(program).items()})
    np.testing.assert_allclose(weight, peer[0].weight.detach(), 1e-6)


def compare(exe, make_both, inputs, keywords):
    program, feed, tensors = og.Program(), {}, {}

    def fed(array):
        if (name := f"input{id(array)}") not in feed:
            feed[name] = array
            og.data(name, array.shape, array.dtype)
        return program.var(name)

    def as_tensor(array):
        return tensors.setdefault(id(array), torch.tensor(array))

    def call(layer, convert):
        given = {name: mapped(convert, value) for name, value in keywords.items()}
        return flat(layer(*mapped(convert, inputs), **given))

    with og.program_guard(program):
        layer, peer = make_both()
        outputs, expected = call(layer, fed), call(peer, as_tensor)
        assert list(dict(layer.named_parameters())) == list(dict(peer.named_parameters()))
        if layer.parameters():
            weights = [floats(*x.shape) for x in expected]
            outputs += og.gradients(outputs, layer.parameters(), weights)
            expected += torch.autograd.grad(
                expected, list(peer.parameters()), [torch.tensor(w) for w in weights]
            )
    for found, wanted in zip(exe.run(program, feed, outputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted.detach().numpy(), 1e-9, 1e-10, strict=True)
    for name, value in layer.state_dict().items():
        np.testing.assert_allclose(value, peer.state_dict()[name].numpy(), 1e-9, strict=True)


@pytest.mark.parametrize(
    "constructor",
    [
        "Linear(30, 2000)",
        "Conv2d(8, 2000, 3, groups=2)",
        "ConvTranspose2d(8, 2000, 3)",
        "Embedding(100, 100, 0)",
        "GRU(5, 700)",
        "MultiheadAttention(64, 4)",
        "Transformer(64, 4, 1, 1, 2000, batch_first=True)",
        "BatchNorm2d(3)",
        "LayerNorm(3)",
        "PReLU(3)",
    ],
)
def test_first_values_have_the_same_distribution(constructor):
    torch.manual_seed(0)
    with og.program_guard(og.Program()):
        found = eval(constructor, vars(og.nn).copy()).state_dict()
    levels = [0.02, 0.25, 0.5, 0.75, 0.98]
    for name, value in eval(constructor, vars(torch.nn).copy()).state_dict().items():
        if name.endswith("linear2.bias"):  # It has too few elements to tell.
            continue
        wanted = np.quantile(value.numpy(), levels)
        np.testing.assert_allclose(np.quantile(found[name], levels), wanted, 0, 0.1 * wanted[-1])
