"""Ways to use three ids on a [10, 4] table, for the tests of bad indices on each device."""

import opgraph as og

LOOKUPS = {
    "plain": og.embedding,
    "in a branch": lambda ids, w: og.cond(
        og.sum(w) < 1e9, lambda: og.embedding(ids, w), lambda: og.zeros([3, 4])
    ),
    "in a loop": lambda ids, w: og.scan(lambda h, i: (h + w[i], None), og.zeros([4]), ids)[0],
    "scatter": lambda ids, w: og.index_add(w, 0, ids, og.ones([3, 4])),
}
