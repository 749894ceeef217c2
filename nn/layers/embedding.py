"""Tables of learned vectors."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import numpy.typing as npt

from ... import ops
from ...framework import Variable
from ...framework.declare import Initializer, create_parameter
from ...framework.errors import ArgumentError, ShapeError
from ...framework.types.dims import Shape, format_shape
from ...framework.types.dtypes import DType, DTypeLike
from ...framework.types.shapes import as_int
from ...ops.tensor.creation import iota
from ..arguments import count, one_of
from ..initializer import Constant, Normal
from .linear import FirstValue
from .module import Module


class _Table(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None,
        dtype: DTypeLike | None,
        weight_initializer: FirstValue,
    ) -> None:
        self.num_embeddings = rows = count(num_embeddings, "num_embeddings")
        self.embedding_dim = count(embedding_dim, "embedding_dim")
        if padding_idx is not None and not -rows <= as_int(padding_idx, "padding_idx") < rows:
            raise ArgumentError(f"padding_idx {padding_idx} is no row of a table of {rows}")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        first = Normal() if weight_initializer is None else weight_initializer
        if isinstance(first, (int, float)):
            first = Constant(first)
        if callable(first) and self.padding_idx is not None:
            first = _with_zero_row(first, self.padding_idx)
        self.weight = create_parameter([rows, self.embedding_dim], dtype, initializer=first)

    @classmethod
    def from_pretrained(
        cls, embeddings: npt.ArrayLike, freeze: bool = True, **options: Any
    ) -> Self:
        """A layer whose table starts as a copy of `embeddings`."""
        table = np.asarray(embeddings)
        if table.ndim != 2:
            raise ShapeError(f"a table has two axes, not the shape {format_shape(table.shape)}")
        options = {**options, "weight_initializer": table}
        return cls(*table.shape, **options).requires_grad_(not freeze)


def _with_zero_row(initializer: Initializer, row: int) -> Initializer:
    def build(shape: Shape, dtype: DType) -> Variable:
        rows = ops.reshape(iota(shape[0]), [shape[0], 1])
        return ops.where(rows == row, 0, initializer(shape, dtype))

    return build


class Embedding(_Table):
    """Looks up a row for each id. The row `padding_idx` starts as zeros and gets no gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,  # Taken for PyTorch's sake: the optimizers find sparsity themselves.
        dtype: DTypeLike | None = None,
        weight_initializer: FirstValue = None,
    ) -> None:
        self.scale_grad_by_freq = bool(scale_grad_by_freq)
        super().__init__(num_embeddings, embedding_dim, padding_idx, dtype, weight_initializer)

    def forward(self, ids: Variable) -> Variable:
        scaled = self.scale_grad_by_freq
        return ops.embedding(ids, self.weight, self.padding_idx, scale_grad_by_freq=scaled)


class EmbeddingBag(_Table):
    """The sum, mean or maximum of each bag's rows. See `og.embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = False,
        dtype: DTypeLike | None = None,
        weight_initializer: FirstValue = None,
    ) -> None:
        self.mode = one_of(mode, "mode", ("sum", "mean", "max"))
        self.include_last_offset = bool(include_last_offset)
        super().__init__(num_embeddings, embedding_dim, padding_idx, dtype, weight_initializer)

    def forward(
        self,
        ids: Variable,
        offsets: Variable | None = None,
        per_sample_weights: Variable | None = None,
    ) -> Variable:
        return ops.embedding_bag(
            ids,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
