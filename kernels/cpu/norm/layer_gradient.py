"""The gradients of LayerNorm over each pixel's channels. Its moments are worked out again."""

import math

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.norm.shares import (
    BLOCK,
    accumulate,
    add_totals,
    as_lists,
    count_shares,
    share,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    lane_numbers,
    lanes,
    sum_each,
    sum_lanes,
    where,
)
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, local, store_part, vectors

_MEAN, _GAIN, _LEVEL, _TILT = range(4)


@jit
def _weights(scale: View, first: int) -> Vector:
    return load_part(scale[first:], lanes(scale)) if len(scale) else broadcast(1, vectors(scale))


@jit
def _describe(pixel: View, gradient: View, scale: View, eps: float, numbers: View) -> None:
    """Fill in its moments, and the part of its gradient that would only move those."""
    width, total = lanes(pixel), broadcast(0, vectors(pixel))
    squares = slopes = products = total
    for first in range(0, len(pixel), width):
        total += load_part(pixel[first:], width)
    mean = sum_lanes(total) / len(pixel)
    for first in range(0, len(pixel), width):
        centred = load_part(pixel[first:], width) - mean
        if first + width > len(pixel):
            centred = where(lane_numbers(width) < len(pixel) - first, centred, 0)
        slope = load_part(gradient[first:], width) * _weights(scale, first)
        squares, slopes = squares + centred * centred, slopes + slope
        products += slope * centred
    sums, share = sum_each((squares, slopes, products)), 1 / len(pixel)
    gain = 1 / math.sqrt(sums[0] * share + eps)
    numbers[_MEAN], numbers[_GAIN] = mean, gain
    numbers[_LEVEL], numbers[_TILT] = sums[1] * share, sums[2] * share * gain


@jit
def _layer_norm_share(
    task: int, shares: int, lists: tuple[View, View, View], scale: View, eps: float, totals: View
) -> None:
    gradient, inputs, out = tuple(share(lists[at], task, shares) for at in range(3))
    width, numbers = lanes(out), local(out, BLOCK, 4)
    clear(totals[task])
    for top in range(0, len(out), BLOCK):
        count = min(BLOCK, len(out) - top)
        for at in range(count):
            _describe(inputs[top + at], gradient[top + at], scale, eps, numbers[at])
        for first in range(0, out.shape[1], width):
            weights = _weights(scale, first)
            total = products = broadcast(0, weights)
            for at in range(count):
                mean, gain, level, tilt = tuple(numbers[at, i] for i in range(4))
                normal = (load_part(inputs[top + at, first:], width) - mean) * gain
                d = load_part(gradient[top + at, first:], width)
                total, products = total + d, products + d * normal
                store_part(out[top + at, first:], (d * weights - level - normal * tilt) * gain)
            accumulate(totals[task, 0, first:], products)
            accumulate(totals[task, 1, first:], total)


@jit
def _store_lines(_: int, sums: View, d_weight: View, d_bias: View) -> None:
    for channel in range(len(d_weight)):
        d_weight[channel], d_bias[channel] = sums[0, channel], sums[1, channel]


def layer_norm_gradients(
    gradient: Tensor,
    images: Tensor,
    scale: Tensor | None,
    eps: float,
    d_images: Tensor,
    d_weight: Tensor,
    d_bias: Tensor,
) -> None:
    """`d_images` and `scale` are contiguous."""
    lists, channels = tuple(as_lists(gradient, images, d_images)), images.shape[3]
    scale, shares = absent(images.dtype, 1) if scale is None else scale, count_shares(lists[0])
    tasks = len(lists[0]) * shares
    totals = temporary(images, tasks, 2, channels, dtype=torch.float64)
    cost = 32 * images.numel() // tasks
    launch(_layer_norm_share, shares, lists, scale, eps, totals, tasks=tasks, cost=cost)
    launch(_store_lines, add_totals(totals, 1)[0], d_weight, d_bias, tasks=1, cost=channels)
