"""Each channel's mean and variance, in one pass, from float64 sums around the first pixel."""

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.norm.shares import (
    add_totals,
    as_rows,
    channel_sum,
    count_shares,
    piece,
    share,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, convert, lanes
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, store_part, vectors

MEAN, VARIANCE = range(2)


@jit
def _add_deviations(values: View, centres: View, sums: View, index: int) -> None:
    deviation = convert(load_part(values, lanes(values)), centres) - centres[index]
    sums[0, index] += deviation
    sums[1, index] += deviation * deviation


@jit
def _sum_deviations(
    task: int, shares: int, lists: View, origin: View, totals: View, line: View
) -> None:
    rows, width = share(lists, task, shares), lanes(lists)
    for first in range(0, rows.shape[1], len(origin)):
        for channel in range(len(origin)):
            line[first + channel] = origin[channel]
    sums, centres = vectors(totals[task], width), vectors(line, width)
    whole, rest = rows.shape[1] // width, rows.shape[1] % width
    clear(totals[task])
    for row in range(len(rows)):
        for index in range(whole):
            _add_deviations(piece(rows, row, index * width, width), centres, sums, index)
        if rest > 0:
            _add_deviations(piece(rows, row, whole * width, rest), centres, sums, whole)


@jit
def _conclude(_: int, sums: View, origin: View, count: int, moments: View) -> None:
    for channel in range(len(origin)):
        total, squares = tuple(channel_sum(sums[at], channel, len(origin)) for at in range(2))
        moments[MEAN, channel] = origin[channel] + total / count
        scatter = squares - total * (total / count)
        moments[VARIANCE, channel] = 0 if scatter < 0 else scatter / count


@subroutine
def sum_powers(pixels: View, totals: View) -> None:
    """Fill (2, channels) with the sums of values that are in cache, and of their squares.

    `pixels` is (rows, columns, channels) of float32, whose squares are exact in float64.
    """
    width = lanes(pixels, 2)
    for first in range(0, pixels.shape[2], width):
        total = squares = broadcast(0, vectors(totals, width))
        for row in range(len(pixels)):
            for column in range(pixels.shape[1]):
                value = convert(load_part(pixels[row, column, first:], width), totals)
                total, squares = total + value, squares + value * value
        store_part(totals[0, first : pixels.shape[2]], total)
        store_part(totals[1, first : pixels.shape[2]], squares)


def moments_of_powers(totals: Tensor, count: int, moments: Tensor) -> None:
    """Fill `moments` from each part's `sum_powers`, of `count` pixels in all."""
    origin = torch.zeros(totals.shape[2], dtype=torch.float32, device="cpu")
    launch(
        _conclude, add_totals(totals, 1)[0], origin, count, moments, tasks=1, cost=8 * len(origin)
    )


def _around(origin: Tensor, lists: Tensor, moments: Tensor) -> None:
    shares, channels, length = count_shares(lists), len(origin), lists.shape[2]
    tasks, padded = len(lists) * shares, round_up(length, lane_count(lists.dtype))
    totals = temporary(lists, tasks, 2, padded, dtype=torch.float64)
    arguments = shares, lists, origin, totals, Scratch(torch.float64, (padded,))
    launch(_sum_deviations, *arguments, tasks=tasks, cost=8 * lists.numel() // tasks)
    sums, count = add_totals(totals, 1)[0, :, :length], lists.numel() // channels
    launch(_conclude, sums, origin, count, moments, tasks=1, cost=8 * length)


def channel_moments(images: Tensor, moments: Tensor) -> None:
    """Fill (2, channels) of float64 with the mean and the variance."""
    (lists,) = as_rows(images)
    origin = lists[0, 0, : images.shape[3]]
    if images.dtype == torch.float64:  # which has no digits to spare if that pixel is an outlier
        _around(origin, lists, first := temporary(moments, *moments.shape))
        origin = first[MEAN]
    _around(origin, lists, moments)


@jit
def _widen(_: int, mean: View, variance: View, moments: View) -> None:
    for channel in range(len(mean)):
        moments[MEAN, channel], moments[VARIANCE, channel] = mean[channel], variance[channel]


def fixed_moments(mean: Tensor, variance: Tensor) -> Tensor:
    """Running statistics, in the form of `channel_moments`."""
    moments = temporary(mean, 2, len(mean), dtype=torch.float64)
    launch(_widen, mean, variance, moments, tasks=1, cost=len(mean))
    return moments


@jit
def _update(_: int, moments: View, count: int, momentum: View, mean: View, variance: View) -> None:
    new, old, unbiased = float(momentum[0]), 1 - float(momentum[0]), count / (count - 1)
    for channel in range(len(mean)):
        mean[channel] = old * mean[channel] + new * moments[MEAN, channel]
        variance[channel] = old * variance[channel] + new * unbiased * moments[VARIANCE, channel]


def update_estimates(
    moments: Tensor, count: int, momentum: Tensor, mean: Tensor, variance: Tensor
) -> None:
    """Move the running statistics towards the moments of `count` pixels."""
    launch(_update, moments, count, momentum.view(1), mean, variance, tasks=1, cost=8 * len(mean))
