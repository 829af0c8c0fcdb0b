"""The convolution kernels. The input gradient is a convolution too, so it runs on the same code."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv import direct, hazards, winograd
from mlfast.kernels.cpu.conv.epilogue import Sink, finish_strip
from mlfast.kernels.cpu.conv.strips import TILE, Geometry, Grid, Source, Strip, locate, read_source
from mlfast.kernels.cpu.conv.winograd import KERNEL, SPAN
from mlfast.kernels.cpu.copy import clear
from mlfast.kernels.cpu.matmul import PANEL_REGISTERS, multiply, panels, tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up, with_huge_pages
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View, vectors

# Each filter is fetched once per block, so more tiles save traffic until they overflow L2.
_BLOCK_TILES = 24


class _Layer(NamedTuple):
    source: Source
    sink: Sink
    grid: Grid
    geometry: Geometry
    taps: View  # (panels, kernel rows * kernel columns * channels, panel width)


class _Work(NamedTuple):
    window: View  # one strip's inputs
    staging: View
    unfolded: View
    sums: View  # (4, the block's strips side by side, padded channels)


class _WinogradWork(NamedTuple):
    peaks: View  # (6, window columns)
    verdicts: View  # (tiles,), from `inspect_tile`
    inputs: View  # (tiles, 6, 6, padded channels)
    products: View  # (tiles, 6, 6, panel width)


@jit
def _read_inputs(layer: _Layer, strip: Strip, work: _Work) -> None:
    _, stride, padding = layer.geometry
    top, left = strip.top * stride[0] - padding[0], strip.left * stride[1] - padding[1]
    read_source(layer.source, strip.image, top, left, work.window, work.staging)


@jit
def _convolve_directly(
    layer: _Layer, window: View, rows: int, columns: int, unfolded: View, sums: View
) -> None:
    channels = layer.source.pixels.shape[3]
    direct.unfold(window[:, :, :channels], layer.geometry, rows, columns, unfolded)
    direct.convolve_unfolded(unfolded, layer.taps, rows, columns, sums)


@jit
def _direct_strip(index: int, layer: _Layer, work: _Work) -> None:
    strip = locate(layer.grid, index)
    _read_inputs(layer, strip, work)
    _convolve_directly(layer, work.window, strip.rows, strip.columns, work.unfolded, work.sums)
    finish_strip(work.sums, strip, layer.sink, work.staging)


@jit
def _repair_strip(layer: _Layer, strip: Strip, verdicts: View, sums: View, work: _Work) -> None:
    """Give a direct convolution's result wherever Winograd's would not be as good."""
    has_inputs = False
    for tile in range(ceil_div(strip.columns, TILE)):
        left, verdict = tile * TILE, verdicts[tile]
        if verdict == hazards.UNSAFE:
            if not has_inputs:
                _read_inputs(layer, strip, work)
                has_inputs = True
            _convolve_directly(
                layer, work.window[:, left:], TILE, TILE, work.unfolded, sums[:, left:]
            )
        elif verdict != 0:
            for output in range(TILE * TILE):
                if verdict >> output & 1:
                    clear(sums[output // TILE, left + output % TILE :][:1])


@jit
def _winograd_block(
    block: int,
    layer: _Layer,
    filters: View,
    block_strips: int,
    safe_range: int,
    work: _Work,
    tiles: _WinogradWork,
) -> None:
    first, end = block * block_strips, min((block + 1) * block_strips, layer.grid.strips)
    window, inputs = vectors(work.window), vectors(tiles.inputs)
    count = 0
    for index in range(first, end):
        strip = locate(layer.grid, index)
        _read_inputs(layer, strip, work)
        hazards.measure_pixels(work.window, tiles.peaks)
        for left in range(0, strip.columns, TILE):
            tiles.verdicts[count] = hazards.inspect_tile(
                window, tiles.peaks[:, left:], strip.rows, strip.columns - left, safe_range
            )
            for group in range(window.shape[2]):
                winograd.transform_input(window[:, left:, group], inputs[count, :, :, group])
            count += 1

    products, sums = vectors(tiles.products), vectors(work.sums)
    for panel in range(len(filters)):
        for i in range(SPAN):
            for j in range(SPAN):
                out = panels(tiles.products)[: tileable(count), i, j, 0]
                multiply(tiles.inputs[:, i, j], panels(filters)[panel, i, j, :, 0], out, False)
        for tile in range(count):
            for part in range(PANEL_REGISTERS):
                target = sums[:, tile * TILE :, panel * PANEL_REGISTERS + part]
                winograd.transform_output(products[tile, :, :, part], target)

    tile = 0
    for index in range(first, end):
        strip, strip_sums = locate(layer.grid, index), work.sums[:, tile * TILE :]
        _repair_strip(layer, strip, tiles.verdicts[tile:], strip_sums, work)
        finish_strip(strip_sums, strip, layer.sink, work.staging)
        tile += ceil_div(strip.columns, TILE)


@jit
def _transform_filters(panel: int, taps: View, filters: View) -> None:
    source, target = vectors(taps)[panel], vectors(filters)[panel]
    for channel in range(source.shape[2]):
        for part in range(PANEL_REGISTERS):
            winograd.transform_filter(source[:, :, channel, part], target[:, :, channel, part])


def convolve_direct(
    source: Source, taps: Tensor, geometry: Geometry, grid: Grid, sink: Sink
) -> None:
    """Convolve with any kernel size and stride. taps: (panels, taps, channels, panel width)."""
    (panel_count, tap_count, channels, width), dtype = taps.shape, taps.dtype
    columns = grid.strip_columns
    sums = Scratch(dtype, (TILE, columns, panel_count * width))
    work = _Work(
        direct.window_scratch(dtype, geometry, columns, channels),
        sums,
        direct.unfolded_scratch(dtype, geometry, columns, channels),
        sums,
    )
    layer = _Layer(source, sink, grid, geometry, taps.flatten(1, 2))
    cost = 2 * math.prod(sums.shape) * tap_count * channels
    launch(_direct_strip, layer, work, tasks=grid.strips, cost=cost)


def convolve_winograd(
    source: Source, taps: Tensor, geometry: Geometry, grid: Grid, sink: Sink, safe_range: int
) -> None:
    """Convolve with a 3 x 3 kernel at stride 1."""
    (panel_count, _, channels, width), dtype = taps.shape, taps.dtype
    if not math.isfinite(taps.sum()):
        safe_range = hazards.NO_RANGE
    filters = with_huge_pages(taps.new_empty(panel_count, SPAN, SPAN, channels, width))
    square_taps = taps.unflatten(1, (KERNEL, KERNEL))
    launch(_transform_filters, square_taps, filters, tasks=panel_count, cost=200 * channels * width)

    strip_tiles = grid.strip_columns // TILE
    # No result depends on how strips are grouped.
    block_strips = min(
        ceil_div(_BLOCK_TILES, strip_tiles), ceil_div(grid.strips, torch.get_num_threads())
    )
    tile_count = tileable(block_strips * strip_tiles)
    padded_in, padded_out = round_up(channels, lane_count(dtype)), panel_count * width
    window_columns = grid.strip_columns + KERNEL - 1
    work = _Work(
        Scratch(dtype, (SPAN, window_columns, padded_in)),
        Scratch(dtype, (SPAN, window_columns, max(padded_in, padded_out))),
        direct.unfolded_scratch(dtype, geometry, TILE, channels),
        Scratch(dtype, (TILE, tile_count * TILE, padded_out)),
    )
    tiles = _WinogradWork(
        Scratch(torch.int64, (SPAN, window_columns)),
        Scratch(torch.int64, (tile_count,)),
        Scratch(dtype, (tile_count, SPAN, SPAN, padded_in)),
        Scratch(dtype, (tile_count, SPAN, SPAN, width)),
    )
    layer = _Layer(source, sink, grid, geometry, taps.flatten(1, 2))
    launch(
        _winograd_block,
        layer,
        filters,
        block_strips,
        safe_range,
        work,
        tiles,
        tasks=ceil_div(grid.strips, block_strips),
        cost=2 * tile_count * filters.numel(),
    )
