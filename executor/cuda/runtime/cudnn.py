"""Convolutions and attention by cuDNN. Its heuristics choose each engine, and no timing does."""

from __future__ import annotations

from typing import Any

from ....framework.errors import DeviceError
from ...cache import Recent
from .calls import Attending, Convolving, Neural, Tensor
from .libraries import bindings, load_library

MOST_GRAPHS = 4096
MOST_WORKSPACE = 1 << 30
DATA_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF", "bfloat16": "BFLOAT16"}
# Engines that round more than the dtypes say, or whose sums vary, or that spread a NaN too far.
UNWANTED = (
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "NONDETERMINISTIC",
    "FFT",
    "WINOGRAD",
)


class Cudnn:
    def __init__(self) -> None:
        load_library("cudnn")
        self._cudnn = bindings("cudnn", "nvidia-cudnn-frontend")
        self._handle = self._cudnn.create_handle()
        self._graphs = Recent[Any](MOST_GRAPHS)

    def prepare(self, call: Neural) -> Any:
        """cuDNN's graph for it. Making one may compile, so it must not happen in a capture."""
        return self._graphs.get((call.operation, call.tensors), lambda: self._graph(call))

    def issue(self, graph: Any, call: Neural, workspace: int, stream: int) -> None:
        self._cudnn.set_stream(self._handle, stream)
        graph.execute(dict(enumerate(call.addresses, 1)), workspace, self._handle)

    def _graph(self, call: Neural) -> Any:
        cudnn, operation = self._cudnn, call.operation
        wide = self._type(call.tensors[0], "float32")
        graph = cudnn.pygraph(
            intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )
        numbered = dict(enumerate(call.tensors, 1))
        operands = {
            x.name: graph.tensor(x.shape, x.strides, self._type(x), uid=uid)
            for uid, x in numbered.items()
            if not x.is_result
        }
        unwanted = ()
        if isinstance(operation, Convolving):
            results = _convolution(graph, operation, operands)
            exact = call.tensors[0].dtype.name == "float32" and not operation.tf32
            unwanted = (*UNWANTED, *["TENSOR_CORE"] * exact)
        else:
            results = _attention(graph, operation, operands)
        for uid, x in numbered.items():
            if x.is_result:
                result = results[x.name].set_output(True).set_uid(uid)
                result.set_dim(x.shape).set_stride(x.strides).set_data_type(self._type(x))
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, x) for x in unwanted])
            graph.deselect_workspace_greater_than(MOST_WORKSPACE)
            graph.check_support()
            graph.build_plans()
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
            raise DeviceError(
                f"cuDNN cannot compute {operation} on {call.tensors}: {error}"
            ) from error
        return graph

    def _type(self, x: Tensor, for_halves: str | None = None) -> Any:
        name = for_halves if for_halves and x.dtype.itemsize == 2 else x.dtype.name
        return getattr(self._cudnn.data_type, DATA_TYPES[name])


def _convolution(graph: Any, operation: Convolving, x: dict[str, Any]) -> dict[str, Any]:
    """Of the image, the weight and the result, it gives the one that `x` lacks."""
    before, after = zip(*operation.padding, strict=True)
    geometry = before, after, operation.stride, operation.dilation
    if "result" not in x:
        return {"result": graph.conv_fprop(x["image"], x["weight"], *geometry)}
    if "image" not in x:
        return {"image": graph.conv_dgrad(x["result"], x["weight"], *geometry)}
    return {"weight": graph.conv_wgrad(x["image"], x["result"], *geometry)}


def _attention(graph: Any, operation: Attending, x: dict[str, Any]) -> dict[str, Any]:
    inputs = x["query"], x["key"], x["value"]
    options = {"attn_scale": operation.scale, "use_causal_mask": operation.is_causal}
    if "cotangent" not in x:
        found = graph.sdpa(*inputs, generate_stats=True, **options)
        return dict(zip(("out", "log_total"), found, strict=True))
    found = graph.sdpa_backward(*inputs, x["out"], x["cotangent"], x["log_total"], **options)
    return dict(zip(("for_query", "for_key", "for_value"), found, strict=True))
