"""Passes that give an algorithm bare channels-last images, and take such images from it."""

import torch
from torch import Tensor

from mlfast.kernels.convolution import Pair, Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv.sink import Sink, finish_strip
from mlfast.kernels.cpu.conv.strips import (
    NO_POOL,
    STRIP_ROWS,
    Grid,
    Source,
    locate,
    make_grid,
    read_source,
    read_window,
)
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.maps import has_dense_channels
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View


def bare_source(images: Tensor) -> Source:
    """Images that are read as they are."""
    return Source(images, absent(torch.uint8, 4), NO_POOL)


def takes_whole_pixels(sink: Sink) -> bool:
    """Whether pixels can go straight in: its channels are dense, and it has no mask or pool."""
    is_dense = has_dense_channels(sink.out) and (
        len(sink.residual) == 0 or has_dense_channels(sink.residual)
    )
    return is_dense and sink.pool == NO_POOL and len(sink.mask) == 0


def vector_padded(like: Tensor, images: int, size: Pair, channels: int) -> Tensor:
    """A channels-last temporary whose pixels are whole vectors."""
    return temporary(like, images, *size, round_up(channels, lane_count(like.dtype)))


def _strip_cost(grid: Grid, channels: int) -> int:
    return 8 * grid.tile * grid.strip_columns * channels


@jit
def _unmask_strip(index: int, source: Source, grid: Grid, out: View, staging: View) -> None:
    image, top, left, rows, columns, _ = locate(grid, index)
    window = out[image, top : top + rows, left : left + columns]
    read_source(source, image, top, left, window, staging)


def unmasked(source: Source, size: Pair) -> Tensor:
    """The gradient of the sums, which have this size, after it has passed through the mask."""
    pixels = source.pixels
    if len(source.mask) == 0:
        return pixels
    out = vector_padded(pixels, len(pixels), size, pixels.shape[3])
    grid, channels = make_grid(len(pixels), *size, STRIP_ROWS), out.shape[3]
    staging = Scratch(out.dtype, (grid.tile, grid.strip_columns, channels), is_zeroed=False)
    cost = _strip_cost(grid, channels)
    launch(_unmask_strip, source, grid, out, staging, tasks=grid.strips, cost=cost)
    return out[..., : pixels.shape[3]]


@jit
def _drain_strip(index: int, sums: View, grid: Grid, sink: Sink, staging: View) -> None:
    strip = locate(grid, index)
    finish_strip(sums[strip.image, strip.top :, strip.left :], strip, sink, staging)


def drain(sums: Tensor, sink: Sink) -> None:
    """Pass `sums`, which is `vector_padded` and is overwritten, into any sink."""
    images, rows, columns, channels = sums.shape
    grid = make_grid(images, rows, columns, STRIP_ROWS)
    staging = Scratch(sums.dtype, (grid.tile, grid.strip_columns, channels), is_zeroed=False)
    cost = _strip_cost(grid, channels)
    launch(_drain_strip, sums, grid, sink, staging, tasks=grid.strips, cost=cost)


@jit
def _pad_row(task: int, images: View, padding: Pair, out: View) -> None:
    image, row = task // out.shape[1], task % out.shape[1]
    read_window(images[image], row - padding[0], -padding[1], out[image, row : row + 1])


def copy_window(images: Tensor, padding: Pair, out: Tensor) -> None:
    """Fill `out` with `images`, moved down and right by `padding`, and with zeros around them."""
    tasks, cost = out.shape[0] * out.shape[1], 16 * out.shape[2] * out.shape[3]
    launch(_pad_row, images, padding, out, tasks=tasks, cost=cost)


def _padded_size(problem: Problem) -> list[int]:
    axes = zip(problem.out_size, problem.stride, problem.kernel, problem.dilation, strict=True)
    return [(n - 1) * step + (taps - 1) * gap + 1 for n, step, taps, gap in axes]


def padded_copy(images: Tensor, problem: Problem) -> Tensor:
    """All that `problem` reads of `images`, contiguous, with its padding written out."""
    out = temporary(images, len(images), *_padded_size(problem), images.shape[3])
    (top, left), channels = problem.padding, images.shape[3]
    if images.stride()[2:] == (channels, 1):  # whole rows are quicker to copy than short pixels
        copy_window(images.flatten(2)[..., None], (top, left * channels), out.flatten(2)[..., None])
    else:
        copy_window(images, problem.padding, out)
    return out


def padded_like(images: Tensor, problem: Problem) -> Tensor:
    """A `padded_copy` whose channels stay apart if they are, which saves transposing them."""
    if has_dense_channels(images):
        return padded_copy(images, problem)
    rows, columns = _padded_size(problem)
    out = temporary(images, len(images), rows, images.shape[3], columns).transpose(2, 3)
    copy_window(images, problem.padding, out)
    return out
