"""Layers, with PyTorch's class names, arguments and parameter shapes."""

# isort: off
from .layers.activations import PReLU
from .layers.attention import MultiHeadAttention, MultiheadAttention
from .layers.cache import KVCache
from .layers.containers import ModuleDict, ModuleList, Sequential
from .layers.convolution import Conv1d, Conv2d, Conv3d
from .layers.convolution import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .layers.embedding import Embedding, EmbeddingBag
from .layers.linear import Linear
from .layers.module import Module
from .layers.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from .layers.normalization import GroupNorm, LayerNorm, RMSNorm
from .layers.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell
from .layers.stateless import Dropout, Dropout2d, Flatten, Identity
from .layers.stateless import PixelShuffle, PixelUnshuffle, Upsample
from .layers.stateless import ELU, GELU, Hardswish, LeakyReLU, ReLU, Sigmoid, SiLU, Softplus, Tanh
from .layers.stateless import GLU, LogSoftmax, Softmax
from .layers.stateless import AvgPool1d, AvgPool2d, AvgPool3d, MaxPool1d, MaxPool2d, MaxPool3d
from .layers.stateless import AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveAvgPool3d
from .layers.stateless import AdaptiveMaxPool1d, AdaptiveMaxPool2d, AdaptiveMaxPool3d
from .layers.stateless import BCEWithLogitsLoss, CrossEntropyLoss, KLDivLoss, NLLLoss
from .layers.stateless import CTCLoss, HuberLoss, L1Loss, MSELoss
from .layers.transformer import Transformer, TransformerDecoder, TransformerDecoderLayer
from .layers.transformer import TransformerEncoder, TransformerEncoderLayer
from .layers.weight_norm import weight_norm
from . import utils

# What is imported above, without the modules that it comes from.
__all__ = sorted(k for k, x in globals().items() if k == "utils" or (callable(x) and k[0] != "_"))  # pyright: ignore[reportUnsupportedDunderAll]


def __dir__() -> list[str]:
    return __all__
