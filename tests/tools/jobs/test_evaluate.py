"""`opgraph evaluate`, against scikit-learn's measures."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

import opgraph as og

RNG = np.random.default_rng(0)


def saved(scores, labels, loss):
    """A program whose scores are its input, and data.npz for it."""
    with og.program_guard(og.Program()) as program:
        x = og.data("x", ["batch", *scores.shape[1:]], "float64")
        y = og.data("y", ["batch", *labels.shape[1:]], labels.dtype)
        one = og.create_parameter([], "float64", initializer=1)
        og.optimizer.SGD(0.1).minimize(loss(x * one, y))
    og.save(program, "m.opg")
    np.savez("data.npz", x=scores, y=labels)


def assert_classes(found, labels, guesses):
    precision, recall, _, support = metrics.precision_recall_fscore_support(
        labels, guesses, zero_division=0
    )
    assert found["accuracy"] == metrics.accuracy_score(labels, guesses)
    assert found["confusion_matrix"] == metrics.confusion_matrix(labels, guesses).tolist()
    for name, expected in {"precision": precision, "recall": recall, "support": support}.items():
        assert list(found[name].values()) == pytest.approx(expected)


@pytest.mark.parametrize("options", ["", "--batch-size 7"])
@pytest.mark.parametrize(
    "loss", [og.cross_entropy, lambda x, y: og.nll_loss(og.log_softmax(x, -1), y)]
)
def test_several_classes(done, loss, options):
    labels = RNG.integers(4, size=100)
    scores = RNG.integers(3, size=(100, 4)) + np.eye(4)[labels] * 1.5 - [0, 0, 0, 9]  # with ties
    saved(scores, labels, loss)
    found, chances = done(f"evaluate m.opg --feed data.npz --json {options}"), softmax(scores, 1)
    assert found["loss"] == pytest.approx(metrics.log_loss(labels, chances))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(labels, chances, multi_class="ovr"))
    assert_classes(found, labels, scores.argmax(1))


@pytest.mark.parametrize(
    "loss",
    [og.binary_cross_entropy_with_logits, lambda x, y: og.binary_cross_entropy(og.sigmoid(x), y)],
)
def test_one_logit(done, loss):
    labels = RNG.integers(2, size=100).astype(float)
    saved(scores := (labels + RNG.normal(-0.5, 1, 100)).round(1), labels, loss)
    found = done("evaluate m.opg --feed data.npz --json")
    assert found["loss"] == pytest.approx(metrics.log_loss(labels, expit(scores)))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert_classes(found, labels, scores > 0)


def test_ignored_labels_do_not_count(done):
    saved(np.eye(3), np.array([0, -100, 1]), og.cross_entropy)
    found = done("evaluate m.opg --feed data.npz --json")
    assert (found["loss"], found["accuracy"]) == pytest.approx((np.log(np.e + 2) - 0.5, 0.5))


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 3)])
def test_a_regression(done, shape):
    targets = RNG.normal(size=shape) * np.arange(1, 1 + np.prod(shape[1:]))
    saved(scores := targets + RNG.normal(size=shape), targets, og.mse_loss)
    found = done("evaluate m.opg --feed data.npz --batch-size 16 --json")
    assert found == pytest.approx(
        {
            "rows": 50,
            "loss": metrics.mean_squared_error(targets, scores),
            "rmse": metrics.root_mean_squared_error(targets, scores),
            "mae": metrics.mean_absolute_error(targets, scores),
            "r2": metrics.r2_score(targets, scores),
        }
    )


def test_what_is_printed(done):
    saved(np.eye(2)[[0, 0, 1]], np.array([0, 1, 1]), og.cross_entropy)
    lines = [x.split() for x in done("evaluate m.opg --feed data.npz").splitlines()]
    for expected in ("accuracy 0.66667", "AUC 0.75", "1 1.0000 0.5000 2", "0 1 0", "1 1 1"):
        assert expected.split() in lines


def test_a_fixed_batch_need_not_divide_the_rows(done):
    with og.program_guard(og.Program()) as program:
        (og.data("x", [4, 3]) * 2).named("logits")
    og.save(program, "m.opg")
    np.savez("data.npz", x=(x := RNG.normal(size=(10, 3))), label=(y := np.arange(10) % 3))
    found = done("evaluate m.opg --feed data.npz --classify --json")
    assert found["loss"] == pytest.approx(metrics.log_loss(y, softmax(2 * x, 1)), 1e-5)
    assert_classes(found, y, x.argmax(1))


ENDS = {
    "clipped": lambda x: og.clip(og.softmax(x, 1), 0.05, 0.95),
    "exp of the log": lambda x: og.exp(og.log_softmax(x, 1)),
    "spelled out": lambda x: (powers := og.exp(x)) / og.sum(powers, 1, keepdims=True),
    "ensemble": lambda x: (og.softmax(x, 1) + og.softmax(3 * x, 1)) / 2,
    "second of two": lambda x: og.softmax(x, 1)[:, 1],
    "sigmoid": lambda x: og.sigmoid(x[:, :1]),
}


@pytest.mark.parametrize("end", ENDS)
def test_probabilities_are_not_taken_for_logits(done, end):
    with og.program_guard(og.Program()) as program:
        ENDS[end](og.data("x", ["batch", 2], "float64")).named("out")
    og.save(program, "m.opg")
    np.savez("data.npz", x=RNG.normal(size=(20, 2)), label=(labels := np.arange(20) % 2))
    own = np.reshape(done("run m.opg --feed x=data.npz --json")["out"], (20, -1))[:, -1]
    found = done("evaluate m.opg --feed data.npz --classify --json")
    assert found["loss"] == pytest.approx(metrics.log_loss(labels, own))
    top = done("run m.opg --feed x=data.npz --top 1 --json")
    assert top["class_1"] == (own > 0.5).astype(int).astype(str).tolist()
    assert top["probability_1"] == pytest.approx(np.maximum(own, 1 - own))


def test_more_classes_than_the_program_has(refused):
    saved(np.zeros(3), np.arange(3.0), og.binary_cross_entropy_with_logits)
    assert "label 2 is none of the program's 2 classes" in refused("evaluate m.opg --feed data.npz")
    np.savez("data.npz", x=np.zeros(3), y=["a", "b", "c"])
    line = "train m.opg --feed data.npz --epochs 1 -o out.opg"
    assert "has 2 classes, but the labels have 3" in refused(line)


def test_a_loss_of_its_own_is_all_there_is(done):
    assert done("evaluate model.opg --feed x=x.npy y=y.npy --json") == {"rows": 2, "loss": -22}


def test_a_forward_only_program_needs_to_be_told_its_task(done, refused, net):
    program = net(2, 3)
    np.save("y.npy", [2, 0])
    line = "evaluate net.opg --feed x=x.npy label=y.npy"
    assert "--classify or --regress" in refused(line)
    (scores,) = og.Executor(compile=False).run(program, {"x": np.load("x.npy")}, ["out"])
    expected = metrics.log_loss([2, 0], softmax(scores, 1), labels=range(3))
    assert done(f"{line} --classify --json")["loss"] == pytest.approx(expected)
