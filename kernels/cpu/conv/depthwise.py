"""Convolution in groups narrower than a vector, of which depthwise is the narrowest.

The lanes are channels. A filter reads only its own group, which is in the same vector, so one
permutation for each channel of a group lines the inputs up. No other group's value is multiplied,
not even by 0, and so NaN stays in its group.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import Constant, jit, specialized
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv.algorithm import Algorithm, GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.implicit import Reach, reach_of
from mlfast.kernels.cpu.conv.partials import copy_taps
from mlfast.kernels.cpu.conv.sink import Sink, finish_row
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    concatenate,
    convert,
    halves,
    lane_numbers,
    lanes,
    permute,
)
from mlfast.kernels.cpu.sums import add_shares, sum_pixels
from mlfast.kernels.cpu.target import VECTOR_REGISTERS, lane_count
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, local, vectors

_RUN = 7  # outputs of one row that share their inputs
_WIDEST_WINDOW = 7  # its weights, the sums and one input are 15 vectors, which must be in registers
_TASK_RUNS = 8
_SHARE_PIXELS = 512
_MOST_SHARES = 32


class Window(NamedTuple):
    """What a kernel is compiled for. Any other row of taps is taken as windows of one tap."""

    taps: int
    stride: int
    is_grouped: bool
    registers: int  # in a vector


@jit
def _as_it_is(values: Vector, group: int, member: int) -> Vector:
    return values


@jit
def _line_up(values: Vector, group: int, member: int) -> Vector:
    """In each lane, this member of the lane's group."""
    return permute(values, (convert(lane_numbers(len(values)), np.int32) & -group) + member)


@jit
def _line_up_pair(values: Vector, group: int, member: int) -> Vector:
    low, high = halves(values)
    return concatenate(_line_up(low, group, member), _line_up(high, group, member))


_LINE_UPS = _as_it_is, _line_up, _line_up_pair  # by the registers that need one


@jit
def _vector_start(index: int, span: int, channels: int) -> int:
    """The last vector overlaps the one before it, which is faster than masking."""
    return min(index * span, channels - span)


def _run_of_sums(window: Window) -> Callable[..., None]:
    taps, stride, is_grouped, registers = window
    line_up = _LINE_UPS[is_grouped and registers]

    @jit
    def run_of_sums(
        image: View, weights: View, reach: Reach, top: int, left: int, out: View
    ) -> None:
        """weights: (kernel rows, members of a group, kernel columns, channels)."""
        (height, width, channels), (down, across), group = (
            image.shape,
            reach.dilation,
            weights.shape[1],
        )
        step, span = reach.stride[1] if taps == 1 else 1, lanes(out, registers)
        first_row, end_row = (
            ceil_div(max(-top, 0), down),
            min(ceil_div(height - top, down), len(weights)),
        )
        for index in range(ceil_div(channels, span)):
            first, sums = _vector_start(index, span, channels), local(vectors(out, span), _RUN)
            for output in unrolled(_RUN):
                sums[output] = 0
            for i in range(first_row, end_row):
                row = image[top + i * down]
                for member in range(group if is_grouped else 1):
                    for j in range(weights.shape[2] if taps == 1 else 1):
                        factors = vectors(weights[i, member, j:, first:], span)[:, 0]
                        w, start = tuple(factors[tap] for tap in range(taps)), left + j * across
                        for x in unrolled((_RUN - 1) * stride + taps):
                            if 0 <= start + x * step < width:
                                pixel = row[start + x * step]
                                value = line_up(vectors(pixel[first:], span)[0], group, member)
                                for tap in unrolled(
                                    max(x % stride, x - (_RUN - 1) * stride),
                                    min(taps, x + 1),
                                    stride,
                                ):
                                    sums[(x - tap) // stride] += value * w[tap]
            for output in unrolled(_RUN):
                vectors(out[output, first:], span)[0] = sums[output]

    return run_of_sums


_sum_run = specialized(_run_of_sums)


@jit
def _depthwise_runs(
    task: int, window: Constant, inputs: View, weights: View, reach: Reach, sink: Sink, sums: View
) -> None:
    (rows, columns), _, stride, padding, _ = reach
    across = ceil_div(columns, _RUN * _TASK_RUNS)
    line, start = task // across, task % across * _RUN * _TASK_RUNS
    image, row = line // rows, line % rows
    for left in range(start, min(start + _RUN * _TASK_RUNS, columns), _RUN):
        corner = row * stride[0] - padding[0], left * stride[1] - padding[1]
        _sum_run(window, inputs[image], weights, reach, corner[0], corner[1], sums)
        finish_row(sums, sink, image, row, left)


@jit
def _pack_row(row: int, taps: View, packed: View, is_mirrored: bool) -> None:
    groups, rows, columns, group, _ = taps.shape
    for member in range(group):
        for column in range(columns):
            i, j = (rows - 1 - row, columns - 1 - column) if is_mirrored else (row, column)
            source, target = taps[:, i, j, member], packed[row, member, column]
            for index in range(groups):
                for lane in range(group):
                    target[index * group + lane] = source[index, lane]


def _supports(problem: Problem) -> bool:
    lanes, group = lane_count(problem.dtype), problem.channels
    return group == problem.filters and lanes % group == 0 and problem.groups * group >= lanes


def _window(problem: Problem) -> Window:
    taps, stride = problem.kernel[1], problem.stride[1]
    shares_inputs = stride < taps <= _WIDEST_WINDOW and stride <= 2 and problem.dilation[1] == 1
    channels, pair = problem.groups * problem.channels, 2 * lane_count(problem.dtype)
    # Two registers halve the share of the loops around the arithmetic.
    registers = 2 if VECTOR_REGISTERS[0] > 2 and channels >= pair else 1
    return Window(*((taps, stride) if shares_inputs else (1, 1)), problem.channels > 1, registers)


def _padded_channels(problem: Problem) -> int:
    span = _window(problem).registers * lane_count(problem.dtype)
    return round_up(problem.groups * problem.channels, span)


def _work(problem: Problem) -> Work:
    (rows, columns), window = problem.out_size, _window(problem)
    vectors = _padded_channels(problem) // lane_count(problem.dtype)
    runs = problem.images * rows * ceil_div(columns, _RUN)
    products = runs * _RUN * vectors * problem.taps * problem.channels
    return {
        "products": products,
        "loads": products * window.stride / window.taps,
        "permutations": products * window.is_grouped / window.taps,
        "sums": problem.pixels * vectors,
        "runs": runs,
    }


def _pack(problem: Problem, taps: Tensor) -> Tensor:
    (rows, columns), group = problem.kernel, problem.channels
    packed = temporary(taps, rows, group, columns, problem.groups * group)
    cost = 32 * problem.weights // max(rows, 1)
    launch(_pack_row, taps, packed, problem.is_mirrored, tasks=rows, cost=cost)
    return packed


def _run(problem: Problem, source: Source, weights: Tensor, sink: Sink) -> None:
    (rows, columns), channels = problem.out_size, weights.shape[3]
    sums = Scratch(problem.dtype, (_RUN, channels), skew=0, is_zeroed=False)
    inputs = with_dense_channels(source.pixels)
    arguments = Constant(_window(problem)), inputs, weights, reach_of(problem), sink, sums
    tasks = problem.images * rows * ceil_div(columns, _RUN * _TASK_RUNS)
    cost = min(columns, _RUN * _TASK_RUNS) * (2 * weights.numel() + 8 * channels)
    launch(_depthwise_runs, *arguments, tasks=tasks, cost=cost)


def _row_of_gradients(window: Window) -> Callable[..., None]:
    taps, stride, is_grouped, registers = window
    line_up = _LINE_UPS[is_grouped and registers]

    @jit
    def row_of_gradients(row: View, gradient: View, reach: Reach, left: int, out: View) -> None:
        """Add to `out`, (members of a group, kernel columns, whole vectors of channels)."""
        (width, channels), group = row.shape, len(out)
        step, span = reach.stride[1] if taps == 1 else 1, lanes(out, registers)
        for index in range(ceil_div(channels, span)):
            first, factors = _vector_start(index, span, channels), local(vectors(out, span), _RUN)
            for output in unrolled(_RUN):
                factors[output] = 0
                if output < len(gradient):
                    factors[output] = vectors(gradient[output, first:], span)[0]
            for member in range(group if is_grouped else 1):
                for j in range(out.shape[1] if taps == 1 else 1):
                    sums, start = local(factors, taps), left + j * reach.dilation[1]
                    for tap in unrolled(taps):
                        sums[tap] = 0
                    for x in unrolled((_RUN - 1) * stride + taps):
                        if 0 <= start + x * step < width:
                            pixel = row[start + x * step]
                            value = line_up(vectors(pixel[first:], span)[0], group, member)
                            for tap in unrolled(
                                max(x % stride, x - (_RUN - 1) * stride), min(taps, x + 1), stride
                            ):
                                if (x - tap) // stride < len(gradient):
                                    sums[tap] += value * factors[(x - tap) // stride]
                    for tap in unrolled(taps):
                        vectors(out, span)[member, j + tap, index] += sums[tap]

    return row_of_gradients


_add_row = specialized(_row_of_gradients)


@jit
def _depthwise_share(
    share: int,
    window: Constant,
    span: int,
    inputs: View,
    gradient: View,
    reach: Reach,
    out: View,
    sums: View,
) -> None:
    """`out` is (shares, kernel rows, members, kernel columns, channels), and `sums` one share."""
    (rows, columns), kernel, stride, padding, dilation = reach
    runs = ceil_div(columns, _RUN)
    start, end = share_of(len(gradient) * rows * runs, share, len(out))
    for run in range(start, end):
        image, row, left = run // runs // rows, run // runs % rows, run % runs * _RUN
        for i in range(kernel[0]):
            y, x = row * stride[0] - padding[0] + i * dilation[0], left * stride[1] - padding[1]
            if 0 <= y < inputs.shape[1]:
                _add_row(window, inputs[image, y], gradient[image, row, left:], reach, x, sums[i])
    channels, last = out.shape[4], sums.shape[3] - span
    for i in range(kernel[0]):
        for member in range(sums.shape[1]):
            totals, target = sums[i, member], out[share, i, member]
            copy(totals[:, :last], target)
            copy(totals[:, last:], target[:, channels - span :])
            clear(totals)


def _run_gradient(
    problem: Problem, inputs: Tensor, source: Source, _: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    (rows, columns), group, channels = problem.kernel, problem.channels, inputs.shape[3]
    shares = min(2 * ceil_div(problem.pixels, 2 * _SHARE_PIXELS), _MOST_SHARES)
    partials = temporary(inputs, shares, rows, group, columns, channels)
    sums = Scratch(problem.dtype, (rows, group, columns, _padded_channels(problem)))
    inputs, gradient = with_dense_channels(inputs), with_dense_channels(source.pixels)
    window = _window(problem)
    span = window.registers * lane_count(problem.dtype)
    arguments = Constant(window), span, inputs, gradient, reach_of(problem), partials, sums
    launch(
        _depthwise_share,
        *arguments,
        tasks=shares,
        cost=2 * problem.pixels * problem.weights // shares,
    )
    add_shares(partials.flatten(1)[None], partials[0].view(1, -1))
    copy_taps(partials[0].unflatten(3, (-1, group)).permute(3, 0, 2, 1, 4), out)
    if bias is not None:
        sum_pixels(gradient, bias[None])


FORWARD = Algorithm("depthwise", _supports, _work, _pack, _run, is_staged=False)
GRADIENT = GradientAlgorithm("depthwise gradient", _supports, _work, _run_gradient, is_staged=False)
