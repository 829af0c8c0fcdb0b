"""The memory that lives from a forward pass to its backward pass, and then waits for the next."""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.cpu.memory import with_huge_pages

_WORTH_KEEPING = 1 << 20  # bytes: the C library reuses smaller blocks by itself


class Spare:
    """The block that a finished step has left, for the next. New pages cost as much as a norm."""

    def __init__(self) -> None:
        self._blocks = collections.deque[Tensor](maxlen=1)  # whose methods need no lock

    def take(self, nbytes: int) -> Tensor:
        """At least `nbytes`, which come back here when nothing refers to them any more."""
        if nbytes < _WORTH_KEEPING:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        try:
            block = self._blocks.pop()
        except IndexError:
            block = None
        if block is None or len(block) < nbytes:
            del block
            block = with_huge_pages(torch.empty(nbytes, dtype=torch.uint8, device="cpu"))
        owner = block.numpy()[:nbytes]
        weakref.finalize(owner, self._blocks.append, block).atexit = False
        return torch.from_numpy(owner)


_spares = weakref.WeakKeyDictionary[Any, Spare]()


def spare_of(owner: Any) -> Spare:
    """One for all plans of a segment or a module, which lasts as long as that does."""
    return _spares.get(owner) or _spares.setdefault(owner, Spare())


def forget_spares() -> None:
    """Free the blocks that wait, so that the next steps' memory can be measured."""
    _spares.clear()
