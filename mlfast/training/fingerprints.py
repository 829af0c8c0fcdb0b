"""Short values that tell one run's data, model and settings from another's."""

import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, Subset

_VALUES_AT_ONCE = 1 << 20
_ARRAYS = (list, tuple, range, np.ndarray, Tensor)


def of_tensors(tensors: Iterable[Tensor]) -> int:
    """A checksum of the values."""
    checksum = 0
    for tensor in map(torch.atleast_1d, tensors):
        for block in tensor.split(1 + _VALUES_AT_ONCE // (1 + tensor[:1].numel())):
            checksum = zlib.crc32(block.detach().cpu().ravel().view(torch.uint8).numpy(), checksum)
    return checksum


def of_layers(module: nn.Module) -> int:
    """A checksum of what the module prints, and of its tensors' shapes and dtypes."""
    tensors = [(p.shape, p.dtype) for p in (*module.parameters(), *module.buffers())]
    return zlib.crc32(re.sub(r" at 0x\w+", "", repr((module, tensors))).encode())


def of_loss(loss: Any) -> Any:
    """Its name and, for a module, its options."""
    if not isinstance(loss, nn.Module):
        return getattr(loss, "__name__", type(loss).__name__)
    options = {key: v for key, v in vars(loss).items() if isinstance(v, (int, float, str))}
    return of_layers(loss), options | {"training": None}, of_tensors(loss.buffers())


def of_selection(selector: Any) -> int:
    """A checksum of the rows that a Subset or a sampler chooses among, as for one fold."""
    if isinstance(selector, BatchSampler):
        return of_selection(selector.sampler)
    if isinstance(selector, Subset):
        inner = selector.dataset if isinstance(selector.dataset, Subset) else None
        return of_selection([of_selection(selector.indices), of_selection(inner)])
    chosen = (getattr(selector, name, None) for name in ("indices", "weights"))
    arrays = [part for part in (selector, *chosen) if isinstance(part, _ARRAYS)]
    listed = [part.tolist() if hasattr(part, "tolist") else part for part in arrays]
    return zlib.crc32(repr(listed).encode())
