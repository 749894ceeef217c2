"""A Wasserstein GAN that learns a normal distribution: two optimizers that take turns.

The critic's weights are clipped after each of its steps, and the samples are drawn with a moving
average of the generator's weights.
"""

import argparse

import numpy as np
from rich.progress import track

import opgraph as og
from opgraph import nn

MEAN, DEVIATION, BATCH = 2.0, 0.5, 128


def build():
    program = og.Program(seed=0)
    with og.program_guard(program):
        generator = nn.Linear(1, 1)
        critic = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1, bias=False))
        real, fake = og.data("real", ["batch", 1]), generator(og.randn([BATCH, 1]))
        score = og.mean(critic(fake))

        critic_loss = (score - og.mean(critic(real))).named("critic_loss")
        og.optimizer.RMSProp(5e-3).minimize(critic_loss, critic.parameters())
        for weight in critic.parameters():
            og.assign(weight, og.clip(og.next_value(weight), -0.5, 0.5))

        generator_loss = (-score).named("generator_loss")
        og.optimizer.RMSProp(5e-3).minimize(generator_loss, generator.parameters())
        og.optimizer.ExponentialMovingAverage(0.99).update(generator.parameters())
        generator(og.randn([10_000, 1])).named("samples")
    return program


def train(program, rounds):
    """Each clone takes one side's step. They share the program's state, so saving it keeps all."""
    critic_step = program.clone(minimizing="critic_loss")
    generator_step = program.clone(minimizing="generator_loss")
    exe, random = og.Executor(), np.random.default_rng(0)
    for _ in track(range(rounds), description="Training"):
        for _ in range(5):
            exe.run(critic_step, {"real": random.normal(MEAN, DEVIATION, (BATCH, 1))})
        exe.run(generator_step)
    with og.optimizer.ExponentialMovingAverage.of(program).apply():
        (samples,) = exe.run(program.clone(for_test=True), {}, ["samples"])
    return samples.mean(), samples.std()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    mean, deviation = train(build(), parser.parse_args().rounds)
    print(f"Mean {mean:.2f} and deviation {deviation:.2f}; the data has {MEAN} and {DEVIATION}")
