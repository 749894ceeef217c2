"""The smallest programs on which compiled code would go wrong without a special provision."""

import numpy as np
import pytest

import opgraph as og


def test_a_dim_may_be_named_step(fed, agree):
    x, total = fed("step", step=5), og.create_global_var([], 0.0)
    og.assign(total, total + og.sum(x))
    agree(x * 2, steps=2)
