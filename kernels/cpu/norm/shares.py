"""How these passes divide their work. The shapes alone decide it, and so the rounding of sums.

Operands are lists of pixels: (list, pixel, channel). A list is one image, or the whole batch. Each
pass reads them in the order of memory, as the processor's prefetcher follows no other.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, specialized
from mlfast.kernels.cpu.maps import as_long_rows, copy_images, has_dense_channels
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, convert
from mlfast.kernels.cpu.sums import add_shares
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.view import View, load_part, store_part, strided
from mlfast.kernels.epilogue import Activation

#: Rows of a list that are summed in the operands' own precision, before that goes into float64.
BLOCK = 16

_SHARE_ROWS = 32  # beside which a share's own sums cost little
_MOST_SHARES = 64
_LONG_ROW = 128  # values, beside which the start of a row costs little
_LONGEST_ROW = 1024  # whose numbers and sums leave room in L1


def has_even_steps(images: Tensor) -> bool:
    """Whether each image is a list of pixels as it lies."""
    return has_dense_channels(images) and as_long_rows(images)[0].shape[1] == 1


def _with_even_steps(images: Tensor) -> Tensor:
    if has_even_steps(images):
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


def pixels_in_row(images: Tensor) -> int:
    """How many pixels are best taken as one row, which is then long and of whole vectors."""
    _, rows, columns, channels = images.shape
    width = lane_count(images.dtype)
    count = math.gcd(rows * columns, width)
    while count > 1 and (
        count * channels > _LONGEST_ROW
        or (count // 2 * channels % width == 0 and count // 2 * channels >= _LONG_ROW)
    ):
        count //= 2
    return count


def as_rows(*operands: Tensor | None, joins_images: bool = True) -> list[Tensor]:
    """`as_lists`, with `pixels_in_row` as one row if no operand has gaps. The first is not None."""
    lists, count = as_lists(*operands, joins_images=joins_images), pixels_in_row(operands[0])  # type: ignore[arg-type]
    if any(x.numel() > 0 and x.stride(1) != x.shape[2] for x in lists):
        return lists
    return [x.view(len(x), -1, count * x.shape[2]) if x.numel() > 0 else x for x in lists]


def count_shares(lists: Tensor) -> int:
    """For each list. The number is even, to suit most machines."""
    count, pixels, _ = lists.shape
    return 2 * min(ceil_div(pixels, 2 * _SHARE_ROWS), ceil_div(_MOST_SHARES, 2 * count))


@jit
def share(lists: View, task: int, shares: int) -> View:
    """A task's pixels."""
    start, end = share_of(lists.shape[1], task % shares, shares)
    return lists[task // shares, start:end]


@jit
def or_line(rows: View, line: View, like: View) -> View:
    """For an operand that is absent, one line stands in for all rows. That spares a branch."""
    return rows if len(rows) > 0 else strided(line, like.shape, (0, 1))


@jit
def piece(rows: View, row: int, first: int, count: int) -> View:
    """Some values of a row. If `count` is a constant, loading them takes no test."""
    return strided(strided(rows[row], (rows.shape[1],), (1,))[first:], (count,), (1,))


def _with_curve(curve: Any) -> Callable[[Activation], Activation]:
    @jit
    def with_curve(activation: Activation) -> Activation:
        return Activation(curve, activation.low, activation.high, activation.slope)

    return with_curve


#: Takes an activation's curve as a `Constant` first. A kernel then holds the code of no other.
with_curve = specialized(_with_curve)


@jit
def accumulate(totals: View, values: Vector) -> None:
    """Add to the start of a line of float64."""
    store_part(totals, load_part(totals, len(values)) + convert(values, totals))


def add_totals(totals: Tensor, groups: int) -> Tensor:
    """From each task's (sums, channels) to each group's. A group is a list, or all of them."""
    out = temporary(totals, groups, *totals.shape[1:])
    add_shares(totals.view(groups, -1, out[0].numel()), out.view(groups, -1))
    return out


@jit
def channel_sum(line: View, channel: int, channels: int) -> float:
    """Of a line that has a sum for each value of a row."""
    total = line[channel]
    for index in range(channel + channels, len(line), channels):
        total += line[index]
    return total
