"""Two ops of one's own, checked, trained through and saved: a composite and a NumPy kernel.

To run the saved file, name this one as its plugin:

    opgraph run diode.opg --plugin examples/custom_op.py --feed volts=volts.npy --fetch amps
"""

import argparse

import numpy as np

import opgraph as og


@og.register
class LogCosh(og.CompositeOp):
    """log(cosh(x / width)), a smooth absolute value. Made of ops, it needs nothing more."""

    type = "log_cosh"
    width: float = 1.0

    def decompose(self, x):
        scaled = x / self.width
        return scaled + og.softplus(-2 * scaled) - np.log(2)


@og.register
class LambertW(og.OperatorWithKernel):
    """The w for which w * exp(w) = x, where x is not negative."""

    type = "lambert_w"
    iterations: int = 12

    def infer(self, x):
        if x.dtype.kind != "f":
            raise og.DTypeError(f"lambert_w takes floats, not {x}")
        return og.TensorType(x.shape, x.dtype)

    def kernel(self, xp, x):
        if (x < 0).any():
            raise og.RunError(f"lambert_w cannot take the negative value {x.min()}")
        w = xp.log1p(x)
        for _ in range(self.iterations):  # Newton's method
            w = w - (w - x * xp.exp(-w)) / (1 + w)
        return w

    def grad(self, g, out, x):
        # A rule is built of ops, so it can be differentiated in turn.
        return g * og.exp(-out) / (1 + out)

    def test_form(self, x):
        # ONNX cannot hold NumPy code. An export takes the test clone, in which these ops stand in.
        w = og.log1p(x)
        for _ in range(self.iterations):
            w = w - (w - x * og.exp(-w)) / (1 + w)
        return w


def build():
    """The current through a diode and a resistor in series, whose resistance is to be learned."""
    program = og.Program(seed=0)
    with og.program_guard(program):
        volts = og.data("volts", ["batch"], "float32")
        measured = og.data("measured", ["batch"], "float32")
        ohms = og.exp(og.create_parameter([], name="log_ohms")).named("ohms")
        amps = (LambertW()(ohms * og.exp(volts)) / ohms).named("amps")
        loss = og.mean(LogCosh(width=0.5)(amps - measured))
        og.optimizer.Adam(0.05).minimize(loss)
    return program


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="diode.opg")
    output = parser.parse_args(arguments).output

    samples = np.linspace(0.1, 5, 8)
    og.check_gradients(LambertW(), [samples])
    og.check_gradients(LogCosh(width=0.5), [samples - 2])

    # In these units a current takes log(amps) volts across the diode, and here 3 ohms do the rest.
    amps = np.linspace(0.05, 2, 64)
    feed = {"volts": np.log(amps) + 3 * amps, "measured": amps}
    program, exe = build(), og.Executor()
    for _ in range(300):
        (ohms,) = exe.run(program, feed, ["ohms"])
    og.save(program, output)
    print(f"The resistance is {ohms:.3f} ohms. Saved {output}.")


if __name__ == "__main__":
    main()
