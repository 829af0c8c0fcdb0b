"""The weight's gradient of any convolution, as one matrix product whose depth is the pixels.

A task owns all taps of a block of channels and filters, for one share of the pixels. It copies a
slice of both operands into cache, multiplies those, and moves on.
"""

import functools
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.convolution import Pair, Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import each
from mlfast.kernels.cpu.conv.algorithm import GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.implicit import Reach, long_rows, reach_of
from mlfast.kernels.cpu.conv.partials import add_partials, partials_for
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.copy import clear, copy, copy_stack
from mlfast.kernels.cpu.gemm import rounding
from mlfast.kernels.cpu.gemm.packing import as_one_stack
from mlfast.kernels.cpu.gemm.tiles import Foresighted, multiply_foresighted, tile_height, tileable
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.maps import with_dense_channels
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import lanes
from mlfast.kernels.cpu.sums import sum_pixels
from mlfast.kernels.cpu.target import CACHE_LINE, VECTOR_BITS, VECTOR_REGISTERS, lane_count
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, address, item_bytes, strided, vectors

# Pixels: a panel of the gradient this deep stays in L1, beside the inputs' lines that tiles share.
_DEPTH = 128 if VECTOR_BITS == 512 else 96
_BLOCK_ROWS, _BLOCK_FILTERS = 288, 256  # the two slices and the sums then fit in L2
_ENOUGH_TASKS = 32
_SHORTEST_SHARE = 1024  # pixels, beside which adding up the shares costs little


class _Block(NamedTuple):
    channels: int
    filters: int


class _Buffers(NamedTuple):
    inputs: View  # (pixels, (tap, channel))
    gradient: View  # (pixels, filters)
    sums: View  # ((tap, channel), filters)
    room: tuple[View, ...]


@jit
def _stage_run(image: View, reach: Reach, row: int, left: int, staged: View) -> None:
    """Copy what `len(staged)` outputs of one row read under each tap."""
    _, kernel, stride, padding, dilation = reach
    (height, width, channels), count = image.shape, len(staged)
    for tap in range(kernel[0] * kernel[1]):
        y = row * stride[0] - padding[0] + tap // kernel[1] * dilation[0]
        x = left * stride[1] - padding[1] + tap % kernel[1] * dilation[1]
        first = min(ceil_div(max(-x, 0), stride[1]), count)
        end = max(min(ceil_div(width - x, stride[1]), count), first) if 0 <= y < height else first
        target = staged[:, tap * channels : (tap + 1) * channels]
        clear(target[:first])
        clear(target[end:])
        if first < end:
            steps = stride[1] * image.strides[1], image.strides[2]
            source = image[y, x + first * stride[1] :]
            copy(strided(source, (end - first, channels), steps), target[first:])


@jit
def _to_fetch(upcoming: tuple[View, View], tile: int) -> tuple[int, int]:
    """An address and a pace. Each tile fetches one line for each pixel of the next slices."""
    lines = ceil_div(upcoming[0].shape[1] * item_bytes(upcoming[0]), CACHE_LINE)
    pixels, line = (upcoming[0], tile) if tile < lines else (upcoming[1], tile - lines)
    nbytes, pitch = pixels.shape[1] * item_bytes(pixels), pixels.strides[0] * item_bytes(pixels)
    if line * CACHE_LINE >= nbytes:
        return address(pixels), 0
    if pitch == nbytes:  # memory is fastest in its own order
        return address(pixels) + line * _DEPTH * CACHE_LINE, CACHE_LINE
    return address(pixels) + line * CACHE_LINE, pitch


@jit
def _multiply_slices(
    buffers: _Buffers, rows: int, depth: int, filters: int, adds: bool, upcoming: tuple[View, View]
) -> None:
    inputs, gradient = rounding.as_operands(
        buffers.inputs[:depth, :rows], buffers.gradient[:depth, :filters], *buffers.room
    )
    depth, sums, done, tile = len(inputs), buffers.sums[: tileable(rows)], 0, 0
    gradient = strided(gradient, (depth, sums.shape[1]), gradient.strides)
    lefts = strided(inputs, (1, len(sums), depth), (0, 1, inputs.strides[0]))
    for registers in each(VECTOR_REGISTERS):
        width = lanes(sums, registers)
        while filters - done > width - lanes(sums):
            right, top = vectors(gradient[:, done:], width), 0
            rights = strided(right, (1, depth), (0, right.strides[0]))
            while top < len(sums):
                end, (start, pace) = top + tile_height(len(sums) - top), _to_fetch(upcoming, tile)
                out = vectors(sums[top:end, done:], width)[:, 0]
                multiply_foresighted(Foresighted(lefts[:, top:], start, pace), rights, out, adds)
                top, tile = end, tile + 1
            done += width


@jit
def _from_pixel(inputs: View, gradient: View, stride: Pair, pixel: int) -> tuple[View, View]:
    """The rest of an output's row, and about those inputs that it reads."""
    _, rows, columns, _ = gradient.shape
    line, left = pixel // columns, pixel % columns
    row = inputs[
        line // rows, min(line % rows * stride[0], inputs.shape[1] - 1), left * stride[1] :
    ]
    steps = stride[1] * row.strides[0], row.strides[1]
    return gradient[line // rows, line % rows, left:], strided(row, row.shape, steps)


@jit
def _implicit_share(
    task: int,
    inputs: View,
    gradient: View,
    reach: Reach,
    block: _Block,
    out: View,
    buffers: _Buffers,
) -> None:
    """`out` is (shares, groups, two axes of taps, channels, filters)."""
    shares, groups, stacks, count, channels, filters = out.shape
    across, down = ceil_div(filters, block.filters), ceil_div(channels, block.channels)
    c, f = task // across % down * block.channels, task % across * block.filters
    share, group = task // (across * down * groups), task // (across * down) % groups
    target = out[share, group, :, :, c : c + block.channels, f : f + block.filters]
    inputs = inputs[:, :, :, group * channels + c :][:, :, :, : target.shape[2]]
    gradient = gradient[:, :, :, group * filters + f :][:, :, :, : target.shape[3]]

    images, rows, columns, _ = gradient.shape
    start, end = share_of(images * rows * columns, share, shares)
    for first in range(start, end, len(buffers.inputs)):
        depth, done = min(len(buffers.inputs), end - first), 0
        while done < depth:
            line, left = (first + done) // columns, (first + done) % columns
            run = gradient[line // rows, line % rows, left:][: depth - done]
            copy(run, buffers.gradient[done:])
            staged = buffers.inputs[done : done + len(run)]
            _stage_run(inputs[line // rows], reach, line % rows, left, staged)
            done += len(run)
        height = stacks * count * target.shape[2]
        upcoming = _from_pixel(inputs, gradient, reach.stride, min(first + depth, end - 1))
        _multiply_slices(buffers, height, depth, target.shape[3], first > start, upcoming)

    step = buffers.sums.strides[0]
    for stack in range(stacks):
        sums = buffers.sums[stack * count * target.shape[2] :]
        copy_stack(
            strided(sums, target[stack].shape, (target.shape[2] * step, step, 1)), target[stack]
        )


def _even_part(count: int, most: int, multiple: int) -> int:
    return min(round_up(ceil_div(count, ceil_div(count, max(most, multiple))), multiple), count)


def _divide(problem: Problem) -> tuple[_Block, int, int]:
    """The block, how many there are, and the number of shares. They depend on the shapes alone."""
    lanes = lane_count(problem.dtype)
    block = _Block(
        _even_part(problem.channels, _BLOCK_ROWS // problem.taps, lanes),
        _even_part(problem.filters, _BLOCK_FILTERS, VECTOR_REGISTERS[0] * lanes),
    )
    blocks = ceil_div(problem.channels, block.channels) * ceil_div(problem.filters, block.filters)
    blocks *= problem.groups
    shares = max(min(_ENOUGH_TASKS // blocks, problem.pixels // _SHORTEST_SHARE), 1)
    if blocks % 2 and blocks < _ENOUGH_TASKS // 4 and problem.pixels > _DEPTH:
        shares = max(shares, 2)
    return block, blocks, 1 << (shares.bit_length() - 1)  # even for most machines


def _is_better_swapped(problem: Problem) -> bool:
    """With one tap, the operands may change roles. The sums then lie as torch's weight does."""
    if reach_of(problem)[:4] != (problem.size, (1, 1), (1, 1), (0, 0)):
        return False

    def registers(rows: int, columns: int) -> float:
        count = ceil_div(columns, lane_count(problem.dtype))
        return tileable(rows) * (count + count % 2 / 2)  # a tile one register wide is slower

    channels, filters = problem.channels, problem.filters
    return registers(filters, channels) <= registers(channels, filters)


def _oriented(problem: Problem) -> Problem:
    swapped = problem._replace(channels=problem.filters, filters=problem.channels)
    return swapped if _is_better_swapped(problem) else problem


def _work(problem: Problem) -> Work:
    problem = _oriented(problem)
    (block, blocks, shares), lanes = _divide(problem), lane_count(problem.dtype)
    rows, vectors = tileable(problem.taps * block.channels), ceil_div(block.filters, lanes)
    steps = blocks * problem.pixels
    return {
        "products": steps * rows * vectors,
        "narrow products": steps * rows * (vectors % 2),
        "inputs": steps * problem.taps * ceil_div(block.channels, lanes),
        "scalar inputs": steps * problem.taps * block.channels * (block.channels < lanes),
        "gradients": steps * vectors,
        "runs": steps * problem.taps / problem.out_size[1] * (problem.taps > 1),
        "weights": shares * problem.weights / lanes,
    }


def _run(
    is_rounded: bool,
    problem: Problem,
    inputs: Tensor,
    source: Source,
    _: Tensor,
    out: Tensor,
    bias: Tensor | None,
) -> None:
    reach, (inputs, gradient) = long_rows(problem, inputs, source.pixels)
    if _is_better_swapped(problem):
        problem, inputs, gradient, out = _oriented(problem), gradient, inputs, out.mT
    (block, blocks, shares), dtype = _divide(problem), problem.dtype
    rows, filters = (
        tileable(problem.taps * block.channels),
        round_up(block.filters, lane_count(dtype)),
    )
    depth = rounding.PIECE if is_rounded else _DEPTH
    buffers = _Buffers(
        Scratch(dtype, (depth, rows), skew=0),
        Scratch(dtype, (depth, filters), skew=0),
        Scratch(dtype, (rows, filters), skew=0, is_zeroed=False),
        rounding.room_for(dtype, is_rounded, depth, rows, filters),
    )
    out = as_one_stack(out)
    partials, cost = partials_for(out, shares), problem.pixels // shares * rows * filters
    arguments = inputs, gradient, reach, block, partials, buffers
    launch(_implicit_share, *arguments, tasks=shares * blocks, cost=cost)
    add_partials(partials, out)
    if bias is not None:
        sum_pixels(with_dense_channels(source.pixels), bias[None])


GRADIENT = GradientAlgorithm(
    "implicit gradient", lambda _: True, _work, functools.partial(_run, False), is_staged=False
)
ROUNDED = GRADIENT._replace(
    name="rounded implicit gradient", run=functools.partial(_run, True), is_rounded=True
)
