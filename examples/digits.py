"""Trains a classifier on handwritten digits, saves it, and runs the file with `opgraph run`.

The data is scikit-learn's copy of the UCI digits (E. Alpaydin and C. Kaynak): 1,797 images of
8 x 8 pixels.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from rich.progress import Progress, TextColumn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opgraph as og

BATCH = 32


def build():
    program = og.Program(seed=0)
    with og.program_guard(program):
        x = og.data("x", ["batch", 64], "float32")
        y = og.data("y", ["batch"], "int64")
        hidden = og.relu(og.nn.Linear(64, 128)(x / 16))
        logits = og.nn.Linear(128, 10)(hidden).named("logits")
        og.argmax(logits, axis=1).named("digit")
        loss = og.cross_entropy(logits, y).named("loss")
        og.optimizer.Adam(3e-3).minimize(loss)
    return program


def train(program, images, labels, epochs):
    exe = og.Executor(og.CPUPlace())
    rng = np.random.default_rng(0)
    with Progress(*Progress.get_default_columns(), TextColumn("{task.fields[loss]}")) as progress:
        task = progress.add_task("Training", total=epochs, loss="")
        for _ in range(epochs):
            order, losses = rng.permutation(len(images)), []
            for start in range(0, len(order), BATCH):
                rows = order[start : start + BATCH]
                losses += exe.run(program, {"x": images[rows], "y": labels[rows]}, ["loss"])
            progress.update(task, advance=1, loss=f"loss {np.mean(losses):.4f}")


def predict_by_command(model, images):
    """The digits that `opgraph run` sees, in a process that has the saved file and nothing else."""
    inputs, results = model.with_name("images.npy"), model.with_name("results.npz")
    np.save(inputs, images)
    arguments = ["run", f"{model}", "--feed", f"x={inputs}", "--fetch", "digit"]
    arguments += ["--output", f"{results}"]
    print(f"$ opgraph {shlex.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-P", "-m", "opgraph.tools", *arguments], check=True)
    with np.load(results) as arrays:
        return arrays["digit"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="where files go")
    parser.add_argument("--epochs", type=int, default=40)
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )
    program = build()
    train(program, train_images, train_labels, options.epochs)

    options.folder.mkdir(parents=True, exist_ok=True)
    model = options.folder / "digits.opg"
    og.save(program, model)
    print(f"Saved {model}")

    right = predict_by_command(model, test_images) == test_labels
    print(f"Held-out accuracy: {right.mean():.1%} ({right.sum()} of {right.size} images)")


if __name__ == "__main__":
    main()
