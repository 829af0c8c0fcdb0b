"""Convolution in groups narrower than a vector, of which depthwise is the narrowest.

The lanes are channels. A filter reads only its own group, which is in the same vector, so one
permutation for each channel of a group lines the inputs up. No other group's value is multiplied,
not even by 0, and so NaN stays in its group.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import Constant, jit, specialized
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv.algorithm import Algorithm, GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.implicit import Reach, is_cold, reach_of, splits_by_panel
from mlfast.kernels.cpu.conv.partials import copy_taps
from mlfast.kernels.cpu.conv.sink import Sink
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.epilogue import (
    Finish,
    finish_pixels,
    from_channel,
    is_light,
    light_finisher,
    scale_and_bias,
    split_off_light,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.norm.moments import sum_powers
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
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
from mlfast.kernels.cpu.threads import launch, on_one_thread, thread_count
from mlfast.kernels.cpu.view import View, local, strided, vectors

_RUN = 7  # outputs of one row that share their inputs
_WIDEST_WINDOW = 7  # its weights, the sums and one input are 15 vectors, which must be in registers
_TASK_RUNS = 8
_TASK_ROWS, _COLD_TASK_ROWS = 14, 4  # the prefetcher follows only a few rows at once
_SHARE_PIXELS = 512
_MOST_SHARES = 32

_finish_lightly = light_finisher(_RUN)


class Window(NamedTuple):
    """What a kernel is compiled for. Any other row of taps is taken as windows of one tap."""

    taps: int
    stride: int
    is_grouped: bool
    registers: int  # in a vector


class _Patch(NamedTuple):
    """The outputs of one task."""

    rows: int
    columns: int
    parts: int  # of the channels
    is_by_part: bool  # neighbouring tasks share their channels, not their pixels


class _Target(NamedTuple):
    """Some pixels of one image."""

    out: View
    residual: View  # it has no rows if there is none
    finish: Finish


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
    def add_row(row: View, weights: View, reach: Reach, left: int, sums: View) -> None:
        """weights: (members of a group, kernel columns) of vectors."""
        step, span, group = reach.stride[1] if taps == 1 else 1, lanes(row, registers), len(weights)
        for member in range(group if is_grouped else 1):
            for j in range(weights.shape[1] if taps == 1 else 1):
                factors = strided(weights[member, j:], (weights.shape[1] - j,), (span,))
                w, start = tuple(factors[tap] for tap in range(taps)), left + j * reach.dilation[1]
                for x in unrolled((_RUN - 1) * stride + taps):
                    if 0 <= start + x * step < len(row):
                        value = line_up(vectors(row[start + x * step], span)[0], group, member)
                        for tap in unrolled(
                            max(x % stride, x - (_RUN - 1) * stride), min(taps, x + 1), stride
                        ):
                            sums[(x - tap) // stride] += value * w[tap]

    @jit
    def column_of_runs(
        image: View, weights: View, reach: Reach, top: int, left: int, target: _Target
    ) -> None:
        """Fill the first vector of each pixel of `target`, whose corner reads from this pixel."""
        (out, residual, finish), span = target, lanes(image, registers)
        sums, factors = local(vectors(image, span), _RUN), vectors(weights, span)[:, :, :, 0]
        scale, bias = scale_and_bias(finish, 0, broadcast(0, sums))
        for row in range(len(out)):
            for output in unrolled(_RUN):
                sums[output] = 0
            for i in range(len(weights)):
                y = top + row * reach.stride[0] + i * reach.dilation[0]
                if 0 <= y < len(image):
                    add_row(image[y], factors[i], reach, left, sums)
            outs = strided(out[row], (out.shape[1], span), out.strides[1:])
            others = strided(residual[row:], (len(residual) and _RUN, span), residual.strides[1:])
            tile = tuple(sums[output] * scale + bias for output in range(_RUN))
            _finish_lightly(tile, others, finish, outs)

    return column_of_runs


_fill_column = specialized(_run_of_sums)


@jit
def _depthwise_patch(
    task: int,
    window: Constant,
    inputs: View,
    weights: View,
    reach: Reach,
    sink: Sink,
    patch: _Patch,
) -> None:
    (rows, columns), _, stride, padding, _ = reach
    down, across = ceil_div(rows, patch.rows), ceil_div(columns, patch.columns)
    place, part = task // patch.parts, task % patch.parts
    if patch.is_by_part:
        place, part = task % (len(inputs) * down * across), task // (len(inputs) * down * across)
    image, top = place // across // down, place // across % down * patch.rows
    start, channels, span = place % across * patch.columns, inputs.shape[3], weights.shape[4]
    out = sink.out[image, top : top + patch.rows, start : start + patch.columns]
    residual = sink.residual[image, top:, start:] if len(sink.residual) else out[:0]
    finish, rest = split_off_light(sink.finish)
    early = residual if is_light(sink.finish) else out[:0]
    # The last vector overlaps the one before it, so one task must have both.
    first_index, end_index = share_of(channels // span, part, patch.parts)
    end_index = len(weights) if part == patch.parts - 1 else end_index
    for index in range(first_index, end_index):
        first = _vector_start(index, span, channels)
        for left in range(0, out.shape[1], _RUN):
            y, x = top * stride[0] - padding[0], (start + left) * stride[1] - padding[1]
            outs, others = out[:, left : left + _RUN, first:], early[:, left:, first:]
            target = _Target(outs, others, from_channel(finish, first))
            _fill_column(window, inputs[image, :, :, first:], weights[index], reach, y, x, target)
    first, end = first_index * span, end_index * span
    for row in range(0 if is_light(sink.finish) else len(out)):
        sums = out[row, :, first:end]
        finish_pixels(sums, residual[row, :, first:] if len(residual) else sums[:0], rest, sums)
    if len(sink.totals) > 0:
        sum_powers(out[:, :, first:end], sink.totals[place, :, first:])


@jit
def _pack_vector(index: int, taps: View, packed: View, is_mirrored: bool) -> None:
    groups, rows, columns, group, _ = taps.shape
    span = packed.shape[4]
    first = _vector_start(index, span, groups * group) // group
    for row in range(rows):
        for member in range(group):
            for column in range(columns):
                i, j = (rows - 1 - row, columns - 1 - column) if is_mirrored else (row, column)
                source, target = taps[first:, i, j, member], packed[index, row, member, column]
                for lane in range(group):
                    for at in range(span // group):
                        target[at * group + lane] = source[at, lane]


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
    """(vectors, kernel rows, members of a group, kernel columns, lanes)."""
    (rows, columns), group = problem.kernel, problem.channels
    span = _window(problem).registers * lane_count(problem.dtype)
    packed = temporary(taps, _padded_channels(problem) // span, rows, group, columns, span)
    cost = 32 * packed[0].numel()
    launch(_pack_vector, taps, packed, problem.is_mirrored, tasks=len(packed), cost=cost)
    return packed


def _count_places(problem: Problem) -> int:
    with on_one_thread():
        return _count_patches(problem, _split_tasks(problem, 1))


def _count_patches(problem: Problem, patch: _Patch) -> int:
    rows, columns = problem.out_size
    return problem.images * ceil_div(rows, patch.rows) * ceil_div(columns, patch.columns)


def _split_tasks(problem: Problem, whole_vectors: int) -> _Patch:
    """No result depends on this split. It follows that of the products before and after."""
    (rows, columns), threads = problem.out_size, thread_count()
    width = min(columns, _RUN * _TASK_RUNS)
    down = ceil_div(
        rows, _COLD_TASK_ROWS if is_cold(problem) and columns > 2 * _RUN else _TASK_ROWS
    )
    is_by_part = splits_by_panel(problem.pixels, problem.groups * problem.filters)
    if not is_by_part and problem.images < threads:
        down = min(round_up(down, 2), rows) if threads > 1 else down
    height = ceil_div(rows, down)
    patches = problem.images * ceil_div(rows, height) * ceil_div(columns, width)
    parts = min(ceil_div(threads, patches), whole_vectors)
    parts = min(round_up(parts, threads), whole_vectors) if is_by_part else parts
    return _Patch(height, width, parts, is_by_part)


def _run(problem: Problem, source: Source, weights: Tensor, sink: Sink) -> None:
    inputs = with_dense_channels(source.pixels)
    channels = inputs.shape[3]
    with on_one_thread() if len(sink.totals) > 0 else contextlib.nullcontext():
        patch = _split_tasks(problem, channels // weights.shape[4])
    arguments = Constant(_window(problem)), inputs, weights, reach_of(problem), sink, patch
    patches = _count_patches(problem, patch)
    cost = patch.rows * patch.columns * (2 * weights.numel() + 8 * channels) // patch.parts
    launch(_depthwise_patch, *arguments, tasks=patches * patch.parts, cost=cost)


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


FORWARD = Algorithm(
    "depthwise",
    _supports,
    _work,
    _pack,
    _run,
    is_staged=False,
    is_uniform=True,
    places=_count_places,
)
GRADIENT = GradientAlgorithm("depthwise gradient", _supports, _work, _run_gradient, is_staged=False)
