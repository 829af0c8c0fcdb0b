"""Winograd's method along one axis, for signals with kernels of any length and stride.

The kernel is cut into pieces of 3 or 4 taps, a stride apart. Each is a short convolution at stride
1, and all add to the same outputs, so they are just more channels of one product.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import Constant, jit
from mlfast.kernels.cpu.conv import direct
from mlfast.kernels.cpu.conv.algorithm import Algorithm, Work
from mlfast.kernels.cpu.conv.layer import Buffers, Layer, plan_buffers, read_inputs
from mlfast.kernels.cpu.conv.sink import Sink, finish_strip
from mlfast.kernels.cpu.conv.strips import Grid, Source, fits_strips, geometry_of, locate, used_part
from mlfast.kernels.cpu.conv.winograd import hazards, transforms
from mlfast.kernels.cpu.conv.winograd.forward import Filters
from mlfast.kernels.cpu.conv.winograd.transforms import SPAN, tile_size
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.gemm import rounding
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import (
    PANEL_REGISTERS,
    SHORT_TILE,
    multiply_streamed,
    panel_width,
    panels,
    tileable,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch, thread_count
from mlfast.kernels.cpu.view import View, address, item_bytes, local, strided, vectors

_STRIP_TILES = 24
_DEPTH = 256  # of one product: a longer float32 sum would lose digits


class _Cut(NamedTuple):
    """Piece `p` starts at the tap `p % stride + p // stride * taps * stride`."""

    taps: int  # in a piece
    pieces: int
    stride: int


class _Tiles(NamedTuple):
    peaks: View  # (1, window columns)
    inputs: View  # (6, tiles, (piece, padded channel))
    rounded: View  # the same in words, if the filters are
    products: View  # (tiles, 6, panel width)
    repair: View  # (1, tileable(tile), padded filters)


@jit
def _first_tap(cut: _Cut, piece: int) -> int:
    return piece % cut.stride + piece // cut.stride * cut.taps * cut.stride


@jit
def _transform_filters(panel: int, size: Constant, cut: _Cut, taps: View, out: View) -> None:
    source, target, channels = vectors(taps[panel]), vectors(out[panel]), taps.shape[2]
    line = local(source, SPAN)
    for piece in range(cut.pieces):
        for channel in range(channels):
            for part in range(PANEL_REGISTERS):
                for index in range(cut.taps):
                    tap, line[index] = _first_tap(cut, piece) + index * cut.stride, 0
                    if tap < len(source):
                        line[index] = source[tap, channel, part]
                transforms.filter_line(size, line, target[:, piece * channels + channel, part])


@jit
def _transform_inputs(window: View, cut: _Cut, count: int, out: View) -> None:
    pixels, targets = vectors(window), vectors(out)
    groups, step = pixels.shape[1], cut.stride * pixels.strides[0]
    for tile in range(count):
        for piece in range(cut.pieces):
            first = pixels[tile * tile_size(cut.taps) * cut.stride + _first_tap(cut, piece) :]
            for group in range(groups):
                line = strided(first[:, group], (SPAN,), (step,))
                transforms.input_line(line, targets[:, tile, piece * groups + group])


@jit
def _signal_strip(
    index: int,
    size: Constant,
    layer: Layer,
    filters: Filters,
    cut: _Cut,
    depth: int,
    safe_range: int,
    buffers: Buffers,
    tiles: _Tiles,
) -> None:
    strip, tile, sums = locate(layer.grid, index), tile_size(cut.taps), buffers.sums
    count = ceil_div(strip.columns, tile)
    read_inputs(layer, strip, buffers)
    _transform_inputs(buffers.window[0], cut, count, tiles.inputs)
    lefts = tuple(
        rounding.as_left_operand(
            tiles.inputs[point, : tileable(count)], filters.balance, tiles.rounded[point]
        )
        for point in range(SPAN)
    )
    for panel in range(len(layer.taps)):
        for point in range(SPAN):
            out = panels(tiles.products)[: tileable(count), point, 0]
            for first in range(0, filters.transformed.shape[2], depth):
                weights = filters.transformed[panel, point, first : first + depth]
                upcoming = address(weights) + len(weights) * weights.strides[0] * item_bytes(
                    weights
                )
                inputs = lefts[point][:, first:]
                multiply_streamed(inputs, panels(weights)[:, 0], out, first > 0, upcoming)
        for at in range(count):
            for part in range(PANEL_REGISTERS):
                target = vectors(sums)[0, at * tile :, panel * PANEL_REGISTERS + part]
                transforms.output_line(size, vectors(tiles.products)[at, :, part], target)

    hazards.measure_pixels(used_part(buffers.window), filters.importance, tiles.peaks)
    reach, kernel = (
        _first_tap(cut, cut.pieces - 1) + (SPAN - 1) * cut.stride + 1,
        layer.taps.shape[1],
    )
    for left in range(0, strip.columns, tile):
        window, peaks = buffers.window[:, left * cut.stride :], tiles.peaks[:, left * cut.stride :]
        outputs = min(tile, strip.columns - left)
        if hazards.is_unsafe_run(window, peaks[:, :reach], kernel, cut.stride, outputs, safe_range):
            direct.convolve(window, layer.taps, layer.geometry, 1, tile, tiles.repair)
            copy(tiles.repair[0, :tile], sums[0, left:])
    finish_strip(sums, strip, layer.sink, buffers.staging)


def _cut(problem: Problem) -> _Cut:
    """The one with the fewest products for each output."""
    kernel, stride = problem.kernel[1], problem.stride[1]
    cuts = (
        _Cut(taps, stride * ceil_div(ceil_div(kernel, stride), taps), stride) for taps in (3, 4)
    )
    return min(cuts, key=lambda cut: cut.pieces / tile_size(cut.taps))


def _supports(problem: Problem) -> bool:
    is_signal = problem.kernel[0] == problem.out_size[0] == 1
    return fits_strips(problem) and is_signal and problem.kernel[1] > 2 * problem.stride[1]


def _work(problem: Problem) -> Work:
    cut, lanes = _cut(problem), lane_count(problem.dtype)
    tiles = problem.images * tileable(ceil_div(problem.out_size[1], tile_size(cut.taps)))
    groups = cut.pieces * ceil_div(problem.channels, lanes)
    filters = round_up(problem.filters, panel_width(problem.dtype)) // lanes
    return {
        "products": tiles * SPAN * groups * lanes * filters,
        "input transforms": tiles * groups,
        "output transforms": tiles * filters,
        "tiles": tiles,
        "weights": groups * lanes * filters,
    }


def _pack(problem: Problem, taps: Tensor) -> Filters:
    cut, width = _cut(problem), panel_width(problem.dtype)
    depth = round_up(problem.channels, lane_count(problem.dtype))
    packed = pack_panels(taps, width, depth=depth, is_reversed=problem.is_mirrored)
    transformed = temporary(packed, len(packed), SPAN, cut.pieces * depth, width)
    arguments, cost = (Constant(cut.taps), cut, packed, transformed), 4 * transformed[0].numel()
    launch(_transform_filters, *arguments, tasks=len(packed), cost=cost)
    return Filters(
        packed, hazards.channel_importance(packed, depth), transformed, absent(problem.dtype, 1)
    )


def _pack_rounded(problem: Problem, taps: Tensor) -> Filters:
    filters = _pack(problem, taps)
    balance = rounding.balance_of(filters.transformed)
    words = rounding.round_panels(filters.transformed, balance)
    return filters._replace(transformed=words, balance=balance[0, 0])


def _strip_columns(problem: Problem, tile: int) -> int:
    """Such that each thread gets as many strips. No result depends on it."""
    length, images = problem.out_size[1], problem.images
    strips = images * ceil_div(length, _STRIP_TILES * tile)
    across = round_up(strips, thread_count()) // images
    return max(
        round_up(ceil_div(length, across), tile), min(SHORT_TILE * tile, round_up(length, tile))
    )


def _run(problem: Problem, source: Source, filters: Filters, sink: Sink) -> None:
    dtype, cut, length = problem.dtype, _cut(problem), problem.out_size[1]
    (panel_count, _, channels, width), tile = filters.taps.shape, tile_size(cut.taps)
    columns = _strip_columns(problem, tile)
    across, count = ceil_div(length, columns), tileable(columns // tile)
    grid = Grid(1, length, 1, columns, across, 1, problem.images * across)
    layer = Layer(source, filters.taps, sink, geometry_of(problem), grid)
    # A window that also holds what the pieces' missing taps read.
    padded = layer.geometry._replace(kernel=(1, cut.pieces * cut.taps))
    buffers = plan_buffers(dtype, padded, grid, channels, columns, panel_count * width)
    stored, is_rounded = filters.transformed, filters.transformed.dtype != dtype
    tiles = _Tiles(
        Scratch(torch.int64, buffers.window.shape[:2]),
        Scratch(dtype, (SPAN, count, cut.pieces * channels), skew=1, is_zeroed=False),
        Scratch(stored.dtype, (SPAN, count, stored.shape[2] * is_rounded), is_zeroed=False),
        Scratch(dtype, (count, SPAN, width), is_zeroed=False),
        Scratch(dtype, (1, tileable(tile), panel_count * width), is_zeroed=False),
    )
    limits = rounding.PIECE_WORDS if is_rounded else _DEPTH, hazards.safe_range(problem, is_rounded)
    arguments = Constant(cut.taps), layer, filters, cut, *limits, buffers, tiles
    launch(
        _signal_strip, *arguments, tasks=grid.strips, cost=2 * count * filters.transformed.numel()
    )


FORWARD = Algorithm("signal Winograd", _supports, _work, _pack, _run, is_staged=True)
ROUNDED = FORWARD._replace(name="rounded signal Winograd", pack=_pack_rounded, is_rounded=True)
