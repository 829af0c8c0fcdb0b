"""The weight's gradient behind max pooling, where at most one output in four has a gradient.

Each filter adds up the inputs under its winners alone, with the lanes along a row of the kernel.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv import direct, shares
from mlfast.kernels.cpu.conv.algorithm import GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.shares import Shares, StripPair
from mlfast.kernels.cpu.conv.strips import (
    Source,
    Strip,
    fits_strips,
    geometry_of,
    locate,
    make_grid,
    read_window,
    window_shape,
)
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import broadcast, convert, lanes, sum_lanes, where
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, strided, vectors

_WINDOW_BYTES = 32 << 10  # which each filter reads again, and so should stay in L1
_TILES = 16, 12, 8, 4, 2  # rows of a strip
_STEP, _MOST_SUMS = 3, 9  # vectors in registers. Each needs a scalar register for its place
_LOWER_ROW, _RIGHT_COLUMN = 0b1100, 0b1010  # in a code of `Sink.mask`


class _Winners(NamedTuple):
    """A task's scratch memory. Each pooled pixel of a strip has one winner for each filter."""

    gradients: View  # (pooled pixels, filters)
    places: View  # likewise: where in the window its inputs start
    sums: View  # (filters, (kernel row, its run of inputs in whole vectors))


@jit
def _flat(window: View) -> View:
    return strided(window, (len(window) * window.strides[0],), (1,))


@jit
def _is_finite(window: View) -> bool:
    values, zeros = _flat(window), broadcast(0, vectors(window))
    for first in range(0, len(values), len(zeros)):
        zeros += 0 * load_part(values[first:], len(zeros))
    return sum_lanes(zeros) == 0


@jit
def _find_winners(
    job: Shares, strip: Strip, group: int, window: View, winners: _Winners, bias: View
) -> int:
    """Fill in the gradients and the places, add to the bias's sums, and return the count."""
    source, (down, across) = shares.source_of(job, group), job.geometry.stride
    top, left, width = strip.top >> 1, strip.left >> 1, lanes(window)
    codes = source.mask[strip.image, top:, left:][: strip.rows >> 1, : strip.columns >> 1]
    (rows, columns, _), filters = codes.shape, winners.gradients.shape[1]
    steps = winners.gradients.strides[0]
    staged = strided(winners.gradients, (rows, columns, filters), (columns * steps, steps, 1))
    read_window(source.pixels[strip.image], top, left, staged)

    gradients, places = vectors(winners.gradients), vectors(winners.places, width)
    row_step, column_step = down * window.strides[0], across * window.strides[1]
    for index in range(ceil_div(source.pixels.shape[3], width)):
        total = broadcast(0, gradients)
        for row in range(rows):
            for column in range(columns):
                pixel, corner = row * columns + column, 2 * (row * row_step + column * column_step)
                code = convert(load_part(codes[row, column, index * width :], width), np.int32)
                lower = where(code & _LOWER_ROW != 0, broadcast(row_step, code), 0)
                right = where(code & _RIGHT_COLUMN != 0, broadcast(column_step, code), 0)
                gradient = where(code != 0, gradients[pixel, index], 0)
                gradients[pixel, index], places[pixel, index] = gradient, lower + right + corner
                total += gradient
        vectors(bias)[index] += total
    return rows * columns


def _adder(count: int) -> Callable[[View, int, _Winners, int, int], None]:
    @jit
    def add(window: View, run: int, winners: _Winners, first: int, last: int) -> None:
        """Add to `count` vectors of each filter's sums from `first` on. A row has `run`."""
        numbers = tuple(min(first + i, last) for i in range(count))
        starts = tuple(
            numbers[i] // run * window.strides[0] + numbers[i] % run * lanes(window)
            for i in range(count)
        )
        values, width = _flat(window), lanes(window)
        lines = tuple(  # a vector starts at each value
            strided(vectors(values[starts[i] :]), (len(values) - starts[i] - width + 1,), (1,))
            for i in range(count)
        )
        for index in range(len(winners.sums)):
            sums = tuple(broadcast(0, vectors(values)) for _ in range(count))
            for pixel in range(len(winners.places)):
                place, gradient = winners.places[pixel, index], winners.gradients[pixel, index]
                sums = tuple(sums[i] + gradient * lines[i][place] for i in range(count))
            for i in unrolled(count):
                vectors(winners.sums)[index, first + i] += sums[i]

    return add


_add_three, _add_six, _add_nine = map(_adder, range(_STEP, _MOST_SUMS + 1, _STEP))


@jit
def _pooled_share(
    task: int, job: Shares, buffers: StripPair, window: View, scratch: _Winners
) -> None:
    start, end, group, weight, bias = shares.start_task(task, job)
    filters = shares.source_of(job, group).pixels.shape[3]
    depth = job.geometry.kernel[1] * window.shape[2]
    run = ceil_div(depth, lanes(window))
    clear(scratch.sums)
    for index in range(start, end):
        strip = locate(job.grid, index)
        shares.read_inputs(job, strip, group, window[: len(buffers.window)])
        if not _is_finite(window):  # even a gradient of 0 then gives NaN
            direct.direct_share(task, job, buffers)
            return
        count = _find_winners(job, strip, group, window, scratch, bias)
        winners = _Winners(scratch.gradients, scratch.places[:count], scratch.sums[:filters])
        for first in range(0, len(weight) * run, _MOST_SUMS):
            last = len(weight) * run - 1
            if last - first < _STEP:
                _add_three(window, run, winners, first, last)
            elif last - first < 2 * _STEP:
                _add_six(window, run, winners, first, last)
            else:
                _add_nine(window, run, winners, first, last)
    for row in range(len(weight)):
        clear(weight[row, depth:])
        copy(scratch.sums[:, row * run * lanes(window) :][:, :depth].T, weight[row])


def _tile(problem: Problem) -> int:
    """The tallest strip whose window is small enough."""
    pixel_bytes = min(problem.channels, shares.GROUP_CHANNELS) * problem.dtype.itemsize
    for tile in _TILES:
        rows, columns = window_shape(geometry_of(problem), make_grid(1, *problem.out_size, tile))
        if rows * columns * pixel_bytes <= _WINDOW_BYTES and tile <= problem.out_size[0]:
            break
    return tile


def _sum_count(problem: Problem, channels: int) -> int:
    run = ceil_div(problem.kernel[1] * channels, lane_count(problem.dtype))
    return round_up(problem.kernel[0] * run, _STEP)


def _work(problem: Problem) -> Work:
    groups, lanes = ceil_div(problem.channels, shares.GROUP_CHANNELS), lane_count(problem.dtype)
    sums = _sum_count(problem, ceil_div(problem.channels, groups))
    winners = groups * problem.outputs / 4
    strips = make_grid(problem.images, *problem.out_size, _tile(problem)).strips
    return {
        "products": winners * sums,
        "winners": winners * ceil_div(sums, _MOST_SUMS),
        "sums": groups * strips * problem.filters * sums,
        "inputs": problem.inputs / lanes * ceil_div(problem.filters, shares.GROUP_CHANNELS),
    }


def _run(
    problem: Problem, inputs: Tensor, gradient: Source, _: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    job, buffers = shares.divide(problem, inputs, gradient, _tile(problem), 1)
    (rows, columns, filters), dtype = buffers.gradient.shape, problem.dtype
    shape, sums = (rows * columns // 4, filters), _sum_count(problem, buffers.window.shape[2])
    winners = _Winners(
        Scratch(dtype, shape, skew=0, is_zeroed=False),
        Scratch(torch.int32, shape, skew=0, is_zeroed=False),
        Scratch(dtype, (filters, sums * lane_count(dtype)), is_zeroed=False),
    )
    # The last vector of a run may reach past the window.
    height, width, channels = buffers.window.shape
    spare = ceil_div(lane_count(dtype), width * channels)
    room = Scratch(dtype, (height + spare, width, channels))
    tasks, cost = shares.task_count(job), shares.task_cost(job) // 4
    launch(_pooled_share, job, buffers, room, winners, tasks=tasks, cost=cost)
    shares.store(job, buffers, out, bias)


GRADIENT = GradientAlgorithm(
    "pooled gradient",
    lambda problem: problem.is_max_pooled and fits_strips(problem),
    _work,
    _run,
    is_staged=True,
)
