"""Resizes uint8 images by a separable filter in fixed point.

A pass adds whole rows, so that a vector's lanes share their weight. The horizontal pass therefore
works on a transposed band of the image, which also parts interleaved channels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up, with_huge_pages
from mlfast.kernels.cpu.simd import broadcast, convert, minimum
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided, vectors
from mlfast.kernels.resize_filter import WEIGHT_BITS, Filter

_BAND = lane_count(torch.uint8)  # the side of the squares that `copy` transposes


class _Work(NamedTuple):
    columns: View  # (width x channels, band)
    narrowed: View  # (padded new width, band)
    planes: View  # (channels, padded height, padded new width)
    result: View  # (new height, padded new width)


@jit
def _mix_rows(source: View, taps: Filter, target: View) -> None:
    rows, mixed = vectors(source), vectors(target)
    half = broadcast(1 << (WEIGHT_BITS - 1), vectors(taps.weights, _BAND))
    for row in range(len(taps.starts)):
        weights, first = taps.weights[row], taps.starts[row]
        for index in range(mixed.shape[1]):
            total = half
            for tap in range(len(weights)):
                total += convert(rows[first + tap, index], np.int32) * weights[tap]
            mixed[row, index] = convert(minimum(total >> WEIGHT_BITS, 255), np.uint8)


@jit
def _resize_slice(
    task: int, images: View, filters: tuple[Filter, Filter], slices: int, out: View, work: _Work
) -> None:
    """Some rows of one result, from the rows of its image that they reach."""
    (across, whole), index = filters, task // slices
    top, bottom = share_of(out.shape[1], task % slices, slices)
    down, first_row = Filter(whole.starts[top:bottom], whole.weights[top:bottom]), whole.starts[top]
    image = images[index, first_row : whole.starts[bottom - 1] + whole.weights.shape[1]]
    channels, step = len(work.planes), work.columns.strides[0]
    for start in range(0, len(image), _BAND):
        first = max(min(start, len(image) - _BAND), 0)  # the last band overlaps the one before it
        copy(image[first : first + _BAND].T, work.columns)
        for channel in range(channels):
            shape = (image.shape[1] // channels, work.columns.shape[1])
            own = strided(work.columns[channel:], shape, (channels * step, 1))
            _mix_rows(own, across, work.narrowed)
            copy(work.narrowed.T, work.planes[channel, first_row + first :])
    for channel in range(channels):
        _mix_rows(work.planes[channel], down, work.result)
        copy(work.result[: bottom - top, : out.shape[2]], out[index * channels + channel, top:])


def plan_resize(images: Tensor, across: Filter, down: Filter) -> Callable[[Tensor], Tensor]:
    """A function that filters (n, channels, height, width) images like these along both axes.

    It is not a `Recording`, as photos come in so many sizes that many a plan runs only once.
    """
    (n, channels, height, width), size = images.shape, (len(down.starts), len(across.starts))
    interleaved = channels if images.stride(1) == 1 else 1
    padded = round_up(size[1], _BAND)
    work = _Work(
        Scratch(torch.uint8, (interleaved * width, _BAND)),
        Scratch(torch.uint8, (padded, _BAND)),
        Scratch(torch.uint8, (interleaved, height + _BAND, padded)),
        Scratch(torch.uint8, (size[0], padded)),
    )
    cost = 4 * interleaved * (height * width + size[0] * size[1])
    # Slices overlap by the filter's reach, so there are only as many as fill the threads.
    count, threads = n * channels // interleaved, torch.get_num_threads()
    wanted = 1 if count >= 4 * threads else threads // math.gcd(count, threads)
    slices = max(min(wanted, height // (4 * _BAND), size[0]), 1)

    def resize(images: Tensor) -> Tensor:
        rows = images.permute(0, 2, 3, 1).flatten(2) if interleaved > 1 else images.flatten(0, 1)
        out = with_huge_pages(images.new_empty(n * channels, *size))
        tasks = {"tasks": count * slices, "cost": cost // slices}
        launch(_resize_slice, rows, (across, down), slices, out, work, **tasks)
        return out.view(n, channels, *size)

    return resize
