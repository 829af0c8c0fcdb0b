"""How these passes divide their work. The shapes alone decide it, and so the rounding of sums.

Operands are lists of pixels: (list, pixel, channel). A list is one image, or the whole batch.
"""

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.maps import as_long_rows, copy_images, has_dense_channels
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, convert
from mlfast.kernels.cpu.sums import add_shares
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.view import View, load_part, store_part

#: Pixels for which a vector of channels keeps its numbers and its sums in registers.
BLOCK = 8
#: In a vector. Two halve the share of the branches, and more would be wasted on narrow layers.
REGISTERS = 2

_SHARE_PIXELS = 64  # beside which a share's own sums cost little
_MOST_SHARES = 64


def _with_even_steps(images: Tensor) -> Tensor:
    if has_dense_channels(images) and as_long_rows(images)[0].shape[1] == 1:
        return images
    dense = temporary(images, *images.shape)
    copy_images(images, dense)
    return dense


def as_lists(*operands: Tensor | None, joins_images: bool = True) -> list[Tensor]:
    """Images of one shape, copied if their strides demand it. None has lists without pixels."""
    present = [_with_even_steps(images) for images in operands if images is not None]
    lists = [images[:, 0] for images in as_long_rows(*present, joins_images=joins_images)]
    empty = torch.empty(len(lists[0]), 0, 0, dtype=lists[0].dtype, device="cpu")
    return [empty if images is None else lists.pop(0) for images in operands]


def count_shares(lists: Tensor) -> int:
    """For each list. The number is even, to suit most machines."""
    count, pixels, _ = lists.shape
    return 2 * min(ceil_div(pixels, 2 * _SHARE_PIXELS), ceil_div(_MOST_SHARES, 2 * count))


@jit
def share(lists: View, task: int, shares: int) -> View:
    """A task's pixels."""
    start, end = share_of(lists.shape[1], task % shares, shares)
    return lists[task // shares, start:end]


@jit
def accumulate(totals: View, values: Vector) -> None:
    """Add to the start of a line of float64."""
    store_part(totals, load_part(totals, len(values)) + convert(values, totals))


def add_totals(totals: Tensor, groups: int) -> Tensor:
    """From each task's (sums, channels) to each group's. A group is a list, or all of them."""
    out = temporary(totals, groups, *totals.shape[1:])
    add_shares(totals.view(groups, -1, out[0].numel()), out.view(groups, -1))
    return out
