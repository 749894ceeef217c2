"""Fine-tunes all of MiniLM, imported from ONNX, with a new head that tells praise from complaint.

It needs `pip install ".[examples]"`, and downloads 90 MB. A language model wrote the sentences and
labelled them: they show the mechanics, and are no benchmark.
"""

import numpy as np

import opgraph as og

MODEL = "Xenova/all-MiniLM-L6-v2"

# Each complaint has a praise on the same subject, which a sentence encoder puts close to it.
PAIRS = [
    ("The battery died within an hour.", "The battery lasts for days."),
    ("Our room was dirty and smelled of smoke.", "Our room was spotless and bright."),
    ("The soup arrived cold and tasted of nothing.", "The soup was hot and delicious."),
    ("Nobody at the desk would help us.", "Everyone at the desk was glad to help."),
    ("The parcel came two weeks late.", "The parcel came a day early."),
    ("The app crashes whenever I open it.", "The app runs smoothly every time."),
    ("The plot is dull and far too long.", "The plot is gripping from start to end."),
    ("These boots fell apart in a month.", "These boots still look great after years."),
    ("The seats were cramped and painful.", "The seats were roomy and comfortable."),
    ("The manual is confusing and full of errors.", "The manual is clear and thorough."),
    ("The coffee was bitter and overpriced.", "The coffee was excellent and cheap."),
    ("The teacher was rude to my son.", "The teacher was kind to my son."),
    ("The screen broke on the first day.", "The screen is sharp and beautiful."),
    ("The waiter ignored us all evening.", "The waiter looked after us wonderfully."),
    ("The concert was a waste of money.", "The concert was worth every penny."),
    ("The bread was stale and mouldy.", "The bread was fresh and tasty."),
]
HELD_OUT = 4  # pairs


def classifier(path):
    """The imported encoder, with `logits` and a `loss` on the mean of its tokens."""
    program = og.from_onnx(path)
    with og.program_guard(program):
        tokens = program.var("last_hidden_state")
        mask = og.unsqueeze(program.var("attention_mask"), -1)
        sentence = og.sum(tokens * mask, 1) / og.sum(mask, 1)
        logits = og.nn.Linear(tokens.shape[-1], 2)(sentence).named("logits")
        og.cross_entropy(logits, og.data("labels", tokens.shape[:1], "int64")).named("loss")
    return program


def batch_of(tokenizer, pairs):
    encoded = tokenizer.encode_batch([sentence for pair in pairs for sentence in pair])
    return {
        "input_ids": [sentence.ids for sentence in encoded],
        "attention_mask": [sentence.attention_mask for sentence in encoded],
        "token_type_ids": [sentence.type_ids for sentence in encoded],
        "labels": [0, 1] * len(pairs),
    }


def gradient_errors(program, feed, step=1e-3):
    """For each parameter, how far its gradient is from central differences in a random direction.

    An error is relative to the gradient's norm, or to 0.01 if that is less: float32 tells no more.
    """
    program, exe, rng = program.clone(for_test=True), og.Executor(), np.random.default_rng(0)
    with og.program_guard(program):
        gradients = og.gradients(program.var("loss"), program.parameters())
    errors = {}
    for x, gradient in zip(program.parameters(), exe.run(program, feed, gradients), strict=True):
        start, direction, losses = program.scope[x], rng.standard_normal(x.shape, "float32"), []
        for sign in (1, -1):
            program.scope[x] = start + sign * step * direction
            losses += exe.run(program, feed, ["loss"])
        program.scope[x] = start
        difference = (losses[0] - losses[1]) / (2 * step) - np.sum(gradient * direction)
        errors[x.name] = abs(difference) / max(np.linalg.norm(gradient), 0.01)
    return errors


def fine_tune(program, train, test, steps=30):
    """Train every parameter, and give the share of `test` that is right afterwards."""
    exe = og.Executor()
    with og.program_guard(program):
        og.optimizer.Adam(1e-4).minimize(program.var("loss"))
    for step in range(steps):
        (loss,) = exe.run(program, train, ["loss"])
        if step % 5 == 0:
            print(f"step {step:2}: loss {loss:.4f}")
    (logits,) = exe.run(program.clone(for_test=True), test, ["logits"])
    return np.mean(logits.argmax(1) == test["labels"])


def load():
    """The program, and the feeds to train and to test it."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    feeds = (batch_of(tokenizer, pairs) for pairs in (PAIRS[:-HELD_OUT], PAIRS[-HELD_OUT:]))
    return classifier(hf_hub_download(MODEL, "onnx/model.onnx")), *feeds


def main():
    program, train, test = load()
    errors = gradient_errors(program, test)
    print(f"{len(errors)} gradients are within {max(errors.values()):.1%} of finite differences")
    print(f"{fine_tune(program, train, test):.0%} of {2 * HELD_OUT} held-out sentences are right")


if __name__ == "__main__":
    main()
