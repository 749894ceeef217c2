"""Layers that hold other layers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from ...framework.errors import ArgumentError
from .module import Module

Layer = Callable[..., Any]


class _Container(Module):
    """Its layers are named by their keys alone."""

    def __init__(self, items: Iterable[tuple[Any, Layer]]) -> None:
        self._layers = {str(key): self._checked(layer) for key, layer in items}

    def _attributes(self) -> Iterable[tuple[str, Any]]:
        others = (item for item in vars(self).items() if item[0] != "_layers")
        return (*vars(self).get("_layers", {}).items(), *others)

    def _checked(self, layer: Layer) -> Layer:
        name = type(self).__name__
        if isinstance(layer, type):
            raise ArgumentError(f"{name} holds layers, not classes; write {layer.__name__}(...)")
        if not callable(layer):
            hint = "; unpack the list with *" if isinstance(layer, (list, tuple)) else ""
            raise ArgumentError(f"{name} holds layers or functions, not {layer!r}{hint}")
        return layer

    def _put(self, key: str, layer: Layer) -> None:
        self._layers = {**self._layers, key: self._checked(layer)}

    def __len__(self) -> int:
        return len(self._layers)

    def __getattr__(self, name: str) -> Any:
        if name in (layers := vars(self).get("_layers", {})):
            return layers[name]
        return super().__getattribute__(name)  # It raises the error that led here.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_layers", {}):
            self._put(name, value)
        else:
            super().__setattr__(name, value)


class _Ordered(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._layers.values())

    def __setitem__(self, index: int, layer: Layer) -> None:
        self._put(list(self._layers)[index], layer)

    def append(self, layer: Layer) -> Self:
        numbers = map(str, itertools.count(len(self)))  # A slice keeps the numbers that it had.
        self._put(next(key for key in numbers if key not in self._layers), layer)
        return self

    def extend(self, layers: Iterable[Layer]) -> Self:
        for layer in layers:
            self.append(layer)
        return self


class ModuleList(_Ordered):
    """A list of layers, named `0`, `1`, and so on."""

    def __init__(self, modules: Iterable[Layer] | None = None) -> None:
        super().__init__(enumerate(modules or ()))

    def __getitem__(self, index: int | slice) -> Any:
        found = list(self)[index]
        return ModuleList(found) if isinstance(index, slice) else found


class Sequential(_Ordered):
    """Layers or functions, applied in turn. They are numbered, or named if given as one dict."""

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        first: Any = layers[0] if len(layers) == 1 else None
        super().__init__(first.items() if isinstance(first, Mapping) else enumerate(layers))  # pyright: ignore[reportArgumentType]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._layers.items())[index]))
        return list(self)[index]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x


class ModuleDict(_Container):
    """Layers by name."""

    def __init__(
        self, modules: Mapping[str, Layer] | Iterable[tuple[str, Layer]] | None = None
    ) -> None:
        super().__init__(dict(modules or ()).items())

    def __getitem__(self, key: str) -> Any:
        return self._layers[key]

    def __setitem__(self, key: str, layer: Layer) -> None:
        self._put(key, layer)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def keys(self) -> list[str]:
        return list(self._layers)

    def values(self) -> list[Any]:
        return list(self._layers.values())

    def items(self) -> list[tuple[str, Any]]:
        return list(self._layers.items())
