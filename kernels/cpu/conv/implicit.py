"""Any convolution as one matrix product, whose left-hand matrix is never formed.

A row of it is an output pixel, and a column is a tap and a channel. A table holds the address of
the input pixel under each tap of each output, or that of some zeros. So strides, dilation and
padding cost nothing in the arithmetic, and a 1 x 1 convolution or a dense layer is the case of one
tap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.convolution import Pair, Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import each, unrolled
from mlfast.kernels.cpu.conv.algorithm import Algorithm, Work
from mlfast.kernels.cpu.conv.sink import Sink, select_channels
from mlfast.kernels.cpu.conv.staging import padded_like
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.epilogue import finish_column, is_light, light_finisher, scale_and_bias
from mlfast.kernels.cpu.gemm import rounding
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import (
    TALL_TILE,
    Gathered,
    pace_for,
    short_gathered,
    tall_gathered,
    tile_height,
    tileable,
)
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.maps import as_long_rows, with_dense_channels
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.norm.moments import sum_powers
from mlfast.kernels.cpu.simd import Vector, broadcast, convert, lane_numbers, lanes, where
from mlfast.kernels.cpu.target import CACHE_LINE, VECTOR_REGISTERS, lane_count
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import launch, thread_count
from mlfast.kernels.cpu.view import View, address, item_bytes, prefetch, strided, vectors

_DEPTH = 512  # of one product, over which a float32 sum keeps its digits
_BLOCK_PIXELS = 96  # their inputs stay in L2 while each panel has its turn
_MOST_PIXELS, _BLOCK_BYTES = 768, 128 << 10  # narrow panels store thin layers best in long columns
_STREAMING_PIXELS = 192  # where each block must fetch the weights anew
_WEIGHTS_IN_L2 = 1 << 17  # bytes, that stay there beside the images
_COLD_BYTES = 1 << 22
_AHEAD, _AHEAD_PIXELS = 1 << 13, 24  # bytes of the inputs, and pixels of the outputs
_NARROW = 16  # channels, below which all taps are worth joining into one

_finish_lightly = light_finisher(TALL_TILE)


class _Operands(NamedTuple):
    inputs: View
    weights: View  # (groups * panels, taps, channels, panel width)
    sink: Sink
    filters: int  # in each group
    group_channels: int  # from one group's first channel to the next's
    depth: int  # of one product
    ahead: int  # pixels, if the images come from beyond the cache and the weights do not, or 0


class Reach(NamedTuple):
    """Which inputs each output reads."""

    out_size: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair


class _Split(NamedTuple):
    """A task is one block of pixels, for one part of all groups' panels."""

    pixels: int
    blocks: int
    parts: int
    is_by_panel: bool  # neighbouring tasks share their panels, not their pixels


class _Buffers(NamedTuple):
    addresses: View  # (taps, pixels)
    sums: View  # (pixels, panel width)
    zeros: View
    offsets: View  # from a tap's address to each of its channels
    is_dense: int  # whether those count up from 0


@jit
def _find_inputs(inputs: View, reach: Reach, first: int, count: int, buffers: _Buffers) -> None:
    """Fill the table for `count` outputs from the one numbered `first`."""
    (rows, columns), kernel, stride, padding, dilation = reach
    table, zeros, done = buffers.addresses, address(buffers.zeros), 0
    step = inputs.strides[2] * item_bytes(inputs)
    spread = lane_numbers(lanes(table)) * stride[1]
    spread_bytes = spread * step
    while done < count:
        line, left = (first + done) // columns, (first + done) % columns
        image, length = inputs[line // rows], min(columns - left, count - done)
        for i in range(kernel[0]):
            y = line % rows * stride[0] - padding[0] + i * dilation[0]
            start, width = address(image[y:]), inputs.shape[2] if 0 <= y < len(image) else 0
            for j in range(kernel[1]):
                x, entries = (
                    left * stride[1] - padding[1] + j * dilation[1],
                    table[i * kernel[1] + j],
                )
                for pixel in range(0, length, lanes(table)):  # the last vector may run over
                    xs = x + pixel * stride[1] + spread
                    places = start + (x + pixel * stride[1]) * step + spread_bytes
                    vectors(entries[done + pixel :])[0] = where(
                        (xs >= 0) & (xs < width), places, zeros
                    )
        done += length
    for tap in range(len(table)):
        for pixel in range(count, tileable(count)):
            table[tap, pixel] = table[tap, count - 1]


@jit
def _pixels_of(images: View, first: int, count: int) -> View:
    """Up to `count` pixels from the one numbered `first`, as far as its row goes."""
    if first < images.shape[2]:  # as where all are one long row
        return images[0, 0, first : first + count]
    line, left = first // images.shape[2], first % images.shape[2]
    return images[line // images.shape[1], line % images.shape[1], left : left + count]


@jit
def _places(sink: Sink, first: int, count: int) -> tuple[View, View]:
    """`_pixels_of` the outputs and of the residual."""
    out = _pixels_of(sink.out, first, count)
    return out, _pixels_of(sink.residual, first, count) if len(sink.residual) else out[:0]


@jit
def _finish_tile(sums: View, sink: Sink, first: int, like: Vector) -> None:
    done = 0
    while done < len(sums):
        out, residual = _places(sink, first + done, len(sums) - done)
        finish_column(sums[done:], residual, sink.finish, out, like)
        done += len(out)


@jit
def _multiply_panel(
    buffers: _Buffers,
    start: int,
    panel: View,
    depth: int,
    sink: Sink,
    first: int,
    count: int,
    ahead: int,
) -> None:
    """Compute `count` outputs from `first` on. `panel` is (taps, channels) of vectors.

    Each tile is stored as soon as it is complete, so that the stores drain behind the next one.
    """
    (taps, channels), sums = panel.shape, buffers.sums[: tileable(count)]
    like = convert(broadcast(0, panel), sums)
    taps_at_once, totals = _DEPTH // depth, vectors(sums, len(like))[:, 0]
    offsets = buffers.offsets
    line = strided(buffers.zeros, (offsets[channels - 1] + 1,), (1,))
    scale, bias = scale_and_bias(sink.finish, 0, like)
    outs, residuals = _places(sink, first, count if is_light(sink.finish) else 0)
    pace = CACHE_LINE if ahead else pace_for(panel.T, count)
    for tap in range(0, max(taps, 1), taps_at_once):
        for channel in range(0, channels, depth):
            weights, top, step = panel[tap : tap + taps_at_once, channel : channel + depth], 0, 0
            upcoming = address(weights[max(len(weights) - 1, 0) :, weights.shape[1] :])
            is_first = tap + channel == 0
            is_last = tap + taps_at_once >= taps and channel + depth >= channels
            while top < count:
                end, is_stored = top + tile_height(len(sums) - top), False
                if ahead > 0:
                    upcoming, step = buffers.addresses[len(buffers.addresses) - 1, top] + _AHEAD, 0
                    for row in range(top + ahead, end + ahead):
                        prefetch(vectors(outs[row:], len(like)))
                        prefetch(
                            vectors(residuals[row:] if len(residuals) else outs[row:], len(like))
                        )
                table = buffers.addresses[tap:]
                lefts = Gathered(
                    table, offsets[channel:], line, start, upcoming, pace, buffers.is_dense != 0
                )
                if end - top == TALL_TILE:
                    tile = tall_gathered(lefts, top, weights, like, step)
                    if not is_first:
                        tile = tuple(tile[row] + totals[top + row] for row in range(TALL_TILE))
                    is_stored = is_last and end <= len(outs)
                    if is_stored:
                        tile = tuple(tile[row] * scale + bias for row in range(TALL_TILE))
                        out = strided(outs[top:], (TALL_TILE, outs.shape[1]), outs.strides)
                        _finish_lightly(tile, residuals[top:], sink.finish, out)
                    else:
                        for row in unrolled(TALL_TILE):
                            totals[top + row] = tile[row]
                else:
                    short_gathered(lefts, top, weights, totals, not is_first, step)
                if is_last and not is_stored:
                    _finish_tile(sums[top : min(end, count)], sink, first + top, like)
                top, step = end, step + len(weights) * weights.shape[1]


@jit
def _implicit_block(
    task: int, operands: _Operands, reach: Reach, split: _Split, buffers: _Buffers
) -> None:
    block, part = task // split.parts, task % split.parts
    if split.is_by_panel:
        block, part = task % split.blocks, task // split.blocks
    first, end = share_of(ceil_div(split.pixels, TALL_TILE), block, split.blocks)
    first, count = first * TALL_TILE, min(end * TALL_TILE, split.pixels) - first * TALL_TILE
    _find_inputs(operands.inputs, reach, first, count, buffers)

    weights, filters = operands.weights, operands.filters
    width, depth = weights.shape[3], operands.depth
    first_panel, end_panel = share_of(len(weights), part, split.parts)
    for panel in range(first_panel, end_panel):
        group, offset = panel // ceil_div(filters, width), panel % ceil_div(filters, width) * width
        columns, done = min(width, filters - offset), 0
        for registers in each(VECTOR_REGISTERS):  # the widest tiles that leave no register idle
            tile_width, channel = lanes(weights, registers), group * filters + offset
            if columns - done > tile_width - lanes(weights):
                factors = vectors(weights[panel, :, :, done:], tile_width)[:, :, 0]
                sink = select_channels(operands.sink, channel + done, channel + columns)
                start = group * operands.group_channels
                _multiply_panel(buffers, start, factors, depth, sink, first, count, operands.ahead)
                done += tile_width
        if len(operands.sink.totals) > 0:
            sink = select_channels(operands.sink, channel, channel + columns)
            sum_powers(sink.out[0, :, first : first + count], sink.totals[block])


def reach_of(problem: Problem) -> Reach:
    """The part of `problem` that the kernels need."""
    return Reach(
        problem.out_size, problem.kernel, problem.stride, problem.padding, problem.dilation
    )


def long_rows(problem: Problem, *images: Tensor) -> tuple[Reach, Sequence[Tensor]]:
    """If each output reads its own pixel, rows can be joined, and a kernel meets fewer ends."""
    reach = reach_of(problem)
    if reach[:4] != (problem.size, (1, 1), (1, 1), (0, 0)):
        return reach, images
    joined = as_long_rows(*images)
    return reach._replace(out_size=(joined[0].shape[1], joined[0].shape[2])), joined


def _panel_width(problem: Problem) -> int:
    lanes = lane_count(problem.dtype)
    return lanes * min(
        VECTOR_REGISTERS[0], 1 << (ceil_div(problem.filters, lanes) - 1).bit_length()
    )


def _joins_taps(problem: Problem) -> bool:
    """In a padded copy, all inputs of an output lie at fixed distances from its first."""
    return problem.groups == 1 and problem.channels < _NARROW and problem.taps > 1


def _offsets(inputs: Tensor, channels: int, kernel: Pair, dilation: Pair) -> Tensor:
    """From the first input under a kernel to each one, in the order of the packed weights."""
    steps = dilation[0] * inputs.stride(1), dilation[1] * inputs.stride(2), inputs.stride(3)
    return torch.from_numpy(np.dot(steps, np.indices((*kernel, channels)).reshape(3, -1)))


def is_cold(problem: Problem) -> bool:
    """Whether its images outgrow L2, so that it matters in which order they are fetched."""
    return (problem.inputs + problem.outputs) * problem.dtype.itemsize > _COLD_BYTES


def splits_by_panel(pixels: int, filters: int) -> bool:
    """Threads that keep to their own pixels find their inputs in cache, but read all weights."""
    return pixels < min(filters, _BLOCK_PIXELS // 2 * thread_count())


def _block_pixels(problem: Problem, is_streamed: bool) -> int:
    fitting = _BLOCK_BYTES * problem.pixels // max(problem.inputs * problem.dtype.itemsize, 1)
    longest = min(fitting, _MOST_PIXELS) if VECTOR_REGISTERS[0] == 2 else 0
    return max(_STREAMING_PIXELS if is_streamed else _BLOCK_PIXELS, longest)


def _split_tasks(problem: Problem, weights: Tensor) -> _Split:
    """No result depends on this split."""
    threads, panels, tiles = (
        thread_count(),
        len(weights),
        ceil_div(problem.pixels, TALL_TILE),
    )
    is_streamed = weights.nbytes > _WEIGHTS_IN_L2
    blocks = ceil_div(problem.pixels, _block_pixels(problem, is_streamed))
    if splits_by_panel(problem.pixels, problem.filters):
        while blocks * panels % threads and blocks * panels < 8 * threads and 2 * blocks < tiles:
            blocks += 1
        return _Split(problem.pixels, blocks, panels, True)
    blocks = min(round_up(blocks, threads), tiles)
    parts = panels if is_streamed or blocks < 4 * threads else 1
    return _Split(problem.pixels, blocks, parts, False)


def _count_places(problem: Problem) -> int:
    return 2 * ceil_div(problem.pixels, 2 * _STREAMING_PIXELS)


def _work(problem: Problem) -> Work:
    lanes, pixels = lane_count(problem.dtype), tileable(problem.pixels)
    vectors, depth = ceil_div(problem.filters, lanes), problem.taps * problem.channels
    terms = 1 if _joins_taps(problem) else problem.taps
    panels = ceil_div(problem.filters, _panel_width(problem))
    return {
        "products": problem.groups * pixels * depth * vectors,
        "narrow products": problem.groups * pixels * depth * (vectors % 2),
        "terms": problem.groups * pixels * terms * panels,
        "sums": problem.groups * pixels * vectors,
        "addresses": pixels * terms,
        "weights": problem.groups * depth * vectors,
        "padded inputs": problem.inputs / lanes * _joins_taps(problem),
    }


def _pack(problem: Problem, taps: Tensor) -> Tensor:
    return pack_panels(taps, _panel_width(problem), is_reversed=problem.is_mirrored)


def _launch(
    problem: Problem, reach: Reach, inputs: Tensor, weights: Tensor, offsets: Tensor, sink: Sink
) -> None:
    out, residual = as_long_rows(sink.out, sink.residual)
    sink = sink._replace(out=out, residual=residual)

    split, (_, taps, channels, panel) = _split_tasks(problem, weights), weights.shape
    split = split._replace(blocks=len(sink.totals) or split.blocks)
    pixels = ceil_div(ceil_div(problem.pixels, TALL_TILE), split.blocks) * TALL_TILE
    buffers = _Buffers(
        Scratch(torch.int64, (taps, pixels + lane_count(torch.int64)), is_zeroed=False),
        Scratch(problem.dtype, (pixels, panel), is_zeroed=False),
        Scratch(inputs.dtype, (problem.groups * channels,)),
        offsets,
        np.array_equal(offsets, range(len(offsets))),
    )
    ahead = _AHEAD_PIXELS * (is_cold(problem) and 0 < weights.nbytes <= 4 * _WEIGHTS_IN_L2)
    depth = ceil_div(channels, ceil_div(channels, _DEPTH))
    if weights.dtype != problem.dtype:  # rounded products are cut between pieces
        depth = min(channels, _DEPTH // rounding.PIECE * rounding.PIECE_WORDS)
    operands = _Operands(inputs, weights, sink, problem.filters, channels, depth, ahead)
    cost = pixels * (weights.numel() + 16 * len(weights) * panel) // split.parts
    tasks = split.blocks * split.parts
    launch(_implicit_block, operands, reach, split, buffers, tasks=tasks, cost=cost)


def _run(problem: Problem, source: Source, weights: Tensor, sink: Sink) -> None:
    reach, (inputs,) = long_rows(problem, source.pixels)
    if _joins_taps(problem):
        inputs, joined = padded_like(inputs, problem), problem.kernel
        weights = weights.flatten(1, 2).unsqueeze(1)
        reach = reach._replace(kernel=(1, 1), padding=(0, 0))
    else:
        inputs, joined = with_dense_channels(inputs), (1, 1)
    offsets = _offsets(inputs, problem.channels, joined, problem.dilation)
    _launch(problem, reach, inputs, weights, offsets, sink)


def _rounded_work(problem: Problem) -> Work:
    work, rows = _work(problem), problem.inputs / problem.channels
    del work["padded inputs"]
    return work | {
        "pieces": work["sums"] * problem.taps * ceil_div(problem.channels, rounding.PIECE),
        "rounded rows": rows,
        "rounded vectors": rows * ceil_div(problem.channels, 2 * lane_count(problem.dtype)),
    }


def _pack_rounded(problem: Problem, taps: Tensor) -> tuple[Tensor, Tensor]:
    weights = _pack(problem, taps)
    balance = rounding.balance_of(weights, problem.groups)
    return rounding.round_panels(weights, balance), balance


def _run_rounded(
    problem: Problem, source: Source, packed: tuple[Tensor, Tensor], sink: Sink
) -> None:
    (reach, (inputs,)), (weights, balance) = long_rows(problem, source.pixels), packed
    if reach.kernel == (1, 1) and reach.padding == (0, 0):  # so only what is read gets rounded
        inputs = inputs[:, :: reach.stride[0], :: reach.stride[1]]
        reach = reach._replace(stride=(1, 1))
    words = rounding.round_images(with_dense_channels(inputs), balance)
    _launch(problem, reach, words, weights, _offsets(words, weights.shape[2], (1, 1), (1, 1)), sink)


FORWARD = Algorithm(
    "implicit product",
    lambda _: True,
    _work,
    _pack,
    _run,
    is_staged=False,
    is_uniform=True,
    places=_count_places,
)
ROUNDED = FORWARD._replace(
    name="rounded implicit product",
    supports=lambda problem: problem.taps > 0 and not _joins_taps(problem),
    work=_rounded_work,
    pack=_pack_rounded,
    run=_run_rounded,
    is_rounded=True,
)
