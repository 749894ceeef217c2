"""Matrix products by cuBLASLt. Its heuristics choose each algorithm, so no timing decides a bit."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from ....framework.errors import DeviceError
from ....framework.types.dtypes import Array, computing_dtype
from .calls import Gemm, Matrices
from .libraries import bindings

WORKSPACE = 32 << 20  # what it asks for on Hopper
WIDEST_ALIGNMENT = 256
DATA_TYPES = {"float32": "32F", "float64": "64F", "float16": "16F", "bfloat16": "16BF"}


class Cublas:
    def __init__(self) -> None:
        self._nvmath = bindings("nvmath", "nvmath-python")
        self._lt = bindings("nvmath.bindings.cublasLt", "nvmath-python")
        self._compute_types = bindings("nvmath.bindings.cublas", "nvmath-python").ComputeType
        self._handle = self._lt.create()

    def multiply(self, call: Gemm, workspace: int, stream: int) -> None:
        """cuBLAS reads the descriptions, alpha and beta during the call."""
        lt, sum_dtype = self._lt, computing_dtype(call.c.dtype)
        try:
            with ExitStack() as made:
                operation = self._operation(made, call)
                a = self._layout(made, call.a, call.m, call.k, call.batch)
                b = self._layout(made, call.b, call.k, call.n, call.batch)
                c = self._layout(made, call.c, call.m, call.n, call.batch)
                best, count = lt.MatmulHeuristicResult(1), np.zeros(1, np.int32)
                asked = operation, a, b, c, c, self._preference(made, call), 1
                lt.matmul_algo_get_heuristic(self._handle, *asked, best.ptr, count.ctypes.data)
                alpha, beta = np.ones(1, sum_dtype), np.zeros(1, sum_dtype)
                lt.matmul(
                    *(self._handle, operation, alpha.ctypes.data),
                    *(call.a.address, a, call.b.address, b, beta.ctypes.data),
                    *(call.c.address, c, call.c.address, c),
                    *(best.ptr, workspace, WORKSPACE, stream),  # The algorithm is its first field.
                )
        except lt.cuBLASLtError as error:
            raise DeviceError(f"cuBLAS cannot compute {call}: {error}") from error

    def _data_type(self, name: str) -> Any:
        return self._nvmath.CudaDataType[f"CUDA_R_{DATA_TYPES[name]}"]

    def _set(self, kind: str, names: Any, target: int, **values: int) -> None:
        for name, value in values.items():
            held: Array = np.array(
                [value], getattr(self._lt, f"get_{kind}_attribute_dtype")(names[name])
            )
            setter = getattr(self._lt, f"{kind}_set_attribute")
            setter(target, names[name], held.ctypes.data, held.nbytes)

    def _operation(self, made: ExitStack, call: Gemm) -> int:
        lt, summed = self._lt, computing_dtype(call.c.dtype).name
        fast = "_FAST_TF32" * (call.tf32 and call.a.dtype.name == "float32")
        compute = self._compute_types[f"COMPUTE_{DATA_TYPES[summed]}{fast}"]
        made.callback(
            lt.matmul_desc_destroy, found := lt.matmul_desc_create(compute, self._data_type(summed))
        )
        values = {"TRANSA": call.a.transposed, "TRANSB": call.b.transposed}
        if call.bias:
            epilogue = lt.Epilogue[f"{call.activation.upper()}_BIAS".lstrip("_")]
            values |= {"EPILOGUE": epilogue, "BIAS_POINTER": call.bias}
        self._set("matmul_desc", lt.MatmulDescAttribute, found, **values)
        return found

    def _layout(self, made: ExitStack, x: Matrices, rows: int, columns: int, batch: int) -> int:
        lt, shape = self._lt, (columns, rows) if x.transposed else (rows, columns)
        found = lt.matrix_layout_create(self._data_type(x.dtype.name), *shape, x.leading)
        made.callback(lt.matrix_layout_destroy, found)
        values = {"BATCH_COUNT": batch, "STRIDED_BATCH_OFFSET": x.stride} if batch > 1 else {}
        self._set("matrix_layout", lt.MatrixLayoutAttribute, found, **values)
        return found

    def _preference(self, made: ExitStack, call: Gemm) -> int:
        """The parts of a split sum must be added in order, and not as halves."""
        lt = self._lt
        made.callback(lt.matmul_preference_destroy, found := lt.matmul_preference_create())
        values = {
            "MAX_WORKSPACE_BYTES": WORKSPACE,
            "REDUCTION_SCHEME_MASK": lt.ReductionScheme.COMPUTE_TYPE,
        }
        for name, x in zip("ABCD", (call.a, call.b, call.c, call.c), strict=True):
            steps = (x.leading | x.stride * (call.batch > 1)) * x.dtype.itemsize
            bits = x.address | steps | WIDEST_ALIGNMENT | call.bias * (x is call.c)
            values[f"MIN_ALIGNMENT_{name}_BYTES"] = bits & -bits
        self._set("matmul_preference", lt.MatmulPreferenceAttribute, found, **values)
        return found
