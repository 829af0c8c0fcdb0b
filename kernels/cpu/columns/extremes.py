"""Each column's minimum and maximum in a dense table, at the speed of memory.

Several rows laid end to end are a whole number of vectors, in which each lane keeps to one column.
So unlike the summary, this transposes nothing. A column-major table is a stack of one-column ones.
"""

import math

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import where
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch, vectors

_FEWEST_VECTORS = 32  # in a group of rows, so that a stored vector is not needed again at once
_TASKS_PER_THREAD = 4
_AHEAD = 1024  # values


@jit
def _extremes_of_segment(task: int, tables: View, out: View, scratch: View) -> None:
    _, segments, _, group = out.shape
    x, segment = tables[task // segments], task % segments
    running = scratch[:2, :group]
    low, high = vectors(running[0]), vectors(running[1])
    for index in range(len(low)):
        low[index], high[index] = math.inf, -math.inf
    groups = ceil_div(len(x), group)
    for number in range(segment * groups // segments, (segment + 1) * groups // segments):
        start = min(number * group, len(x) - group)  # the last group overlaps the one before it
        values, ahead = vectors(x[start:]), vectors(x[start + _AHEAD :])
        for index in range(len(low)):
            prefetch(ahead[index:])
            value = values[index]
            # `minimum` and `maximum` would become slow masked stores here.
            low[index] = where(value < low[index], value, low[index])
            high[index] = where(value > high[index], value, high[index])
    copy(running, out[task // segments, segment])


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minima and maxima of the columns of a dense matrix of 512 rows or more."""
    tables = x[None] if x.is_contiguous() else x.T[..., None]
    count, n, d = tables.shape
    segments = ceil_div(_TASKS_PER_THREAD * torch.get_num_threads(), count)
    rows = lane_count(x.dtype) * ceil_div(_FEWEST_VECTORS, d)
    out = x.new_empty(count, segments, 2, rows * d)
    # The spare width keeps a core's prefetcher from taking the lines that another one writes.
    scratch = Scratch(x.dtype, (2, rows * d + _AHEAD), skew=0)
    tasks, cost = count * segments, n * d // segments
    launch(_extremes_of_segment, tables.view(count, -1), out, scratch, tasks=tasks, cost=cost)
    lows, highs = out.view(count, segments, 2, rows, d).unbind(2)
    return lows.amin((1, 2)).flatten(), highs.amax((1, 2)).flatten()
