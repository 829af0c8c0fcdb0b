"""The weight's gradient by Winograd's method.

A tile multiplies each input by gradients that never meet it, and the last transform cancels those
products. Beside a no-data value their rounding would remain, and so would NaN. A task therefore
looks at how much has cancelled in each channel, and if that is too much, sums its share directly.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv import direct, shares
from mlfast.kernels.cpu.conv.algorithm import GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.shares import Shares, StripPair
from mlfast.kernels.cpu.conv.strips import Grid, Source, Strip, locate
from mlfast.kernels.cpu.conv.winograd import transforms
from mlfast.kernels.cpu.conv.winograd.transforms import SPAN, supports, tile_count, tile_size
from mlfast.kernels.cpu.functions import magnitude
from mlfast.kernels.cpu.gemm import rounding
from mlfast.kernels.cpu.gemm.tiles import (
    TALL_TILE,
    Foresighted,
    multiply_foresighted,
    panel_width,
    panels,
    tileable,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import Vector, broadcast, float_format, max_lane, maximum
from mlfast.kernels.cpu.target import CACHE_LINE, VECTOR_BITS, lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, address, item_bytes, local, strided, vectors

# The depth of one product. More would push the sums out of a large L2, as AVX-512 comes with.
_BLOCK_TILES = 24 if VECTOR_BITS == 512 else 48
_ROUNDED_BLOCK_TILES = 96  # with fewer, rounding costs more than it saves
_MOST_LOST_BITS = 5  # ordinary data loses 2
_IS_Q = False, False, False, True, True, False  # the points that count about a quarter on each axis
_ROWS_AHEAD = 5  # of an image: those of a strip, and one of the next


class _Tiles(NamedTuple):
    inputs: View  # (6, 6, tiles, input channels)
    gradients: View  # (6, 6, tiles, output channels)
    sums: View  # (6, 6, input channels, output channels)
    room: tuple[View, ...]
    most_lost: int


@jit
def _transform_strip(
    kernel: Constant, job: Shares, strip: Strip, count: int, buffers: StripPair, tiles: _Tiles
) -> int:
    """Append the strip's tiles to the `count` there."""
    window, gradient = vectors(buffers.window), vectors(buffers.gradient)
    for left in range(0, strip.columns, job.grid.tile):
        for group in range(window.shape[2]):
            transforms.transform_input(
                window[:, left:, group], vectors(tiles.inputs)[:, :, count, group]
            )
        for group in range(gradient.shape[2]):
            target = vectors(tiles.gradients)[:, :, count, group]
            transforms.transform_output_gradient(kernel, gradient[:, left:, group], target)
        count += 1
    return count


@jit
def _largest_term(square: View) -> Vector:
    """The `magnitude` of about the most that one point adds to a filter's gradient."""
    peak = at_q = at_both = magnitude(broadcast(0, square))
    for i in unrolled(SPAN):
        for j in unrolled(SPAN):
            if _IS_Q[i] and _IS_Q[j]:
                at_both = maximum(at_both, magnitude(square[i, j]))
            elif _IS_Q[i] or _IS_Q[j]:
                at_q = maximum(at_q, magnitude(square[i, j]))
            else:
                peak = maximum(peak, magnitude(square[i, j]))
    quarter = 2 << float_format(square).mantissa_bits
    return maximum(peak, maximum(at_q - quarter, at_both - 2 * quarter))


@jit
def _finish_filters(kernel: Constant, tiles: _Tiles, weight: View) -> bool:
    """Fill `weight` from the sums. Returns whether each channel has kept its digits."""
    sums, target, channels = vectors(tiles.sums), vectors(weight), tiles.sums.shape[2]
    square, number = local(sums, SPAN, SPAN), float_format(sums)
    for channel in range(channels):
        terms = results = magnitude(broadcast(0, sums))
        for group in range(sums.shape[3]):
            terms = maximum(terms, _largest_term(sums[:, :, channel, group]))
            transforms.transform_filter_gradient(kernel, sums[:, :, channel, group], square)
            for i in range(len(weight)):
                for j in range(len(weight)):
                    target[i, j * channels + channel, group] = square[i, j]
                    results = maximum(results, magnitude(square[i, j]))
        result = max_lane(results)
        is_finite = result >> number.mantissa_bits <= 2 * number.exponent_bias
        if not is_finite or (max_lane(terms) - result) >> number.mantissa_bits >= tiles.most_lost:
            return False
    return True


@jit
def _upcoming(images: View, grid: Grid, first: int, end: int) -> tuple[int, int]:
    """About where these strips lie, as an address and bytes. Strips follow the order of memory."""
    nbytes, ahead = len(images) * images.strides[0] * item_bytes(images), images[0, _ROWS_AHEAD:]
    return address(ahead) + nbytes * first // grid.strips, nbytes * (end - first) // grid.strips


@jit
def _multiply_block(
    job: Shares, tiles: _Tiles, count: int, adds: bool, first: int, end: int
) -> None:
    """Meanwhile, half of the points fetch these strips' inputs, and the others their gradient."""
    totals, half = panels(tiles.sums), SPAN * SPAN // 2
    for point in range(SPAN * SPAN):
        i, j, images = (
            point // SPAN,
            point % SPAN,
            job.inputs if point < half else job.gradient.pixels,
        )
        start, nbytes = _upcoming(images, job.grid, first, end)
        inputs, gradients = rounding.as_operands(
            tiles.inputs[i, j, :count], tiles.gradients[i, j, :count], *tiles.room
        )
        part, depth = nbytes // (half * totals.shape[3]), len(inputs)
        steps = max(depth * ceil_div(totals.shape[2], TALL_TILE), 1)
        lefts = strided(inputs, (1, inputs.shape[1], depth), (0, 1, inputs.strides[0]))
        pace = part // steps + 1 if part < steps * CACHE_LINE else 0
        for panel in range(totals.shape[3]):
            ahead = Foresighted(
                lefts, start + (point % half * totals.shape[3] + panel) * part, pace
            )
            rights = strided(panels(gradients)[:, panel], (1, depth), (0, gradients.strides[0]))
            multiply_foresighted(ahead, rights, totals[i, j, :, panel], adds)


@jit
def _winograd_share(
    task: int, kernel: Constant, job: Shares, buffers: StripPair, tiles: _Tiles
) -> None:
    start, end, group, weight, bias = shares.start_task(task, job)
    block_strips = tiles.inputs.shape[2] * job.grid.tile // job.grid.strip_columns
    for first in range(start, end, block_strips):
        count = 0
        for index in range(first, min(first + block_strips, end)):
            strip = locate(job.grid, index)
            shares.read_strip(job, strip, group, buffers, bias)
            count = _transform_strip(kernel, job, strip, count, buffers, tiles)
        # Where tasks split the channels, each would fetch those of the others too.
        following = first + block_strips * (1 + (job.weight_sums.shape[1] <= 2))
        _multiply_block(job, tiles, count, first > start, first + block_strips, following)
    if not _finish_filters(kernel, tiles, weight):
        direct.direct_share(task, job, buffers)


def _work(problem: Problem) -> Work:
    lanes, tiles = lane_count(problem.dtype), tile_count(problem)
    channels = round_up(problem.channels, lanes)
    filters = round_up(problem.filters, panel_width(problem.dtype))
    rereads = [ceil_div(count, shares.GROUP_CHANNELS) for count in (filters, channels)]
    return {
        "products": tiles * SPAN**2 * channels * filters / lanes,
        "input transforms": tiles * channels * rereads[0] / lanes,
        "gradient transforms": tiles * filters * rereads[1] / lanes,
        "tiles": tiles * rereads[0] * rereads[1],
        "filters": channels * filters / lanes,
    }


def _run(
    is_rounded: bool,
    problem: Problem,
    inputs: Tensor,
    gradient: Source,
    _: Tensor,
    out: Tensor,
    bias: Tensor | None,
) -> None:
    dtype, side = problem.dtype, problem.kernel[0]
    multiple = tileable(lane_count(dtype))
    job, buffers = shares.divide(problem, inputs, gradient, tile_size(side), multiple)
    group_in, group_out = buffers.window.shape[2], buffers.gradient.shape[2]
    strip_tiles = job.grid.strip_columns // job.grid.tile
    blocks = ceil_div(
        job.share_strips * strip_tiles, _ROUNDED_BLOCK_TILES if is_rounded else _BLOCK_TILES
    )
    count = strip_tiles * ceil_div(job.share_strips, blocks)
    tiles = _Tiles(
        Scratch(dtype, (SPAN, SPAN, count, group_in), skew=1, is_zeroed=False),
        Scratch(dtype, (SPAN, SPAN, count, group_out), skew=1, is_zeroed=False),
        Scratch(dtype, (SPAN, SPAN, group_in, group_out), skew=1, is_zeroed=False),
        rounding.room_for(dtype, is_rounded, count, group_in, group_out),
        _MOST_LOST_BITS - is_rounded,
    )
    tasks, cost = shares.task_count(job), shares.task_cost(job)
    launch(_winograd_share, Constant(side), job, buffers, tiles, tasks=tasks, cost=cost)
    shares.store(job, buffers, out, bias)


GRADIENT = GradientAlgorithm(
    "Winograd gradient", supports, _work, functools.partial(_run, False), is_staged=True
)
ROUNDED = GRADIENT._replace(
    name="rounded Winograd gradient", run=functools.partial(_run, True), is_rounded=True
)
