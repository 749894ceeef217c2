"""The transformer: its encoder and decoder layers, stacks of them, and the whole model."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import ClassVar, TypeAlias

from ... import ops
from ...framework import Variable
from ...framework.declare import initialize_again
from ...framework.errors import ArgumentError, describe
from ...framework.types.dtypes import DTypeLike
from ...framework.types.shapes import SizeLike
from ...ops.operands import Operand
from ..arguments import count, one_of, require_multiple
from ..initializer import XavierUniform
from .attention import MultiHeadAttention
from .containers import ModuleList
from .copies import copy_layer
from .linear import Linear
from .module import Module
from .normalization import LayerNorm
from .stateless import Dropout

Function: TypeAlias = Callable[[Variable], Variable]
Mask: TypeAlias = "Operand | None"


class _Layer(Module):
    """Attentions and then a feed-forward network. Each part has a residual connection, and a norm
    and a dropout that are numbered from 1."""

    _attentions: ClassVar[tuple[str, ...]]
    self_attn: MultiHeadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        require_multiple(count(d_model, "d_model"), "d_model", count(nhead, "nhead"), "nhead")
        count(dim_feedforward, "dim_feedforward")
        function = _activation(activation)
        for name in self._attentions:
            attention = MultiHeadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
            )
            setattr(self, name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm_first = bool(norm_first)
        for part in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{part}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{part}", Dropout(dropout))
        self.activation = function

    def _residual(self, part: int, function: Function, x: Variable) -> Variable:
        norm, dropout = getattr(self, f"norm{part}"), getattr(self, f"dropout{part}")
        if self.norm_first:
            return x + dropout(function(norm(x)))
        return norm(x + dropout(function(x)))

    def _feed_forward(self, x: Variable) -> Variable:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _activation(given: str | Function) -> Function:
    if isinstance(given, type):
        raise ArgumentError(f"activation is a layer, not a class; write {given.__name__}()")
    return given if callable(given) else getattr(ops, one_of(given, "activation", ["relu", "gelu"]))


def _attending(
    attention: Module, memory: Variable | None, mask: Mask, padding: Mask, is_causal: bool | None
) -> Function:
    """Attention to `memory`, or without one to the queries themselves."""

    def attend(x: Variable) -> Variable:
        keys = x if memory is None else memory
        options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": bool(is_causal)}
        return attention(x, keys, keys, need_weights=False, **options)[0]

    return attend


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, over `[length, batch, d_model]` unless
    `batch_first`. Masks are those of `MultiHeadAttention`."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Variable,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Variable:
        own = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._residual(2, self._feed_forward, self._residual(1, own, src))


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's output `memory`, and a feed-forward network."""

    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiHeadAttention

    def forward(
        self,
        tgt: Variable,
        memory: Variable,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Variable:
        if not isinstance(memory, Variable):
            raise ArgumentError(f"memory is the encoder's output, not {describe(memory)}")
        own = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        across = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(2, across, self._residual(1, own, tgt))
        return self._residual(3, self._feed_forward, x)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Function | None) -> None:
        if not isinstance(layer, Module):
            raise ArgumentError(f"{type(self).__name__} copies a layer, not {describe(layer)}")
        if isinstance(norm, type) or not (norm is None or callable(norm)):
            raise ArgumentError(f"norm is a layer, such as LayerNorm(d_model), not {norm!r}")
        self.num_layers = count(num_layers, "num_layers")
        self.layers = ModuleList(copy_layer(layer) for _ in range(self.num_layers))
        self.norm = norm
        self._let_go(layer)  # It was only the pattern, unless something else uses it.

    def _through(self, x: Variable, *args: Variable, **masks: object) -> Variable:
        for layer in self.layers:
            x = layer(x, *args, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of `encoder_layer`, which start with its values, and then `norm`.

    `enable_nested_tensor` and `mask_check` change nothing.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Function | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Variable,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> Variable:
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """Copies of `decoder_layer`, which start with its values, and then `norm`."""

    def __init__(
        self, decoder_layer: Module, num_layers: int, norm: Function | None = None
    ) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Variable,
        memory: Variable,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Variable:
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder. Every matrix in them starts from Xavier's uniform distribution."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        def stack(kind: type[_Stack], layer: type[_Layer], depth: int) -> Module:
            sizes = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps
            pattern = layer(*sizes, batch_first, norm_first, bias, dtype=dtype)
            return kind(pattern, depth, LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))

        self.d_model, self.nhead, self.batch_first = d_model, nhead, bool(batch_first)
        if custom_encoder is None:
            depth = count(num_encoder_layers, "num_encoder_layers")
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, depth)
        if custom_decoder is None:
            depth = count(num_decoder_layers, "num_decoder_layers")
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, depth)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        for parameter in self.parameters():
            if parameter.ndim > 1:
                initialize_again(parameter, XavierUniform())

    def forward(
        self,
        src: Variable,
        tgt: Variable,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Variable:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: SizeLike, *, dtype: DTypeLike | None = None
    ) -> Variable:
        """A causal mask: minus infinity above the diagonal, and else 0. `sz` may be a named dim."""
        return ops.triu(ops.full([sz, sz], -math.inf, dtype), 1)
