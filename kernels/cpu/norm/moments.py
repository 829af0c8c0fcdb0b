"""Each channel's mean and variance, in one pass, from float64 sums around the first pixel."""

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.norm.shares import (
    BLOCK,
    REGISTERS,
    accumulate,
    add_totals,
    as_lists,
    count_shares,
    share,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, convert, lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part

MEAN, VARIANCE = range(2)


@jit
def _sum_deviations(task: int, shares: int, lists: View, origin: View, totals: View) -> None:
    pixels, width = share(lists, task, shares), lanes(lists, REGISTERS)
    clear(totals[task])
    for top in range(0, len(pixels), BLOCK):
        for first in range(0, len(origin), width):
            block = pixels[top : top + BLOCK, first:]
            centre = convert(load_part(origin[first:], width), totals)
            total = squares = broadcast(0, centre)
            for pixel in range(len(block)):
                deviation = convert(load_part(block[pixel], width), totals) - centre
                total += deviation
                squares += deviation * deviation
            accumulate(totals[task, 0, first:], total)
            accumulate(totals[task, 1, first:], squares)


@jit
def _conclude(_: int, sums: View, origin: View, count: int, moments: View, estimates: View) -> None:
    for channel in range(len(origin)):
        offset = sums[0, channel] / count
        mean, scatter = origin[channel] + offset, sums[1, channel] - sums[0, channel] * offset
        moments[MEAN, channel], moments[VARIANCE, channel] = mean, scatter / count
        estimates[MEAN, channel], estimates[VARIANCE, channel] = mean, scatter / (count - 1)


def _around(origin: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
    shares, channels = count_shares(lists), len(origin)
    tasks = len(lists) * shares
    totals = temporary(lists, tasks, 2, channels, dtype=torch.float64)
    cost = 8 * lists.numel() // tasks
    launch(_sum_deviations, shares, lists, origin, totals, tasks=tasks, cost=cost)
    results = temporary(totals, 2, channels), temporary(lists, 2, channels)
    count = lists.numel() // channels
    launch(_conclude, add_totals(totals, 1)[0], origin, count, *results, tasks=1, cost=8 * channels)
    return results


def channel_moments(images: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance in float64, and their unbiased estimates in the images' dtype."""
    (lists,) = as_lists(images)
    origin = lists[0, 0]
    if images.dtype == torch.float64:  # which has no digits to spare if that pixel is an outlier
        origin = _around(origin, lists)[0][MEAN]
    return _around(origin, lists)
