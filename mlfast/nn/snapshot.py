"""Notices changes to a model."""

import operator
from typing import Any

from torch import Tensor, nn


class Snapshot:
    """A model's attributes, submodules, hooks and tensors at one moment."""

    def __init__(self, model: nn.Module) -> None:
        attributes = [vars(module) for module in model.modules()]
        values = [value for names in attributes for value in names.values()]
        self._containers: list[Any] = [*attributes]
        self._containers += [value for value in values if isinstance(value, (dict, list))]
        self._items = self._current_items()
        self._tensors = [
            item for item in self._items if isinstance(item, Tensor) and not item.is_inference()
        ]
        self._versions = self._current_versions()

    def _current_items(self) -> list[Any]:
        filled = filter(None, self._containers)
        return [item for c in filled for item in (c.values() if isinstance(c, dict) else c)]

    def _current_versions(self) -> list[Any]:
        return [
            (tensor._version, tensor.dtype, tensor.device, tensor.requires_grad)
            for tensor in self._tensors
        ]

    def is_current(self) -> bool:
        """Whether nothing has changed since."""
        items = self._current_items()
        is_same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        return is_same and self._current_versions() == self._versions
