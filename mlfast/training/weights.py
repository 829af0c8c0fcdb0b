"""`sample_weight`."""

import dataclasses
import math
from typing import Any

from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.ops.precision import working_dtype
from mlfast.training.data import Data, InMemory


def with_weights(data: Data, sample_weight: Any, like: Tensor) -> Data:
    """Give each row a weight, on the device and in the dtype of `like`. Their mean becomes 1."""
    if isinstance(data, InMemory):
        rows = len(data.columns[0])
    elif data.is_stream or data.loader.batch_sampler is None:
        raise TypeError("sample_weight needs rows with numbers, and not a stream or ready batches")
    else:
        rows = len(data.loader.dataset)  # type: ignore[arg-type]
    weights = as_tensor("sample_weight", sample_weight).to(like.device, working_dtype(like))
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {tuple(weights.shape)}")
    if not (weights.min() >= 0 and 0 < weights.mean() < math.inf):
        raise ValueError("sample_weight must be finite, not negative and not all 0")
    return dataclasses.replace(data, weights=(weights / weights.mean()).to(like))
