"""What `torch.compile` calls. It finds the stretches of Dynamo's graph that are plain tensor code.

Dynamo's nodes call Python functions, so a stretch is traced once more, into ATen ops. That trace
would lose whatever is not an op, such as a hook or the `backward` of an `autograd.Function`. Such
nodes stay as they are, between the stretches. AOTAutograd is not used: it allows one derivative.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator
from torch._subclasses import FakeTensorMode
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from ....framework.errors import ArgumentError
from ..nested import NESTED
from ..table import name_of
from ..tensors import share_memory
from ..tracing import location_of, traced
from ..walk import Refusal
from .partition import compile_segments
from .runs import read_after, read_by, replace

# The modules whose functions only compute. Others may switch a mode, or tell autograd something.
_COMPUTING = re.compile(
    r"builtins|_operator|math|torch|torch\.(functional|nn\.functional|nn\.grad|_tensor|_ops\..*)"
    r"|torch\._C\._(nn|linalg|special|fft)"
)
_NOT_COMPUTING = ("requires_grad_", "retain_grad", "register_hook", "backward", setattr)
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")


def compile_graph(
    module: fx.GraphModule, example: Sequence[Any], **options: object
) -> Callable[..., Any]:
    if options:
        raise ArgumentError(f"the opgraph back end takes no {' or '.join(options)}")
    if reason := _out_of_reach(module, example):
        warnings.warn(f"opgraph leaves a whole graph to PyTorch: {reason}", stacklevel=1)
        return module.forward
    module = fx.GraphModule(module, _copy_of(module.graph))
    mode = detect_fake_mode(example) or FakeTensorMode()
    compiler = _Compiler(module, mode)
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # The graph may leave it changed.
        compiler.compile([_fake(x, mode) for x in example])
    _warn_of(compiler.refusals)
    module.recompile()
    return module.forward


def _copy_of(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _module_of(node: fx.Node) -> str:
    return getattr(node.target, "__module__", None) or "builtins"


def _out_of_reach(module: fx.GraphModule, example: Sequence[Any]) -> str | None:
    """Why no part of the graph can be ours: its tensors may carry more than their values."""
    for x in example:
        if isinstance(x, torch.Tensor) and type(x) not in (torch.Tensor, torch.nn.Parameter):
            return f"it takes a {type(x).__name__}"
    is_inside = torch._C._are_functorch_transforms_active()  # pyright: ignore[reportAttributeAccessIssue]
    is_dual = torch.autograd.forward_ad._current_level >= 0
    starts = any(_module_of(node).startswith(_TRANSFORMS) for node in module.graph.nodes)
    return "it uses torch.func or forward mode" if is_inside or is_dual or starts else None


def _fake(x: Any, mode: FakeTensorMode) -> Any:
    """A fake with the symbolic sizes that Dynamo chose for `x`."""
    if not isinstance(x, torch.Tensor):
        return x
    tracing = TracingContext.try_get()
    context = tracing and tracing.tensor_to_context.get(x)
    source = context.tensor_source if context else None
    return mode.from_tensor(x, symbolic_context=context, source=source)


class _Compiler(fx.Interpreter):
    """Runs the graph on fakes, and so traces each stretch in the modes in which it will run."""

    graph: fx.Graph

    def __init__(self, module: fx.GraphModule, mode: FakeTensorMode) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.mode = mode
        self.refusals: list[Refusal] = []

    def compile(self, fakes: Sequence[Any]) -> None:
        self.env = dict(zip(self.graph.find_nodes(op="placeholder"), fakes, strict=True))
        for node in self.graph.find_nodes(op="get_attr"):
            self.env[node] = _fake(self.run_node(node), self.mode)
        calls = [node for node in self.graph.nodes if node.op.startswith("call")]
        for node in self.graph.find_nodes(op="get_attr") if calls else ():
            calls[0].prepend(node)
        for stays, nodes in [(k, [*run]) for k, run in itertools.groupby(calls, _stays)]:
            if stays:
                self._keep(nodes)
            else:
                self._compile_stretch(nodes)

    def _keep(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            with self.mode:
                self.env[node] = self.run_node(node)
            read = pytree.tree_leaves([self.env[x] for x in node.all_input_nodes])
            made = (x for x in pytree.tree_leaves(self.env[node]) if isinstance(x, torch.Tensor))
            if any(not any(share_memory(x, y) for y in read) for x in made):
                self.refusals.append(Refusal(node, "", location_of(node)))

    def _compile_stretch(self, nodes: Sequence[fx.Node]) -> None:
        inputs = [x for x in read_by(nodes) if not isinstance(self.env[x], fx.GraphModule)]
        outputs = read_after(nodes)

        def run(*_: Any) -> list[Any]:
            for node in nodes:
                self.env[node] = self.run_node(node)
            return [self.env[x] for x in outputs]

        with preserve_node_meta():
            stretch = traced(run, [self.env[x] for x in inputs], self.mode)
        self.refusals += compile_segments(stretch, self.mode)
        for old, new in replace(nodes, stretch.forward, inputs, outputs).items():
            self.env[new] = self.env[old]


def _stays(node: fx.Node) -> bool:
    """Whether a trace of the node could lose some of what it does."""
    if isinstance(node.target, HigherOrderOperator):
        return name_of(node.target) not in NESTED
    if node.op == "call_module" or node.target in _NOT_COMPUTING:
        return True
    return not _COMPUTING.fullmatch(_module_of(node))


def _warn_of(refusals: Sequence[Refusal]) -> None:
    """One warning for each op. Python shows equal ones only once, so they name no line."""
    for name, reason in {x.name: x.reason for x in reversed(refusals)}.items():
        because = f"cannot convert {name} ({reason})" if reason else f"lacks {name}"
        warnings.warn(f"opgraph {because}, so it runs in PyTorch", stacklevel=1)
