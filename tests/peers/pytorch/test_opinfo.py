"""A slice of `opinfo_suite.py`, and that its judge finds what is wrong."""

import pytest
import torch
from peers.pytorch import opinfo_suite as suite

import opgraph as og
from opgraph.interop.torch import table

LISTED = suite.LISTED.read_text("utf-8").split()


@pytest.mark.parametrize("name", LISTED[::20])
def test_a_listed_op_is_right(name):
    outcome, _ = suite.judge(name, most=4, most_others=0)
    assert outcome.verdict == "right", outcome.detail


def test_the_listed_ops_are_in_opinfo():
    assert set(LISTED) <= suite.OPS.keys()


def test_an_op_that_we_lack_is_refused_by_name():
    outcome, _ = suite.judge("special.airy_ai", most=1, most_others=0)
    assert outcome.verdict == "refused" and "aten.special_airy_ai" in outcome.detail


def redrawn_for_the_gradient(x, p, training):
    other = og.dropout(x, p, training)
    return og.stop_gradient(og.dropout(x, p, training)) + (other - og.stop_gradient(other))


@pytest.mark.parametrize(
    ("name", "op", "planted", "verdict"),
    [
        ("sin", "sin", lambda x: og.sin(x) * 1.0001, "wrong"),
        ("sin", "sin", lambda x: og.stop_gradient(og.sin(x)), "wrong"),
        ("sin", "sin", lambda x: [][0], "crashed"),
        ("randn_like", "randn_like", lambda x: og.randn(x.shape) * 1.5, "wrong"),
        ("nn.functional.dropout2d", "feature_dropout", og.dropout, "wrong"),
        ("nn.functional.dropout", "dropout", redrawn_for_the_gradient, "wrong"),
    ],
)
def test_a_planted_fault_is_found(name, op, planted, verdict, monkeypatch):
    og.from_torch(torch.nn.Identity(), (torch.ones(1),))  # This fills the table.
    monkeypatch.setitem(table._CONVERTERS, op, table.Converter(planted, (), decomposes=False))
    assert suite.judge(name, most_others=0)[0].verdict == verdict
