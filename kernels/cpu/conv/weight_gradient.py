"""The gradients of the weight and the bias.

Both are sums over all strips. A task sums one share of the strips for one group of input and output
channels. The shares depend on the shapes alone, so the thread count cannot change the rounding.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv import direct, hazards, winograd
from mlfast.kernels.cpu.conv.strips import (
    TILE,
    Geometry,
    Grid,
    Source,
    Strip,
    locate,
    read_source,
    read_window,
)
from mlfast.kernels.cpu.conv.winograd import KERNEL, SPAN
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.matmul import multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up, sum_partials
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View, local, vectors

_MOST_TASKS = 64
_SHORTEST_SHARE = 128  # tiles: a share ends with a transform and adds a matrix to the final sum
_BLOCK_TILES = 48  # the depth of one product: each loads and stores all of the sums
_GROUP_CHANNELS = 64  # with more, the sums fall far out of L2; with fewer, transforms dominate


class _Layer(NamedTuple):
    inputs: View
    gradient: Source
    grid: Grid
    geometry: Geometry
    share_strips: int


class _Work(NamedTuple):
    window: View  # one strip's inputs
    gradient: View  # (4, strip columns, output channels)
    staging: View
    unfolded: View


class _WinogradWork(NamedTuple):
    peaks: View
    inputs: View  # (tiles, 6, 6, input channels)
    gradients: View  # (tiles, 6, 6, output channels)
    sums: View  # (6, 6, input channels, output channels)
    direct_sums: View  # (3 * 3 * input channels, output channels), from the unsafe tiles


@jit
def _read_strip(
    layer: _Layer, strip: Strip, first_in: int, first_out: int, work: _Work, bias_sums: View
) -> None:
    """Fill `work` from these channels on, and add the strip's gradient to `bias_sums`."""
    _, stride, padding = layer.geometry
    top, left = strip.top * stride[0] - padding[0], strip.left * stride[1] - padding[1]
    image = layer.inputs[strip.image, :, :, first_in : first_in + work.window.shape[2]]
    read_window(image, top, left, work.window)

    pixels, mask, is_pooled = layer.gradient
    end = first_out + work.gradient.shape[2]
    source = Source(pixels[:, :, :, first_out:end], mask[:, :, :, first_out:], is_pooled)
    read_source(source, strip.image, strip.top, strip.left, work.gradient, work.staging)
    gradient = panels(work.gradient)
    for panel in range(gradient.shape[2]):
        total = broadcast(0, gradient)
        for column in range(strip.columns):
            line = gradient[:, column, panel]
            total += (line[0] + line[1]) + (line[2] + line[3])
        panels(bias_sums)[panel] += total


@jit
def _direct_share(
    share: int, layer: _Layer, weight_sums: View, bias_sums: View, work: _Work
) -> None:
    first = share * layer.share_strips
    for index in range(first, min(first + layer.share_strips, layer.grid.strips)):
        strip = locate(layer.grid, index)
        _read_strip(layer, strip, 0, 0, work, bias_sums[share])
        direct.unfold(work.window, layer.geometry, strip.rows, strip.columns, work.unfolded)
        direct.correlate_unfolded(
            work.unfolded, work.gradient, strip.rows, strip.columns, weight_sums[share]
        )


@jit
def _transform_strip(
    layer: _Layer, strip: Strip, count: int, work: _Work, tiles: _WinogradWork
) -> int:
    """Append the strip's safe tiles to the `count` already there, and sum the others directly."""
    window, gradient = vectors(work.window), vectors(work.gradient)
    hazards.measure_pixels(work.window, tiles.peaks)
    for left in range(0, strip.columns, TILE):
        rows, columns = strip.rows, min(TILE, strip.columns - left)
        peaks = tiles.peaks[:, left:]
        if (
            hazards.inspect_tile(window, peaks, rows, columns, hazards.ACTIVATION_RANGE)
            == hazards.UNSAFE
        ):
            direct.unfold(work.window[:, left:], layer.geometry, rows, columns, work.unfolded)
            direct.correlate_unfolded(
                work.unfolded, work.gradient[:, left:], rows, columns, tiles.direct_sums
            )
            continue
        for group in range(window.shape[2]):
            winograd.transform_input(
                window[:, left:, group], vectors(tiles.inputs)[count, :, :, group]
            )
        for group in range(gradient.shape[2]):
            target = vectors(tiles.gradients)[count, :, :, group]
            winograd.transform_output_gradient(gradient[:, left:, group], target)
        count += 1
    return count


@jit
def _store_filters(tiles: _WinogradWork, out: View) -> None:
    """Transform the sums back to `out`, (3 * 3, input channels, output channels)."""
    sums, direct_sums, target = vectors(tiles.sums), vectors(tiles.direct_sums), vectors(out)
    square = local(sums, KERNEL, KERNEL)
    for channel in range(sums.shape[2]):
        for group in range(sums.shape[3]):
            winograd.transform_filter_gradient(sums[:, :, channel, group], square)
            for tap in range(KERNEL * KERNEL):
                unsafe_part = direct_sums[tap * sums.shape[2] + channel, group]
                target[tap, channel, group] = square[tap // KERNEL, tap % KERNEL] + unsafe_part


@jit
def _winograd_share(
    task: int,
    layer: _Layer,
    block_strips: int,
    weight_sums: View,
    bias_sums: View,
    work: _Work,
    tiles: _WinogradWork,
) -> None:
    group_in, group_out = tiles.sums.shape[2], tiles.sums.shape[3]
    groups_in, shares = len(bias_sums), len(weight_sums)
    share, index_in = task % shares, task // shares % groups_in
    first_in, first_out = index_in * group_in, task // shares // groups_in * group_out

    clear(tiles.direct_sums)
    start = share * layer.share_strips
    end = min(start + layer.share_strips, layer.grid.strips)
    for first in range(start, end, block_strips):
        count = 0
        for index in range(first, min(first + block_strips, end)):
            strip = locate(layer.grid, index)
            _read_strip(
                layer, strip, first_in, first_out, work, bias_sums[index_in, share, first_out:]
            )
            count = _transform_strip(layer, strip, count, work, tiles)
        gradients, sums = panels(tiles.gradients)[:count], panels(tiles.sums)
        for i in range(SPAN):
            for j in range(SPAN):
                for panel in range(sums.shape[3]):
                    left, out = tiles.inputs[:, i, j].T, sums[i, j, :, panel]
                    multiply(left, gradients[:, i, j, panel], out, first > start)
    _store_filters(tiles, weight_sums[share, :, first_in:, first_out:])


def _split_strips(grid: Grid, tasks_per_share: int) -> tuple[int, int]:
    """Return the number of shares, and the strips in each."""
    tiles = grid.strips * grid.strip_columns // TILE
    shares = max(1, min(_MOST_TASKS // tasks_per_share, tiles // _SHORTEST_SHARE))
    share_strips = ceil_div(grid.strips, 1 << (shares.bit_length() - 1))  # divides evenly
    return ceil_div(grid.strips, share_strips), share_strips


def _split_channels(channels: int, multiple: int) -> tuple[int, int]:
    """Return the number of groups, and the channels in each."""
    size = round_up(ceil_div(channels, ceil_div(channels, _GROUP_CHANNELS)), multiple)
    return ceil_div(channels, size), size


def weight_gradient_direct(
    inputs: Tensor, gradient: Source, geometry: Geometry, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the weight, as (taps, in, out) channels, and of the bias."""
    dtype, channels_in, channels_out = inputs.dtype, inputs.shape[3], gradient.pixels.shape[3]
    padded_out, depth = (
        round_up(channels_out, panel_width(dtype)),
        math.prod(geometry.kernel) * channels_in,
    )
    shares, share_strips = _split_strips(grid, 1)
    weight_sums = inputs.new_zeros(shares, tileable(depth), padded_out)
    bias_sums = inputs.new_zeros(shares, padded_out)
    strip_gradient = Scratch(dtype, (TILE, grid.strip_columns, padded_out))
    work = _Work(
        direct.window_scratch(dtype, geometry, grid.strip_columns, channels_in),
        strip_gradient,
        strip_gradient,
        direct.unfolded_scratch(dtype, geometry, grid.strip_columns, channels_in),
    )
    layer = _Layer(inputs, gradient, grid, geometry, share_strips)
    cost = 2 * share_strips * math.prod(strip_gradient.shape) * depth
    launch(_direct_share, layer, weight_sums, bias_sums, work, tasks=shares, cost=cost)
    weight = sum_partials(weight_sums)[:depth, :channels_out].unflatten(0, (-1, channels_in))
    return weight, sum_partials(bias_sums)[:channels_out]


def weight_gradient_winograd(
    inputs: Tensor, gradient: Source, geometry: Geometry, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Like `weight_gradient_direct`, for a 3 x 3 kernel at stride 1."""
    dtype, channels_in, channels_out = inputs.dtype, inputs.shape[3], gradient.pixels.shape[3]
    groups_in, group_in = _split_channels(channels_in, tileable(panel_width(dtype) // 2))
    groups_out, group_out = _split_channels(channels_out, panel_width(dtype))
    shares, share_strips = _split_strips(grid, groups_in * groups_out)
    strip_tiles = grid.strip_columns // TILE
    block_strips = ceil_div(share_strips, ceil_div(share_strips * strip_tiles, _BLOCK_TILES))
    tile_count, window_columns = block_strips * strip_tiles, grid.strip_columns + KERNEL - 1

    weight_sums = inputs.new_empty(
        shares, KERNEL * KERNEL, groups_in * group_in, groups_out * group_out
    )
    bias_sums = inputs.new_zeros(groups_in, shares, groups_out * group_out)
    strip_gradient = Scratch(dtype, (TILE, grid.strip_columns, group_out))
    work = _Work(
        Scratch(dtype, (SPAN, window_columns, group_in)),
        strip_gradient,
        strip_gradient,
        direct.unfolded_scratch(dtype, geometry, TILE, group_in),
    )
    tiles = _WinogradWork(
        Scratch(torch.int64, (SPAN, window_columns)),
        Scratch(dtype, (tile_count, SPAN, SPAN, group_in)),
        Scratch(dtype, (tile_count, SPAN, SPAN, group_out)),
        Scratch(dtype, (SPAN, SPAN, group_in, group_out)),
        Scratch(dtype, (KERNEL * KERNEL * group_in, group_out)),
    )
    layer = _Layer(inputs, gradient, grid, geometry, share_strips)
    launch(
        _winograd_share,
        layer,
        block_strips,
        weight_sums,
        bias_sums,
        work,
        tiles,
        tasks=shares * groups_in * groups_out,
        cost=2 * share_strips * strip_tiles * math.prod(tiles.sums.shape),
    )
    weight = sum_partials(weight_sums)[:, :channels_in, :channels_out]
    return weight, sum_partials(bias_sums[0])[:channels_out]
