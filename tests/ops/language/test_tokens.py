"""`sample_token` draws with the chances that its settings leave."""

import numpy as np
import pytest

import opgraph as og

CHANCES = np.array([0.15, 0.5, 0.05, 0.3, 0])
with np.errstate(divide="ignore"):
    LOGITS = np.log(CHANCES).astype("float32")


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3, 0]),
        ({"top_k": 99, "top_p": 0.81}, [15, 50, 0, 30, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.81}, [0, 5, 0, 3, 0]),  # It counts among those three.
    ],
)
@pytest.mark.parametrize("fed", [False, True], ids=["numbers", "variables"])
def test_frequencies(program, settings, weights, fed):
    feed = {name: value for name, value in settings.items() if fed and name != "top_k"}
    settings = settings | {name: og.data(name, []) for name in feed}
    tokens = og.sample_token(og.expand(og.constant(LOGITS), [20_000, 5]), **settings)
    counts = np.bincount(og.Executor().run(program, feed, [tokens])[0], minlength=5)
    shares = weights / np.sum(weights)
    deviations = np.sqrt(20_000 * shares * (1 - shares))  # of a binomial count
    assert (abs(counts - 20_000 * shares) <= 4 * deviations).all()


def test_a_fed_setting_is_checked(program, exe):
    token = og.sample_token(LOGITS, og.data("heat", []))
    with pytest.raises(og.RunError, match="temperature cannot be -1"):
        exe.run(program, {"heat": -1}, [token])
