"""Holds a whole model to PyTorch, in such a way that no part of it can go unchecked."""

import numpy as np
import torch
from peers.pytorch.agreement import results_of_both
from torch.export import Dim

import opgraph as og

BOUNDS = {"float32": 5e-4, "float64": 1e-7}


def randomized(module):
    """Fresh models have scales and heads at zero, which would hide whole branches."""
    with torch.no_grad():
        for name, x in module.state_dict().items():
            if not x.is_floating_point():
                continue
            if name.endswith("running_var") or (
                x.ndim == 1 and not name.endswith(("bias", "mean"))
            ):
                x.uniform_(0.5, 1.2)
            else:
                x.normal_(std=0.2 if x.ndim < 2 else x[0].numel() ** -0.5)
    return module


def without_dropout(module):
    """PyTorch's draws are not ours."""
    for part in module.modules():
        for name, x in vars(part).items():
            if isinstance(x, float) and ("drop" in name or name == "p"):
                setattr(part, name, 0.0)
    return module


def dims_of(inputs):
    """The axes that follow the batch size or the length."""
    dims = {11: Dim("batch", max=32), 13: Dim("length", min=3, max=32)}
    return {
        name: {axis: dims[size] for axis, size in enumerate(x.shape) if size in dims}
        for name, x in inputs(*dims).items()
    }


def assert_same(program, module, example):
    """Each array is right to a small part of its own largest element.

    Some gradients, such as that of a key's bias, are zero but for rounding. Those are measured
    against the typical gradient instead, and must be few.
    """
    outputs, gradients = results_of_both(program, module, example)
    assert len(program.parameters()) == len(list(module.parameters()))
    sizes = {name: theirs.abs().max().item() for name, (_, theirs) in gradients.items()}
    floor = np.median(list(sizes.values())) / 100
    assert np.mean([size > floor for size in sizes.values()]) > 0.75
    for pairs, least in [(outputs, 0), (gradients, floor)]:
        for name, (ours, theirs) in pairs.items():
            theirs = theirs.detach().numpy()
            assert np.isfinite(theirs).all(), name
            bound = BOUNDS[theirs.dtype.name] * max(np.abs(theirs).max(), least)
            np.testing.assert_allclose(ours, theirs, 0, bound, err_msg=name, strict=True)


def in_float64(inputs):
    return lambda *sizes: {
        name: x.double() if x.is_floating_point() else x for name, x in inputs(*sizes).items()
    }


def assert_imports(architecture, folder):
    """Import it in training, save and load it, and compare both modes on other sizes.

    Batch norms train in float64. The statistics of a small batch magnify rounding, until ReLUs
    switch: PyTorch's own float32 gradients of MobileNetV2 are then off by a tenth and more.
    """

    def imported():
        module.train(architecture.in_training)
        og.save(og.from_torch(module, inputs(2, 7), dims_of(inputs)), folder / "model.opg")
        return og.load(folder / "model.opg")

    torch.manual_seed(0)
    module, inputs = without_dropout(randomized(architecture.build())), architecture.inputs
    program = imported()
    assert_same(program.clone(for_test=True), module.eval(), inputs(1, 5))
    if architecture.in_training and any(
        name.endswith("running_var") for name in module.state_dict()
    ):
        module, inputs = module.double(), in_float64(inputs)
        program = imported()
    assert_same(program, module.train(architecture.in_training), inputs(3, 9))
    arrays = og.to_state_dict(program)
    assert arrays.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        np.testing.assert_allclose(arrays[name], tensor, 1e-4, 1e-5, err_msg=name)
