"""Where buffers lie in the arena, against the definition."""

import itertools
import random

from opgraph.compiler.ir.loops import Buffer
from opgraph.executor.arena import place_buffers
from opgraph.framework.types.dtypes import UINT8


def test_buffers_that_live_together_never_overlap():
    for seed in range(200):
        rng = random.Random(seed)
        buffers = [Buffer("b", UINT8, rng.choice([0, 1, 64, 65, 1000])) for _ in range(15)]
        lives = {b: tuple(sorted(rng.choices(range(10), k=2))) for b in buffers}
        offsets, total = place_buffers(lives, {b: b.size for b in buffers})
        assert all(offsets[b] % 64 == 0 and offsets[b] + b.size <= total for b in buffers)
        for a, b in itertools.combinations(buffers, 2):
            if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
                assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]
