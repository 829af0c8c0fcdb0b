"""Short values that tell one run's data, model and settings from another's."""

import math
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, Subset

_VALUES_AT_ONCE = 1 << 20
_TOLERANCE = 1e-4  # another machine may round otherwise
_ARRAYS = (list, tuple, range, np.ndarray, Tensor)


def of_tensors(tensors: Iterable[Tensor]) -> int:
    """A checksum of the values."""
    checksum = 0
    for tensor in map(torch.atleast_1d, tensors):
        for block in tensor.split(1 + _VALUES_AT_ONCE // (1 + tensor[:1].numel())):
            dense = torch.empty(block.numel(), dtype=block.dtype, device="cpu")
            dense.view(block.shape).copy_(block.detach())
            checksum = zlib.crc32(dense.view(torch.uint8).numpy().data, checksum)
    return checksum


def of_values(values: Any) -> Any:
    """Of a tensor or a collection of them. For floats it is a pair of sums, for `agree`."""
    if isinstance(values, (Mapping, tuple, list)):
        return list(map(of_values, values.values() if isinstance(values, Mapping) else values))
    tensor = torch.as_tensor(values).detach().cpu()
    if not tensor.is_floating_point():
        return tuple(tensor.shape), of_tensors([tensor.long()])
    # A weight for each position shows the order, and a sum for each sign cannot cancel.
    weighted = torch.arange(tensor.numel(), dtype=torch.float64, device="cpu").cos_().add_(1.5)
    weighted *= tensor.ravel()
    return tuple(tensor.shape), float(weighted.relu().sum()), float(weighted.neg_().relu().sum())


def agree(first: Any, second: Any) -> bool:
    """Whether two fingerprints may be of one thing. What only one dict knows is not compared."""
    if type(first) is type(second) is dict:
        return all(agree(first[key], second[key]) for key in first.keys() & second.keys())
    if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
        return len(first) == len(second) and all(map(agree, first, second))
    if isinstance(first, float) and isinstance(second, float):
        are_nan = math.isnan(first) and math.isnan(second)
        return are_nan or math.isclose(first, second, rel_tol=_TOLERANCE)
    return first == second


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
