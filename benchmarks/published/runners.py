"""How each framework runs a published model. A runner gives the result, or a step's loss."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch
from torch import Tensor, nn

import opgraph as og

RATE = 1e-3

Feed = Mapping[str, np.ndarray]
Runner = Callable[[], np.ndarray]


def export(model: nn.Module, x: Tensor, path: Path) -> Path:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), path, input_names=["x"], external_data=False, verbose=False)
    return path


def labels_for(result: tuple[int, ...]) -> np.ndarray:
    """A class for each row of logits."""
    return np.random.default_rng(0).integers(result[-1], size=np.prod(result[:-1]))


def with_training(program: og.Program) -> og.Variable:
    """Adds a step of SGD on the cross-entropy, and gives the loss."""
    (logits,) = program.outputs()
    with og.program_guard(program):
        loss = og.cross_entropy(og.flatten(logits, 0, -2), labels_for(logits.shape))
        og.optimizer.SGD(RATE).minimize(loss)
    return loss


def in_opgraph(program: og.Program, feed: Feed, threads: int, trains: bool = False) -> Runner:
    fetches = [with_training(program) if trains else program.outputs()[0]]
    executor = og.Executor(threads=threads)
    return lambda: executor.run(program, feed, fetches)[0]


def in_torch(model: nn.Module, x: Tensor, compiled: bool) -> Runner:
    """Images are channels-last, and the compiler may take the weights of inference as constants."""
    model = copy.deepcopy(model)
    if x.ndim == 4:
        model, x = (y.to(memory_format=torch.channels_last) for y in (model, x))
    options = {"freezing": not model.training}
    forward = torch.compile(model, options=options) if compiled else model
    if not model.training:
        return torch.no_grad()(lambda: forward(x).numpy())
    optimizer = torch.optim.SGD(model.parameters(), RATE, fused=True)

    def step() -> np.ndarray:
        optimizer.zero_grad()
        logits = forward(x)
        labels = torch.from_numpy(labels_for(logits.shape))
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels)
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return step


def in_onnxruntime(path: Path, feed: Feed, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def in_openvino(path: Path, feed: Feed, threads: int) -> Runner:
    """Left to itself, it would compute in bfloat16 where the processor can."""
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer(dict(feed), share_inputs=True, share_outputs=True)[0]
