"""The weights of antialiased bilinear resizing, for the op's reference and its kernel alike."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

WEIGHT_BITS = 22  # as in Pillow, whose results these weights reproduce: 255 x 2²² fits an int32


class Filter(NamedTuple):
    """Output i is the sum over k of `weights[i, k] * input[starts[i] + k]`, in fixed point."""

    starts: Tensor
    weights: Tensor


@functools.lru_cache(maxsize=1024)
def triangle_filter(length: int, new_length: int) -> Filter:
    """A triangle about each output's centre, as wide as two inputs or two outputs."""
    scale = length / new_length
    radius, centres = max(scale, 1), (np.arange(new_length) + 0.5) * scale
    taps = min(math.ceil(2 * radius), length)
    starts = (centres - radius + 0.5).astype(np.int64).clip(0, length - taps)
    distances = starts[:, None] + np.arange(taps) - centres[:, None] + 0.5
    weights = (1 - abs(distances * (1 / radius))).clip(min=0)
    weights = weights / weights.sum(1, keepdims=True) * (1 << WEIGHT_BITS) + 0.5
    return Filter(torch.from_numpy(starts), torch.from_numpy(weights.astype(np.int32)))
