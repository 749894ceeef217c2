"""LayerDrop, `if torch.rand([]) < p: continue`, which `torch.export` refuses even where p is 0.

BART, Whisper, DETR and their kin have that line in training, and nearly always set p to 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


class DecidingLayerDrop(TorchFunctionMode):
    """Answers a branch on `draw < p` where no uniform draw could change the answer."""

    def __init__(self) -> None:
        super().__init__()
        self._draws, self._chances = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__bool__ and _is_unchanged_in(self._chances, args[0]):
            if 0 < (chance := self._chances[args[0]]) < 1:
                raise ValueError(
                    f"it branches on a random draw, with the chance {chance}; "
                    "if that is LayerDrop, set it to 0"
                )
            return chance >= 1
        found = func(*args, **kwargs or {})
        if func is torch.rand and found.ndim == 0:
            self._draws[found] = None
        is_comparison = func in (Tensor.lt, Tensor.__lt__) and isinstance(args[-1], (int, float))
        if is_comparison and _is_unchanged_in(self._draws, args[0]):
            self._chances[found] = args[-1]
        return found


def _is_unchanged_in(known: WeakIdKeyDictionary, x: Tensor) -> bool:
    return x in known and x._version == 0
