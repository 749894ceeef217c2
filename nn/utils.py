"""What a user of PyTorch looks for in `torch.nn.utils`."""

from .layers.weight_norm import weight_norm

__all__ = ["weight_norm"]


def __dir__() -> list[str]:
    return __all__
