"""Runs programs as their ONNX exports, in onnxruntime."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import opgraph as og
from opgraph.framework.runtime.random import run_key, signed


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def run_session(session, feed):
    types = {x.name: x.type.removeprefix("tensor(")[:-1] for x in session.get_inputs()}
    arrays = {k: np.asarray(feed[k], {"float": "float32"}.get(t, t)) for k, t in types.items()}
    found = session.run(None, arrays)
    return {x.name: value for x, value in zip(session.get_outputs(), found, strict=True)}


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


class Exported:
    """Stands in for an executor of one program and fetch list. It draws as a first run does."""

    def __init__(self, program, fetches):
        def first_key(graph, seed):
            return graph.constant(signed(run_key(seed, 0)))

        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("opgraph.interop.onnx.exporter.model.run_key", first_key),
        ):
            og.to_onnx(program, path := Path(folder, "model.onnx"), fetches)
            self.model, self.session = onnx.load(path), session_of(path)

    def run(self, program, feed, fetch_list, scope=None):
        found = run_session(self.session, feed)
        return [found[getattr(x, "name", x)] for x in fetch_list]
