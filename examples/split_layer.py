"""Splits a hidden layer across ranks by hand: `mpiexec -n 2 python examples/split_layer.py`.

Each rank holds some of the hidden units, and some rows of the batch. `all_gather` shows every rank
all rows, and `reduce_scatter` adds up the units' contributions and deals the rows out again. The
backward pass has the same two collectives the other way round, and no weight ever travels.
"""

import sys

import numpy as np

import opgraph as og

FEATURES, HIDDEN, ROWS, STEPS = 8, 64, 96, 200


def train(x, y, first, second, split):
    """The loss at each step, from the given rows and first weights."""
    with og.program_guard(og.Program()) as program:
        rows, targets = og.data("x", ["rows", FEATURES]), og.data("y", ["rows", 1])
        up, down = (og.create_parameter(w.shape, initializer=w) for w in (first, second))
        if split:
            predictions = og.reduce_scatter(og.tanh(og.all_gather(rows) @ up) @ down)
        else:
            predictions = og.tanh(rows @ up) @ down
        # Gradients are those of the sum of all ranks' losses, so each has only its own rows'.
        loss = og.sum((predictions - targets) ** 2) / ROWS
        og.optimizer.SGD(0.02, momentum=0.9).minimize(loss)
        total = og.all_reduce(loss) if split else loss
    exe = og.Executor()
    return np.array([exe.run(program, {"x": x, "y": y}, [total])[0] for _ in range(STEPS)])


def main():
    rank, ranks = og.distributed.get_rank(), og.distributed.get_world_size()
    if HIDDEN % ranks or ROWS % ranks:
        sys.exit(f"{ranks} ranks cannot divide {HIDDEN} units and {ROWS} rows evenly")
    generator = np.random.default_rng(0)
    x = generator.normal(size=(ROWS, FEATURES))
    y = np.sin(x[:, :1]) * x[:, 1:2]
    first = generator.normal(0, 0.3, (FEATURES, HIDDEN))
    second = generator.normal(0, 0.1, (HIDDEN, 1))

    def own(array, axis=0):
        return np.split(array, ranks, axis)[rank]

    losses = train(own(x), own(y), own(first, 1), own(second), split=True)
    if rank == 0:
        whole = train(x, y, first, second, split=False)
        np.testing.assert_allclose(losses, whole, rtol=1e-3)
        print(f"{ranks} ranks with {HIDDEN // ranks} of the {HIDDEN} hidden units each")
        print(
            f"loss {losses[0]:.4f} -> {losses[-1]:.4f}; unsplit, {whole[0]:.4f} -> {whole[-1]:.4f}"
        )


if __name__ == "__main__":
    main()
