"""The convolution by Winograd's method, which also serves the input gradient."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.conv import direct, hazards, winograd
from mlfast.kernels.cpu.conv.epilogue import finish_strip, select_channels
from mlfast.kernels.cpu.conv.layer import Filters, Layer, Work, plan_work, read_inputs
from mlfast.kernels.cpu.conv.strips import (
    Geometry,
    Grid,
    Strip,
    locate,
    used_part,
)
from mlfast.kernels.cpu.conv.winograd import SPAN
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.matmul import PANEL_REGISTERS, multiply, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.replay import temporary
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View, strided, vectors

# A small block stays in L2. But it fetches all filters, so where those are many it must be larger.
_BLOCK_TILES = 12
_FILTERS_PER_BLOCK_TILE = 8
# With few tiles and many filters it is the filters that are worth splitting among threads.
_MOST_TILES_IN_ONE_BLOCK = 256
_CHANNELS_AT_ONCE = 256  # their weights stay in L1, and a longer float32 sum would lose digits


class _Split(NamedTuple):
    """A Winograd task is one block of strips, for one part of the panels."""

    block_strips: int
    parts: int
    part_panels: int


class _Tiles(NamedTuple):
    peaks: View  # (6, window columns)
    verdicts: View  # (tiles,), from `inspect_tile`
    inputs: View  # (6, 6, tiles, padded channels)
    filters: View  # one panel, (6, 6, channels, panel width), if they are not transformed yet
    products: View  # (tiles, 6, 6, panel width)
    repair: View  # (tile, tileable(tile), the task's padded channels)


@jit
def _transform_panel(kernel: Constant, taps: View, transformed: View) -> None:
    side = int(math.sqrt(len(taps)))
    source, target = vectors(taps), vectors(transformed)
    for channel in range(target.shape[2]):
        for part in range(PANEL_REGISTERS):
            square = strided(
                source[:, channel, part], (side, side), (side * taps.strides[0], taps.strides[0])
            )
            winograd.transform_filter(kernel, square, target[:, :, channel, part])


@jit
def _transform_filters(panel: int, kernel: Constant, taps: View, transformed: View) -> None:
    _transform_panel(kernel, taps[panel], transformed[panel])


@jit
def _transform_inputs(
    layer: Layer, first: int, end: int, safe_range: int, work: Work, tiles: _Tiles
) -> int:
    """Fill `tiles.inputs` and `tiles.verdicts` from these strips. Returns the number of tiles."""
    window, inputs, count = vectors(work.window), vectors(tiles.inputs), 0
    for index in range(first, end):
        strip = locate(layer.grid, index)
        read_inputs(layer, strip, work)
        hazards.measure_pixels(used_part(work.window), layer.filters.importance, tiles.peaks)
        for left in range(0, strip.columns, layer.grid.tile):
            peaks, columns = tiles.peaks[:, left:], strip.columns - left
            tiles.verdicts[count] = hazards.inspect_tile(
                window, peaks, layer.grid.tile, strip.rows, columns, safe_range
            )
            for group in range(window.shape[2]):
                winograd.transform_input(window[:, left:, group], inputs[:, :, count, group])
            count += 1
    return count


@jit
def _multiply_tiles(kernel: Constant, filters: View, count: int, tiles: _Tiles, sums: View) -> None:
    """Compute one panel of `sums` for `count` tiles."""
    for i in range(SPAN):
        for j in range(SPAN):
            out = panels(tiles.products)[: tileable(count), i, j, 0]
            for first in range(0, filters.shape[2], _CHANNELS_AT_ONCE):
                weights = panels(filters)[i, j, first : first + _CHANNELS_AT_ONCE, 0]
                multiply(tiles.inputs[i, j, :, first:], weights, out, first > 0)
    for tile in range(count):
        for part in range(PANEL_REGISTERS):
            target = vectors(sums)[:, tile * len(sums) :, part]
            winograd.transform_output(kernel, vectors(tiles.products)[tile, :, :, part], target)


@jit
def _repair_strip(
    layer: Layer, taps: View, strip: Strip, verdicts: View, sums: View, work: Work, repair: View
) -> None:
    """Give a direct convolution's result wherever Winograd's would not be as good."""
    tile, has_inputs = layer.grid.tile, False
    for index in range(ceil_div(strip.columns, tile)):
        left, verdict = index * tile, verdicts[index]
        if verdict == hazards.UNSAFE:
            if not has_inputs:
                read_inputs(layer, strip, work)
                has_inputs = True
            direct.convolve(work.window[:, left:], taps, layer.geometry, tile, tile, repair)
            for row in range(tile):
                copy(repair[row, :tile], sums[row, left:])
        elif verdict != 0:
            for row in range(tile):
                for column in range(tile):
                    if verdict >> (row * tile + column) & 1:
                        clear(sums[row, left + column :][:1])


@jit
def _winograd_block(
    task: int,
    kernel: Constant,
    layer: Layer,
    split: _Split,
    safe_range: int,
    work: Work,
    tiles: _Tiles,
) -> None:
    first, first_panel = (
        task // split.parts * split.block_strips,
        task % split.parts * split.part_panels,
    )
    end = min(first + split.block_strips, layer.grid.strips)
    count = _transform_inputs(layer, first, end, safe_range, work, tiles)

    taps, width = layer.filters.taps[first_panel:][: split.part_panels], tiles.products.shape[3]
    for panel in range(len(taps)):
        filters = tiles.filters
        if len(layer.filters.transformed) > 0:
            filters = layer.filters.transformed[first_panel + panel]
        else:
            _transform_panel(kernel, taps[panel], filters)
        _multiply_tiles(kernel, filters, count, tiles, work.sums[:, :, panel * width :])

    sink, count = (
        select_channels(layer.sink, first_panel * width, (first_panel + len(taps)) * width),
        0,
    )
    for index in range(first, end):
        strip, sums = locate(layer.grid, index), work.sums[:, count * layer.grid.tile :]
        _repair_strip(layer, taps, strip, tiles.verdicts[count:], sums, work, tiles.repair)
        finish_strip(sums, strip, sink, work.staging)
        count += ceil_div(strip.columns, layer.grid.tile)


def transform_filters(taps: Tensor, channels: int) -> Tensor:
    """Compute `Filters.transformed`."""
    panel_count, tap_count, _, width = taps.shape
    transformed = temporary(taps, panel_count, SPAN, SPAN, channels, width)
    kernel = Constant(math.isqrt(tap_count))
    launch(
        _transform_filters,
        kernel,
        taps,
        transformed,
        tasks=panel_count,
        cost=200 * channels * width,
    )
    return transformed


def _split_tasks(
    grid: Grid, panel_count: int, width: int, threads: int, is_prepared: bool
) -> _Split:
    """No result depends on this split."""
    strip_tiles = grid.strip_columns // grid.tile
    tiles = grid.strips * strip_tiles
    if tiles <= min(_MOST_TILES_IN_ONE_BLOCK, panel_count * width) // (4 if is_prepared else 1):
        block_strips = grid.strips
    else:
        block_tiles = max(_BLOCK_TILES, panel_count * width // _FILTERS_PER_BLOCK_TILE)
        block_strips = ceil_div(grid.strips, ceil_div(tiles, block_tiles))
    part_panels = ceil_div(panel_count, ceil_div(threads, ceil_div(grid.strips, block_strips)))
    return _Split(block_strips, ceil_div(panel_count, part_panels), part_panels)


def _plan_tiles(
    dtype: torch.dtype,
    geometry: Geometry,
    grid: Grid,
    taps_shape: torch.Size,
    channels: int,
    is_prepared: bool,
) -> tuple[_Split, Work, _Tiles]:
    panel_count, _, padded_channels, width = taps_shape
    split = _split_tasks(grid, panel_count, width, torch.get_num_threads(), is_prepared)
    count, filters = (
        tileable(split.block_strips * grid.strip_columns // grid.tile),
        split.part_panels * width,
    )
    work = plan_work(dtype, geometry, grid, padded_channels, count * grid.tile, filters)
    transforms_filters = split.block_strips == grid.strips and not is_prepared
    tiles = _Tiles(
        Scratch(torch.int64, work.window.shape[:2]),
        Scratch(torch.int64, (count,)),
        Scratch(dtype, (SPAN, SPAN, count, padded_channels), skew=1),
        Scratch(dtype, (SPAN, SPAN, channels if transforms_filters else 0, width), skew=1),
        Scratch(dtype, (count, SPAN, SPAN, width)),
        Scratch(dtype, (grid.tile, tileable(grid.tile), filters)),
    )
    return split, work, tiles


def convolve_winograd(layer: Layer, safe_range: int) -> None:
    """Convolve with a 3 x 3 or 5 x 5 kernel at stride 1."""
    (taps, transformed, importance), channels = layer.filters, layer.source.pixels.shape[3]
    split, work, tiles = _plan_tiles(
        taps.dtype, layer.geometry, layer.grid, taps.shape, channels, transformed.numel() > 0
    )
    blocks = ceil_div(layer.grid.strips, split.block_strips)
    if blocks > 1 and transformed.numel() == 0:
        layer = layer._replace(filters=Filters(taps, transform_filters(taps, channels), importance))
    launch(
        _winograd_block,
        Constant(layer.geometry.kernel[0]),
        layer,
        split,
        safe_range,
        work,
        tiles,
        tasks=blocks * split.parts,
        cost=2 * math.prod(tiles.inputs.shape) * work.sums.shape[2],
    )
