"""Holds an imported module to PyTorch: its outputs, and its gradients under random cotangents."""

import copy

import numpy as np
import torch
from torch.utils import _pytree as pytree

import opgraph as og


class Calling(torch.nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def tensors_in(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def call(module, example):
    return module(**example) if isinstance(example, dict) else module(*example)


def feed_for(program, example):
    arrays = [x.detach().numpy().copy() for x in tensors_in(example)]
    return dict(zip(program.inputs(), arrays, strict=True))


def assert_close(ours, theirs, name=""):
    """To rounding, which is relative to the array's largest element."""
    theirs = theirs.detach().numpy()
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
    tolerance = {np.float64: 1e-10, np.float32: 2e-5}.get(theirs.dtype.type, 0)
    scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=1e-2)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, err_msg=name)


def assert_agrees(module, example, dynamic_shapes=None, others=(), exe=None):
    """Import for `example`, and compare on that and on `others`. It gives the program."""
    module = module if isinstance(module, torch.nn.Module) else Calling(module).eval()
    imported = og.from_torch(module, example, dynamic_shapes)
    for arguments in (example, *others):
        for pairs in results_of_both(imported.clone(), copy.deepcopy(module), arguments, exe):
            for name, (ours, theirs) in pairs.items():
                assert_close(ours, theirs, name)
    return imported


def results_of_both(program, module, example, exe=None):
    """Our array and PyTorch's tensor by name: for each output, and for each source's gradient."""
    feed, outputs = feed_for(program, example), program.outputs()
    leaves = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), example
    )
    results = tensors_in(call(module, pytree.tree_map_only(torch.Tensor, torch.clone, leaves)))
    sources = dict(zip(feed, tensors_in(leaves), strict=True))
    sources |= {x: module.get_parameter(x.name) for x in program.parameters()}
    sources = {x: tensor for x, tensor in sources.items() if tensor.requires_grad}
    expected, ours, theirs = dict(zip(outputs, results, strict=True)), [], []
    if targets := {x: y for x, y in expected.items() if y.requires_grad}:
        seeds = [torch.randn_like(y) for y in targets.values()]
        theirs = torch.autograd.grad(
            [*targets.values()], [*sources.values()], seeds, materialize_grads=True
        )
        with og.program_guard(program):
            fed = [og.data(f"{x.name}.seed", x.shape, x.dtype) for x in targets]
            ours = og.gradients(list(targets), list(sources), fed)
            ours = [
                og.zeros_like(x) if g is None else g for x, g in zip(sources, ours, strict=True)
            ]
        feed |= {x: seed.numpy() for x, seed in zip(fed, seeds, strict=True)}
    found = (exe or og.Executor()).run(program, feed, [*outputs, *ours])
    names = [x.name for x in [*outputs, *sources]]
    pairs = list(zip(names, zip(found, [*results, *theirs], strict=True), strict=False))
    return dict(pairs[: len(outputs)]), dict(pairs[len(outputs) :])
