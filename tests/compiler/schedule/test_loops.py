"""Control flow: what may leave a loop, and what must stay in it."""

import opgraph as og


def test_a_product_packs_its_carry_on_every_trip(fed, agree):
    agree(og.scan(lambda h, _: (og.tanh(h @ h), None), fed(3, 3), length=3)[0])


def test_a_product_packs_its_slice_on_every_trip(fed, agree):
    agree(og.scan(lambda h, row: (og.tanh(h @ row), None), fed(3, 3), fed(4, 3, 3))[0])
