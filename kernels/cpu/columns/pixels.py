"""Exact sums of uint8 pixels, by channel.

Memory is read in order. Where channels alternate in it, they repeat in the lanes after as many
vectors as there are channels, so each of those vectors has sums of its own.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit, specialized
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import broadcast, convert, maximum, minimum
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch, vectors

_LANES = lane_count(torch.float32)
_STEPS = 1 << 14  # for a lane in one task, whose squares then fit in an int32
_AHEAD = 2048  # bytes
_TOTAL, _SQUARES, _LOW, _HIGH = range(4)


@specialized
def _add_runs(period: int) -> Callable[[View, View, View], None]:
    @jit
    def add_runs(runs: View, out: View, like: View) -> None:
        """Sum the rows of `runs`, in which `period` channels take turns, into `out`."""
        zero, step = broadcast(0, vectors(like)), period * _LANES
        totals = squares = highs = tuple(zero for _ in range(period))
        lows = tuple(zero + 255 for _ in range(period))
        ahead = _AHEAD if len(runs) == 1 else runs.strides[0] * ceil_div(_AHEAD, runs.shape[1])
        for index in range(len(runs)):
            run = runs[index]
            for start in range(0, len(run) - step + 1, step):
                prefetch(run[start + ahead :])
                group = vectors(run[start:], _LANES)
                values = tuple(convert(group[i], np.int32) for i in range(period))
                totals = tuple(totals[i] + values[i] for i in range(period))
                squares = tuple(squares[i] + values[i] * values[i] for i in range(period))
                lows = tuple(minimum(lows[i], values[i]) for i in range(period))
                highs = tuple(maximum(highs[i], values[i]) for i in range(period))
            for at in range(len(run) // step * step, len(run)):
                value = int(run[at])
                _add(out[:, at % period], value, value * value, value, value)
        for i in range(period):
            for lane in range(_LANES):
                channel = out[:, (i * _LANES + lane) % period]
                _add(channel, totals[i][lane], squares[i][lane], lows[i][lane], highs[i][lane])

    return add_runs


@jit
def _add(sums: View, total: int, squares: int, low: int, high: int) -> None:
    sums[_TOTAL], sums[_SQUARES] = sums[_TOTAL] + total, sums[_SQUARES] + squares
    sums[_LOW], sums[_HIGH] = min(sums[_LOW], low), max(sums[_HIGH], high)


@jit
def _sum_pixels(
    task: int, period: Constant, runs: View, size: tuple[int, int], out: View, like: View
) -> None:
    """`runs` is (images, planes, length). A task has some images, or a piece of one."""
    (images, length), pieces = size, ceil_div(runs.shape[2], size[1])
    some, first = runs[task // pieces * images :][:images], task % pieces * length
    for channel in range(out.shape[2]):
        out[task, _TOTAL, channel] = out[task, _SQUARES, channel] = out[task, _HIGH, channel] = 0
        out[task, _LOW, channel] = 255
    for plane in range(runs.shape[1]):
        _add_runs(period, some[:, plane, first : first + length], out[task, :, plane:], like)


def pixel_sums(images: Tensor) -> Tensor:
    """Return int64 (parts, 4, channels): the sums, sums of squares, minima and maxima of parts.

    `images` is (n, channels, height, width), either contiguous or with up to 4 channels last.
    """
    n, channels = images.shape[:2]
    period = 1 if images.is_contiguous() else channels
    runs = images.view(n, channels, -1) if period == 1 else images.movedim(1, 3).view(1, 1, -1)
    length = min(runs.shape[2], _STEPS * _LANES * period)
    size = max(min(_STEPS * _LANES // length, (1 << 19) // runs[0].numel()), 1), length
    tasks = ceil_div(len(runs), size[0]) * ceil_div(runs.shape[2], length)
    out = images.new_empty(tasks, 4, channels, dtype=torch.int64)
    like = images.new_empty(0, dtype=torch.int32)
    launch(_sum_pixels, Constant(period), runs, size, out, like, tasks=tasks, cost=size[0] * length)
    return out
