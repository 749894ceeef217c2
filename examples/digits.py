"""Saves a classifier of handwritten digits, then trains and runs it with the `opgraph` command.

The data is scikit-learn's copy of the UCI digits (E. Alpaydin and C. Kaynak): 1,797 images of
8 x 8 pixels.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opgraph as og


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


def write_table(path, images, labels):
    header = ",".join([*(f"p{pixel}" for pixel in range(64)), "label"])
    np.savetxt(path, np.column_stack([images, labels]), "%d", ",", header=header, comments="")


def opgraph(folder, line):
    """Run the command in a process that has the files in `folder` and nothing else."""
    print(f"$ opgraph {line}", flush=True)
    command = [sys.executable, "-P", "-m", "opgraph.tools", *line.split()]
    subprocess.run(command, cwd=folder, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="where files go")
    parser.add_argument("--epochs", type=int, default=40)
    options = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )
    folder = options.folder
    folder.mkdir(parents=True, exist_ok=True)
    og.save(build(), folder / "untrained.opg")
    write_table(folder / "train.csv", train_images, train_labels)
    write_table(folder / "test.csv", test_images, test_labels)
    print(f"Wrote untrained.opg, train.csv and test.csv to {folder}")

    opgraph(
        folder,
        "train untrained.opg --feed x=train.csv:p0..p63 --feed y=train.csv:label "
        f"--batch-size 32 --epochs {options.epochs} --output digits.opg",
    )
    opgraph(folder, "run digits.opg --feed x=test.csv:p0..p63 --fetch digit --output digits.npy")
    right = np.load(folder / "digits.npy") == test_labels
    print(f"Held-out accuracy: {right.mean():.1%} ({right.sum()} of {right.size} images)")


if __name__ == "__main__":
    main()
