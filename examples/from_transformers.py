"""Fine-tunes a published ResNet-18 on handwritten digits, and gives it back to transformers.

It needs `pip install ".[examples,torch]" transformers`, and downloads 47 MB.
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import AutoModelForImageClassification

import opgraph as og

MODEL = "microsoft/resnet-18"
BATCH = 32


def load_data():
    """Images to train and to test on, then their labels. Each is blown up to 32 x 32 in RGB."""
    digits = load_digits()
    images = np.kron(digits.images[:, None] / 8 - 1, np.ones((1, 3, 4, 4))).astype("float32")
    return train_test_split(images, digits.target, random_state=0)


def fine_tune(model, images, labels, epochs=3):
    """The trained program. `model` itself stays as it was."""
    example = {"pixel_values": torch.tensor(images[:2]), "labels": torch.tensor(labels[:2])}
    batch = torch.export.Dim("batch")
    program = og.from_torch(model.train(), example, {name: {0: batch} for name in example})
    with og.program_guard(program):
        og.optimizer.Adam(3e-4).minimize(program.var("loss"))
    exe, rng = og.Executor(), np.random.default_rng(0)
    for epoch in range(epochs):
        batches = np.array_split(rng.permutation(len(images)), len(images) // BATCH)
        feeds = ({"pixel_values": images[rows], "labels": labels[rows]} for rows in batches)
        losses = [exe.run(program, feed, ["loss"]) for feed in feeds]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}")
    return program


def main():
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(
        MODEL, num_labels=10, ignore_mismatched_sizes=True
    )
    images, test_images, labels, test_labels = load_data()
    program = fine_tune(model, images, labels)
    evaluating = program.clone(for_test=True)
    (ours,) = og.Executor().run(evaluating, {"pixel_values": test_images}, ["logits"])

    model.load_state_dict({name: torch.tensor(x) for name, x in og.to_state_dict(program).items()})
    with torch.no_grad():
        theirs = model.eval()(torch.tensor(test_images)).logits.numpy()

    accuracy, difference = np.mean(theirs.argmax(1) == test_labels), np.abs(ours - theirs).max()
    print(f"back in transformers, {accuracy:.1%} of {len(test_labels)} held-out digits are right")
    print(f"its logits are within {difference:.0e} of the program's")
    return accuracy, difference


if __name__ == "__main__":
    main()
