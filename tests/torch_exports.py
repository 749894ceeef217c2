"""PyTorch modules through either of its ONNX exporters, and the import held to the module."""

import warnings

import numpy as np
import torch
from torch import nn

import opgraph as og


class Residual(nn.Module):
    def __init__(self, ins, outs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(ins, outs, 3, stride, 1, bias=False), nn.BatchNorm2d(outs)
        self.conv2, self.bn2 = nn.Conv2d(outs, outs, 3, 1, 1, bias=False), nn.BatchNorm2d(outs)
        shortcut = nn.Conv2d(ins, outs, 1, stride, bias=False), nn.BatchNorm2d(outs)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Sequential):
    """With the names that timm's weights have."""

    def __init__(self, width=64, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.act1, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        for stage in range(4):
            ins, outs = width << max(stage - 1, 0), width << stage
            blocks = Residual(ins, outs, outs // ins), Residual(outs, outs, 1)
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.pool, self.flatten = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.fc = nn.Linear(8 * width, classes)


def export(module, path, inputs, axes, dynamo, folded=True):
    """Write `module`. `inputs` are samples by name, and `axes` names each one's dynamic axes.

    Exporters fold transposes and batch norms into the weights, unless `folded` is false.
    """
    if dynamo:
        options = {
            "dynamic_shapes": tuple(axes.get(name, {}) for name in inputs),
            "optimize": folded,
            "verbose": False,
        }
    else:
        options = {"dynamic_axes": axes, "do_constant_folding": folded}
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(inputs.values())
        torch.onnx.export(
            module.eval(), arguments, path, input_names=[*inputs], dynamo=dynamo, **options
        )
    return path


def assert_matches(program, module, inputs, tolerance=1e-4, compiled=True):
    """Compare outputs and gradients, and give the names of the parameters that were compared.

    Those are the module's that the program holds unchanged: by name, or else transposed.
    """
    program, generator = program.clone(), torch.Generator().manual_seed(0)
    inputs = {k: x.detach().requires_grad_(x.is_floating_point()) for k, x in inputs.items()}
    results = torch.utils._pytree.tree_leaves(module(*inputs.values()))
    seeds = [torch.randn(y.shape, generator=generator) for y in results]
    pairs = {name: (name, x, False) for name, x in inputs.items() if x.requires_grad}
    values = {x.name: program.scope[x] for x in program.parameters()}
    for name, x in module.named_parameters(remove_duplicate=False):
        if np.array_equal(values.get(name), x.detach()):
            pairs[name] = name, x, False
        elif x.ndim == 2:
            for other, value in values.items():
                if np.array_equal(value, x.detach().T):
                    pairs[name] = other, x, True
    names, tensors, flipped = zip(*pairs.values(), strict=True)
    theirs = torch.autograd.grad(results, tensors, seeds, materialize_grads=True)
    outputs = program.global_block().outputs
    with og.program_guard(program):
        loss = sum(og.sum(y * seed.numpy()) for y, seed in zip(outputs, seeds, strict=True))
        gradients = og.gradients(loss, names)
    feed = {name: x.detach().numpy() for name, x in inputs.items()}
    ours = og.Executor(compile=compiled).run(program, feed, [*outputs, *gradients])
    expected = [*results, *(g.T if flip else g for g, flip in zip(theirs, flipped, strict=True))]
    for name, mine, other in zip([*outputs, *names], ours, expected, strict=True):
        scale = np.abs(other.detach().numpy()).max(initial=1)
        np.testing.assert_allclose(
            mine, other.detach(), 0, tolerance * scale, err_msg=str(name), strict=True
        )
    return pairs.keys() - inputs.keys()
