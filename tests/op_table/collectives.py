"""With one rank a collective changes nothing. tests/distributed has them on more."""

import opgraph as og

from . import Case, Refusal, booleans, integers, normal


def same(x):
    return x


ROWS = [
    Case("all_reduce", og.all_reduce, [normal(3, 2)], same, named=[0], edges=[[normal(0, 2)]]),
    Case("all_reduce_bytes", og.all_reduce, [integers(0, 9, 3, dtype="uint8")], same),
    Case("all_gather", lambda x: og.all_gather(x, 1), [normal(3, 2)], same, named=[0]),
    Case("all_gather_bools", og.all_gather, [booleans(3)], same),
    Case("reduce_scatter", og.reduce_scatter, [normal(4, 2)], same, named=[0]),
    Case("broadcast", og.broadcast, [normal(2, 3)], same),
    Refusal("sum_of_bools", og.all_reduce, [booleans(3)], ["all_reduce", "bool"]),
    Refusal("gather_of_a_number", og.all_gather, [normal()], ["no axes"]),
    Refusal("no_such_rank", lambda x: og.broadcast(x, 1), [normal(2)], ["rank 1", "which is 1"]),
]
