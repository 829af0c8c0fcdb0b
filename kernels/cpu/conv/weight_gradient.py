"""The gradients of the weight and the bias.

Both are sums over all strips. A task sums one share of the strips for one group of input and output
channels. The shares depend on the shapes alone, so the thread count cannot change the rounding.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.conv import direct, hazards, winograd
from mlfast.kernels.cpu.conv.strips import (
    Geometry,
    Grid,
    Source,
    Strip,
    locate,
    read_source,
    read_window,
    used_part,
    window_corner,
    window_shape,
)
from mlfast.kernels.cpu.conv.winograd import SPAN
from mlfast.kernels.cpu.copy import clear, copy, copy_stack
from mlfast.kernels.cpu.matmul import multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.replay import temporary
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View, local, strided, vectors

_MOST_TASKS = 64
_SHORTEST_SHARE = 4096  # outputs: a share ends with a transform and adds a matrix to the final sum
_BLOCK_TILES = 48  # the depth of one product: each loads and stores all of the sums
_GROUP_CHANNELS = 64  # with more, the sums fall far out of L2; with fewer, transforms dominate


class _Layer(NamedTuple):
    inputs: View
    gradient: Source
    geometry: Geometry
    grid: Grid
    share_strips: int


class _Sums(NamedTuple):
    """Each task's results. The weight's are in the layout of `direct.correlate`."""

    weight: View  # (shares, input groups * output groups, kernel rows, run, output channels)
    bias: View  # (shares, input groups * output groups, output channels)
    output_groups: int


class _Work(NamedTuple):
    window: View  # one strip's inputs
    gradient: View  # (strip rows, strip columns, output channels)
    staging: View


class _Tiles(NamedTuple):
    peaks: View
    inputs: View  # (6, 6, tiles, input channels)
    gradients: View  # (6, 6, tiles, output channels)
    sums: View  # (6, 6, input channels, output channels)


@jit
def _start_task(task: int, layer: _Layer, sums: _Sums) -> tuple[int, int, int, View, View]:
    """Return a task's first strip, end strip and group, and its two sums, cleared."""
    groups = sums.weight.shape[1]
    share, group = task // groups, task % groups
    weight, bias = sums.weight[share, group], sums.bias[share, group : group + 1]
    for i in range(len(weight)):
        clear(weight[i])
    clear(bias)
    first = share * layer.share_strips
    return first, min(first + layer.share_strips, layer.grid.strips), group, weight, bias[0]


@jit
def _read_strip(
    layer: _Layer, strip: Strip, group: int, output_groups: int, work: _Work, bias_sums: View
) -> None:
    """Fill `work` with a group's channels, and add the strip's gradient to `bias_sums`."""
    group_in, group_out = work.window.shape[2], work.gradient.shape[2]
    first_in, first_out = group // output_groups * group_in, group % output_groups * group_out
    top, left = window_corner(layer.geometry, strip)
    read_window(
        layer.inputs[strip.image, :, :, first_in : first_in + group_in],
        top,
        left,
        used_part(work.window),
    )

    pixels, mask, is_pooled = layer.gradient
    source = Source(
        pixels[:, :, :, first_out : first_out + group_out], mask[:, :, :, first_out:], is_pooled
    )
    read_source(source, strip.image, strip.top, strip.left, work.gradient, work.staging)
    gradient = panels(work.gradient)
    for panel in range(gradient.shape[2] if first_in == 0 else 0):
        total = broadcast(0, gradient)
        for row in range(0, len(gradient), 2):
            for column in range(strip.columns):
                total += gradient[row, column, panel] + gradient[row + 1, column, panel]
        panels(bias_sums)[panel] += total


@jit
def _direct_share(task: int, layer: _Layer, sums: _Sums, work: _Work) -> None:
    first, end, group, weight, bias = _start_task(task, layer, sums)
    for index in range(first, end):
        strip = locate(layer.grid, index)
        _read_strip(layer, strip, group, sums.output_groups, work, bias)
        direct.correlate(
            work.window, work.gradient, layer.geometry, strip.rows, strip.columns, weight
        )


@jit
def _transform_strip(
    kernel: Constant,
    layer: _Layer,
    strip: Strip,
    count: int,
    work: _Work,
    tiles: _Tiles,
    weight: View,
) -> int:
    """Append the strip's safe tiles to the `count` there, and add the others to `weight`."""
    window, gradient, tile = vectors(work.window), vectors(work.gradient), layer.grid.tile
    for left in range(0, strip.columns, tile):
        rows, columns, peaks = strip.rows, min(tile, strip.columns - left), tiles.peaks[:, left:]
        verdict = hazards.inspect_tile(window, peaks, tile, rows, columns, hazards.ACTIVATION_RANGE)
        if verdict == hazards.UNSAFE:
            direct.correlate(
                work.window[:, left:],
                work.gradient[:, left:],
                layer.geometry,
                rows,
                columns,
                weight,
            )
            continue
        for group in range(window.shape[2]):
            winograd.transform_input(
                window[:, left:, group], vectors(tiles.inputs)[:, :, count, group]
            )
        for group in range(gradient.shape[2]):
            target = vectors(tiles.gradients)[:, :, count, group]
            winograd.transform_output_gradient(kernel, gradient[:, left:, group], target)
        count += 1
    return count


@jit
def _add_filters(kernel: Constant, tile_sums: View, weight: View) -> None:
    sums, target, channels = vectors(tile_sums), vectors(weight), tile_sums.shape[2]
    square = local(sums, SPAN, SPAN)
    for channel in range(channels):
        for group in range(sums.shape[3]):
            winograd.transform_filter_gradient(kernel, sums[:, :, channel, group], square)
            for i in range(len(weight)):
                for j in range(len(weight)):
                    target[i, j * channels + channel, group] += square[i, j]


@jit
def _winograd_share(
    task: int,
    kernel: Constant,
    layer: _Layer,
    importance: View,
    sums: _Sums,
    work: _Work,
    tiles: _Tiles,
) -> None:
    start, end, group, weight, bias = _start_task(task, layer, sums)
    first_in = group // sums.output_groups * work.window.shape[2]
    block_strips = tiles.inputs.shape[2] * layer.grid.tile // layer.grid.strip_columns
    for first in range(start, end, block_strips):
        count = 0
        for index in range(first, min(first + block_strips, end)):
            strip = locate(layer.grid, index)
            _read_strip(layer, strip, group, sums.output_groups, work, bias)
            hazards.measure_pixels(used_part(work.window), importance[first_in:], tiles.peaks)
            count = _transform_strip(kernel, layer, strip, count, work, tiles, weight)
        gradients, totals = panels(tiles.gradients)[:, :, :count], panels(tiles.sums)
        for i in range(SPAN):
            for j in range(SPAN):
                for panel in range(totals.shape[3]):
                    multiply(
                        tiles.inputs[i, j].T,
                        gradients[i, j, :, panel],
                        totals[i, j, :, panel],
                        first > start,
                    )
    _add_filters(kernel, tiles.sums, weight)


@jit
def _add_shares(shares: View, scale_down: int) -> None:
    """Leave the scaled sum of `shares`, (shares, rows) of vectors, in the first."""
    for row in range(shares.shape[1]):
        total = shares[0, row]
        for share in range(1, len(shares)):
            total += shares[share, row]
        shares[0, row] = total * (1 / scale_down)


@jit
def _store_panel(
    task: int, sums: _Sums, group_in: int, scale_down: int, weight_out: View, bias_out: View
) -> None:
    """Sum the shares of one panel of one group. weight_out: (kernel rows, columns, in, out)."""
    weight, bias = panels(sums.weight), panels(sums.bias)
    _, _, kernel_rows, _, panel_count = weight.shape
    group, panel, width = task // panel_count, task % panel_count, sums.bias.shape[2] // panel_count
    first_in = group // sums.output_groups * group_in
    first_out = (group % sums.output_groups * panel_count + panel) * width
    out = weight_out[:, :, first_in : first_in + group_in, first_out : first_out + width]
    if out.shape[3] == 0:
        return
    for i in range(kernel_rows):
        _add_shares(weight[:, group, i, :, panel], scale_down)
        total = sums.weight[0, group, i, :, panel * width :]
        copy_stack(
            strided(total, out[i].shape, (group_in * total.strides[0], *total.strides)), out[i]
        )
    if first_in == 0:
        _add_shares(bias[:, group : group + 1, panel], scale_down)
        copy(sums.bias[0, group:, panel * width :][:1, : out.shape[3]], bias_out[:, first_out:])


def _split_channels(channels: int, multiple: int) -> tuple[int, int]:
    """Return the number of groups, and the channels in each."""
    size = round_up(ceil_div(channels, ceil_div(channels, _GROUP_CHANNELS)), multiple)
    return ceil_div(channels, size), size


class _Plan(NamedTuple):
    sums_shape: tuple[int, ...]
    output_groups: int
    share_strips: int
    work: _Work
    tiles: _Tiles


def _plan(
    dtype: torch.dtype,
    geometry: Geometry,
    grid: Grid,
    channels: int,
    filters: int,
    is_winograd: bool,
) -> _Plan:
    input_groups, group_in = _split_channels(
        channels, tileable(lane_count(dtype)) if is_winograd else 1
    )
    output_groups, group_out = _split_channels(filters, panel_width(dtype))
    groups, outputs = input_groups * output_groups, grid.strips * grid.tile * grid.strip_columns
    shares = max(1, min(_MOST_TASKS // groups, outputs // _SHORTEST_SHARE))
    share_strips = ceil_div(grid.strips, 1 << (shares.bit_length() - 1))  # even for most machines

    rows, columns = window_shape(geometry, grid)
    window = Scratch(dtype, (rows, columns, group_in))
    gradient = Scratch(dtype, (grid.tile, grid.strip_columns, group_out))
    strip_tiles = grid.strip_columns // grid.tile
    count = strip_tiles * ceil_div(share_strips, ceil_div(share_strips * strip_tiles, _BLOCK_TILES))
    tiles = _Tiles(
        Scratch(torch.int64, (rows, columns)),
        Scratch(dtype, (SPAN, SPAN, count, group_in), skew=1),
        Scratch(dtype, (SPAN, SPAN, count, group_out), skew=1),
        Scratch(dtype, (SPAN, SPAN, group_in, group_out), skew=1),
    )
    kernel_rows, kernel_columns = geometry.kernel
    sums_shape = (
        ceil_div(grid.strips, share_strips),
        groups,
        kernel_rows,
        tileable(kernel_columns * group_in),
        group_out,
    )
    return _Plan(sums_shape, output_groups, share_strips, _Work(window, gradient, gradient), tiles)


def parameter_gradients(
    inputs: Tensor,
    gradient: Source,
    geometry: Geometry,
    grid: Grid,
    taps: Tensor | None,
    scale_down: int,
    weight_out: Tensor,
    bias_out: Tensor,
) -> None:
    """Fill `weight_out`, (rows, columns, in, out), and `bias_out`, divided by `scale_down`.

    Winograd's method is used if there are `taps`, which it needs to find its hazards.
    """
    _, _, channels, filters = weight_out.shape
    plan = _plan(inputs.dtype, geometry, grid, channels, filters, taps is not None)
    shares, groups, *_, group_out = plan.sums_shape
    sums = _Sums(
        temporary(inputs, *plan.sums_shape),
        temporary(inputs, shares, groups, group_out),
        plan.output_groups,
    )
    layer = _Layer(inputs, gradient, geometry, grid, plan.share_strips)
    entries = math.prod(plan.sums_shape[2:])
    cost = plan.share_strips * grid.tile * grid.strip_columns * entries
    if taps is not None:
        kernel = Constant(geometry.kernel[0])
        importance = hazards.channel_importance(
            taps, groups // plan.output_groups * plan.work.window.shape[2]
        )
        launch(
            _winograd_share,
            kernel,
            layer,
            importance,
            sums,
            plan.work,
            plan.tiles,
            tasks=shares * groups,
            cost=cost,
        )
    else:
        launch(_direct_share, layer, sums, plan.work, tasks=shares * groups, cost=cost)
    panel_count = group_out // panel_width(inputs.dtype)
    launch(
        _store_panel,
        sums,
        plan.work.window.shape[2],
        scale_down,
        weight_out,
        bias_out[None],
        tasks=groups * panel_count,
        cost=(shares + 4) * entries // panel_count,
    )
