"""The convolution by Winograd's method, which also serves the input gradient.

Transformed filters are four times as large as a 3 x 3 weight. Where fetching them would take longer
than working them out, `LEAN` does that again for each block of tiles, a few channels at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.conv import direct
from mlfast.kernels.cpu.conv.algorithm import Algorithm, Work
from mlfast.kernels.cpu.conv.layer import Buffers, Layer, make_layer, plan_buffers, read_inputs
from mlfast.kernels.cpu.conv.sink import Sink, finish_strip, select_channels
from mlfast.kernels.cpu.conv.strips import Grid, Source, Strip, locate, make_grid, used_part
from mlfast.kernels.cpu.conv.winograd import hazards, transforms
from mlfast.kernels.cpu.conv.winograd.transforms import SPAN, supports, tile_count, tile_size
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.gemm import rounding
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import (
    PANEL_REGISTERS,
    multiply_streamed,
    panel_width,
    panels,
    tileable,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.target import VECTOR_BITS, lane_count
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, address, item_bytes, strided, vectors

# A small block stays in L2. But it fetches all filters, so where those are many it must be larger.
_BLOCK_TILES, _FILTERS_PER_BLOCK_TILE = 12 if VECTOR_BITS == 512 else 24, 8
_LEAN_BLOCK_TILES = 64
# Channels in one product. Their weights stay in L1, and a longer float32 sum would lose digits.
_DEPTH, _LEAN_DEPTH = 256, 64
_MOST_KEPT_FILTERS = 256 * 256  # 9 MB in float32
_MOST_ROUNDED_FILTERS = 512 * 512  # 19 MB


class Filters(NamedTuple):
    """A packed weight."""

    taps: View  # as `Layer.taps`
    importance: View
    transformed: View  # (panels, 6, 6, channels, panel width); no panels for `LEAN`
    balance: View  # empty unless `transformed` is rounded, and so holds words for its channels


class _Split(NamedTuple):
    """A task is one block of strips, for one part of the panels."""

    blocks: int
    parts: int


class _Tiles(NamedTuple):
    peaks: View  # (6, window columns)
    verdicts: View  # (tiles,), from `inspect_tile`
    inputs: View  # (slices of the channels, 6, 6, tiles, depth)
    unrounded: View  # for `ROUNDED`, one slice of one tile: (6, 6, depth)
    filters: View  # for `LEAN`, one slice of one panel: (6, 6, depth, panel width)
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
            transforms.transform_filter(kernel, square, target[:, :, channel, part])


@jit
def _transform_filters(panel: int, kernel: Constant, taps: View, transformed: View) -> None:
    _transform_panel(kernel, taps[panel], transformed[panel])


@jit
def _transform_slice(window: View, out: View) -> None:
    source, target = vectors(window), vectors(out)
    for group in range(min(source.shape[2], target.shape[2])):
        transforms.transform_input(source[:, :, group], target[:, :, group])


@jit
def _keep_tile(window: View, _: View, __: View, out: View) -> None:
    for piece in range(len(out)):
        _transform_slice(window[:, :, piece * out.shape[3] :], out[piece])


@jit
def _as_rows(square: View) -> View:
    return strided(square, (SPAN * SPAN, square.shape[2]), square.strides[1:])


@jit
def _round_tile(window: View, balance: View, unrounded: View, out: View) -> None:
    for piece in range(len(out)):
        first = piece * rounding.PIECE
        _transform_slice(window[:, :, first:], unrounded)
        factors = balance[first : first + rounding.PIECE]
        rounding.round_rows(_as_rows(unrounded), factors, _as_rows(out[piece]))


_store_tile = rounding.by_precision(3, _keep_tile, _round_tile)


@jit
def _transform_inputs(
    layer: Layer,
    filters: Filters,
    strips: tuple[int, int],
    safe_range: int,
    buffers: Buffers,
    tiles: _Tiles,
) -> int:
    """Fill `tiles.inputs` and `tiles.verdicts` from these strips. Returns the number of tiles."""
    window, count = vectors(buffers.window), 0
    for index in range(strips[0], strips[1]):
        strip = locate(layer.grid, index)
        read_inputs(layer, strip, buffers)
        hazards.measure_pixels(used_part(buffers.window), filters.importance, tiles.peaks)
        for left in range(0, strip.columns, layer.grid.tile):
            peaks, columns = tiles.peaks[:, left:], strip.columns - left
            tiles.verdicts[count] = hazards.inspect_tile(
                window, peaks, layer.grid.tile, strip.rows, columns, safe_range
            )
            target = tiles.inputs[:, :, :, count]
            _store_tile(buffers.window[:, left:], filters.balance, tiles.unrounded, target)
            count += 1
    return count


@jit
def _kept_filters(kernel: Constant, kept: View, taps: View, room: View) -> View:
    return kept[0]


@jit
def _kept_or_new_filters(kernel: Constant, kept: View, taps: View, room: View) -> View:
    if len(kept) > 0:
        return kept[0]
    _transform_panel(kernel, taps, room[:, :, : kept.shape[3]])
    return room[:, :, : kept.shape[3]]


_slice_of_filters = rounding.by_precision(1, _kept_or_new_filters, _kept_filters)


@jit
def _multiply_tiles(
    kernel: Constant, filters: Filters, panel: int, count: int, tiles: _Tiles
) -> None:
    """Compute `tiles.products` for `count` tiles and one panel."""
    depth, taps = tiles.inputs.shape[4], filters.taps[panel]
    channels = filters.transformed.shape[3]
    for piece in range(len(tiles.inputs)):
        first, end = piece * depth, min((piece + 1) * depth, channels)
        kept = filters.transformed[panel:, :, :, first:end]
        weights = _slice_of_filters(kernel, kept, taps[:, first:end], tiles.filters)
        for point in range(SPAN * SPAN):
            i, j = point // SPAN, point % SPAN
            upcoming = address(weights[i, j]) + weights.strides[1] * item_bytes(taps)
            if len(filters.transformed) == 0:
                ahead = end if end < channels else len(taps) * taps.shape[1]  # or the next panel
                ahead += point // len(taps) * len(taps) * depth // (SPAN * SPAN)
                upcoming = address(taps[point % len(taps), ahead:])
            multiply_streamed(
                tiles.inputs[piece, i, j],
                panels(weights)[i, j, :, 0],
                panels(tiles.products)[: tileable(count), i, j, 0],
                piece > 0,
                upcoming,
            )


@jit
def _transform_products(kernel: Constant, count: int, products: View, sums: View) -> None:
    for tile in range(count):
        for part in range(PANEL_REGISTERS):
            target = vectors(sums)[:, tile * len(sums) :, part]
            transforms.transform_output(kernel, vectors(products)[tile, :, :, part], target)


@jit
def _repair_strip(
    layer: Layer,
    taps: View,
    strip: Strip,
    verdicts: View,
    sums: View,
    buffers: Buffers,
    repair: View,
) -> None:
    """Give a direct convolution's result wherever Winograd's would not be as good."""
    tile, has_inputs = layer.grid.tile, False
    for index in range(ceil_div(strip.columns, tile)):
        left, verdict = index * tile, verdicts[index]
        if verdict == hazards.UNSAFE:
            if not has_inputs:
                read_inputs(layer, strip, buffers)
                has_inputs = True
            direct.convolve(buffers.window[:, left:], taps, layer.geometry, tile, tile, repair)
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
    filters: Filters,
    split: _Split,
    safe_range: int,
    buffers: Buffers,
    tiles: _Tiles,
) -> None:
    strips = share_of(layer.grid.strips, task // split.parts, split.blocks)
    first, end = share_of(len(layer.taps), task % split.parts, split.parts)
    count = _transform_inputs(layer, filters, strips, safe_range, buffers, tiles)

    width = layer.taps.shape[3]
    for panel in range(first, end):
        _multiply_tiles(kernel, filters, panel, count, tiles)
        sums = buffers.sums[:, :, (panel - first) * width :]
        _transform_products(kernel, count, tiles.products, sums)

    sink, taps = select_channels(layer.sink, first * width, end * width), layer.taps[first:end]
    count = 0
    for index in range(strips[0], strips[1]):
        strip, sums = locate(layer.grid, index), buffers.sums[:, count * layer.grid.tile :]
        _repair_strip(layer, taps, strip, tiles.verdicts[count:], sums, buffers, tiles.repair)
        finish_strip(sums, strip, sink, buffers.staging)
        count += ceil_div(strip.columns, layer.grid.tile)


def _block_count(grid: Grid, filters: int, is_lean: bool) -> int:
    tiles = grid.strips * grid.strip_columns // grid.tile
    wanted = _LEAN_BLOCK_TILES if is_lean else max(_BLOCK_TILES, filters // _FILTERS_PER_BLOCK_TILE)
    return ceil_div(grid.strips, ceil_div(grid.strips, ceil_div(tiles, wanted)))


def _split_tasks(grid: Grid, taps: Tensor, is_lean: bool) -> _Split:
    """No result depends on this split."""
    threads, panel_count = torch.get_num_threads(), len(taps)
    blocks = _block_count(grid, panel_count * taps.shape[3], is_lean)
    if blocks >= threads:
        return _Split(min(round_up(blocks, threads), grid.strips), 1)
    # One task for each thread, and none over, which would take as long again.
    nearby = range(blocks, min(2 * blocks - 1, grid.strips) + 1)
    parts = min(panel_count, threads // min(nearby, key=lambda count: threads % count))
    return _Split(min(threads // parts, grid.strips), parts)


def _work(is_lean: bool, problem: Problem) -> Work:
    lanes, tiles = lane_count(problem.dtype), tile_count(problem)
    channels = ceil_div(problem.channels, lanes)
    filters = round_up(problem.filters, panel_width(problem.dtype)) // lanes
    grid = make_grid(problem.images, *problem.out_size, tile_size(problem.kernel[0]))
    blocks = _block_count(grid, filters * lanes, is_lean)
    return {
        "products": tileable(tiles) * SPAN**2 * problem.channels * filters,
        "input transforms": tiles * channels,
        "output transforms": tiles * filters,
        "tiles": tiles,
        "filters": blocks * problem.channels * filters,
        "weights": problem.channels * filters,
    }


def _pack(is_lean: bool, problem: Problem, taps: Tensor) -> Filters:
    dtype, channels = problem.dtype, problem.channels
    depth, width = round_up(channels, lane_count(dtype)), panel_width(dtype)
    packed = pack_panels(taps, width, depth=depth, is_reversed=problem.is_mirrored)
    transformed = temporary(packed, 0 if is_lean else len(packed), SPAN, SPAN, channels, width)
    kernel, cost = Constant(problem.kernel[0]), 200 * channels * width
    launch(_transform_filters, kernel, packed, transformed, tasks=len(transformed), cost=cost)
    return Filters(packed, hazards.channel_importance(packed, depth), transformed, absent(dtype, 1))


def _pack_rounded(problem: Problem, taps: Tensor) -> Filters:
    filters = _pack(False, problem, taps)
    balance = rounding.balance_of(filters.taps)[:, :, : problem.channels]
    words = rounding.round_panels(filters.transformed.flatten(1, 2), balance)
    return filters._replace(transformed=words.unflatten(1, (SPAN, SPAN)), balance=balance[0, 0])


def _run(problem: Problem, source: Source, filters: Filters, sink: Sink) -> None:
    dtype, tile, is_lean = problem.dtype, tile_size(problem.kernel[0]), not len(filters.transformed)
    layer = make_layer(problem, source, filters.taps, sink, tile)
    (panel_count, _, channels, width), grid = filters.taps.shape, layer.grid
    split = _split_tasks(grid, filters.taps, is_lean)
    count = tileable(ceil_div(grid.strips, split.blocks) * grid.strip_columns // tile)
    part, stored = ceil_div(panel_count, split.parts) * width, filters.transformed
    is_rounded = stored.dtype != dtype
    if is_rounded:
        depth = min(rounding.PIECE_WORDS, stored.shape[3])
    else:
        depth = min(_LEAN_DEPTH if is_lean else _DEPTH, channels)
    pieces = ceil_div(stored.shape[3], depth)
    buffers = plan_buffers(dtype, layer.geometry, grid, channels, count * tile, part)
    tiles = _Tiles(
        Scratch(torch.int64, buffers.window.shape[:2]),
        Scratch(torch.int64, (count,)),
        Scratch(stored.dtype, (pieces, SPAN, SPAN, count, depth), skew=2, is_zeroed=False),
        Scratch(dtype, (SPAN, SPAN, min(rounding.PIECE, channels) * is_rounded), is_zeroed=False),
        Scratch(dtype, (SPAN, SPAN, depth if is_lean else 0, width), skew=1, is_zeroed=False),
        Scratch(dtype, (count, SPAN, SPAN, width), skew=0, is_zeroed=False),
        Scratch(dtype, (tile, tileable(tile), part), is_zeroed=False),
    )
    launch(
        _winograd_block,
        Constant(problem.kernel[0]),
        layer,
        filters,
        split,
        hazards.safe_range(problem, is_rounded),
        buffers,
        tiles,
        tasks=split.blocks * split.parts,
        cost=2 * SPAN**2 * count * channels * part,
    )


def _places(problem: Problem) -> int:
    return make_grid(problem.images, *problem.out_size, tile_size(problem.kernel[0])).strips


def _is_worth_keeping(problem: Problem) -> bool:
    return supports(problem) and problem.channels * problem.filters <= _MOST_KEPT_FILTERS


def _is_worth_rounding(problem: Problem) -> bool:
    return supports(problem) and problem.channels * problem.filters <= _MOST_ROUNDED_FILTERS


def _algorithm(name: str, applies: Callable[[Problem], bool], is_lean: bool) -> Algorithm:
    work, pack = functools.partial(_work, is_lean), functools.partial(_pack, is_lean)
    return Algorithm(name, applies, work, pack, _run, is_staged=True, places=_places)


FORWARD = _algorithm("Winograd", _is_worth_keeping, is_lean=False)
LEAN = _algorithm("lean Winograd", supports, is_lean=True)
ROUNDED = FORWARD._replace(
    name="rounded Winograd", supports=_is_worth_rounding, pack=_pack_rounded, is_rounded=True
)
