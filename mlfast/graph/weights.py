"""Notices every write to a frozen model's weights, and keeps their packed forms until then.

A version counter misses writes through `.data` and those of fused optimisers. So a weight is made
to share its memory, copy on write, with a tensor that nothing writes to. Any write then moves the
weight to another address: while its address stays, so do its values.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from mlfast.ops.dispatch.internals import copy_on_write, has_aliases, storage_address


def whereabouts(tensors: Sequence[Tensor]) -> Hashable:
    """Changes with any write to these tensors, as long as each has a `Pin`."""
    layouts = [(x.shape, x.stride(), x.storage_offset()) for x in tensors]
    return *map(storage_address, tensors), *layouts


class Pin:
    """A weight's values at one moment."""

    def __init__(self, weight: Tensor) -> None:
        self._values, self._forms = copy_on_write(weight.detach()), dict[Hashable, Any]()
        self.shape = weight.shape

    def copy(self) -> Tensor:
        """Taking the pinned tensor's own address would count as a write."""
        return self._values.clone()

    def form(self, key: Hashable, make: Callable[[Tensor], Any]) -> Any:
        """`make(values)`, worked out once for each key."""
        if key not in self._forms:
            self._forms[key] = make(self.copy())
        return self._forms[key]


class Weights:
    """The pins of one model, which all its graphs share. A pin lasts while a plan holds it."""

    def __init__(self) -> None:
        self._pins = weakref.WeakValueDictionary[Hashable, Pin]()
        #: Tensors that graphs work out from the weights, by their recipe.
        self.derived = weakref.WeakValueDictionary[Hashable, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, ()

    def pin(self, weight: Tensor) -> Pin | None:
        """None if writes could go unseen, as something may have its address already.

        Whatever asks for that address later moves the weight, like a write.
        """
        if type(weight.data) is not Tensor or not weight.is_cpu or weight.numel() == 0:
            return None
        storage = weight.untyped_storage()
        if not storage.resizable() or storage.is_shared():
            return None
        key = whereabouts([weight]), weight.storage_offset(), weight.stride(), weight.dtype
        if (pin := self._pins.get(key)) is None and not has_aliases(weight):
            pin = self._pins[key] = Pin(weight)
        return pin
