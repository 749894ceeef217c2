"""A physics-informed network: solves a damped oscillator from its equation, with no data.

The equation is u'' + 2 d u' + w^2 u = 0 with u(0) = 1 and u'(0) = 0. The loss holds two derivatives
of the network for its input, so training takes a third.
"""

import argparse

import numpy as np
from rich.progress import track

import opgraph as og
from opgraph import nn

DAMPING, FREQUENCY = 1.0, 2 * np.pi  # d and w


def closed_form(t):
    ringing = np.sqrt(FREQUENCY**2 - DAMPING**2)
    return np.exp(-DAMPING * t) * (np.cos(ringing * t) + DAMPING / ringing * np.sin(ringing * t))


def build(steps):
    program = og.Program(seed=0)
    with og.program_guard(program):
        t = og.data("t", ["points", 1])
        net = nn.Sequential(
            nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )
        # This form meets both initial conditions, whatever the weights are.
        u = (1 + og.tanh(4 * t) ** 2 * net(4 * t - 2)).named("u")
        (velocity,) = og.gradients(u, t)
        (acceleration,) = og.gradients(velocity, t)
        residual = (acceleration + 2 * DAMPING * velocity) / FREQUENCY**2 + u
        loss = og.mean(residual**2).named("loss")
        og.optimizer.Adam(og.optimizer.CosineAnnealingLR(1e-2, steps)).minimize(loss)
    return program


def solve(steps):
    """The largest error from t = 0 to 1, after training."""
    program, exe = build(steps), og.Executor()
    points = np.linspace(0, 1, 64)[:, None]
    for _ in track(range(steps), description="Training"):
        exe.run(program, {"t": points})
    grid = np.linspace(0, 1, 1001)[:, None]
    (u,) = exe.run(program.clone(for_test=True), {"t": grid}, ["u"])
    return np.abs(u - closed_form(grid)).max()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    print(f"Largest error against the closed form: {solve(parser.parse_args().steps):.1e}")
