"""How images are cut up and read.

All convolution kernels work on strips: 4 output rows by a few dozen columns of one image. A strip's
input is first copied into a zero-padded window in cache. Layout, padding, odd sizes and the
backward pass of ReLU and pooling are dealt with there, and the arithmetic sees none of them.
Images are indexed (image, row, column, channel), whatever their layout in memory.
"""

from typing import NamedTuple

import numpy as np

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import convert, lanes, where
from mlfast.kernels.cpu.view import View, vectors

TILE = 4  # the side of Winograd's output tile, and so a strip's height
_MOST_TILES = 8  # in a strip: its window should not be much larger than L1


class Grid(NamedTuple):
    """The strips that cover a batch of outputs."""

    rows: int
    columns: int
    strip_columns: int
    across: int  # strips side by side
    down: int  # strips above each other
    strips: int  # in the batch


class Strip(NamedTuple):
    """The outputs of one strip."""

    image: int
    top: int
    left: int
    rows: int
    columns: int


class Geometry(NamedTuple):
    """Which inputs an output reads. Each field is (vertical, horizontal)."""

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]  # before the first pixel; whatever lies past the last is 0 too


class Source(NamedTuple):
    """Images to read. With a mask, a gradient that passes back through ReLU and pooling."""

    pixels: View
    mask: View  # see `Sink.mask`; it has no images if there is none
    is_pooled: bool


def make_grid(images: int, rows: int, columns: int) -> Grid:
    """Cover `images` outputs of `rows` x `columns` with strips of nearly equal width."""
    tiles = ceil_div(columns, TILE)
    strip_tiles = ceil_div(tiles, ceil_div(tiles, _MOST_TILES))
    across, down = ceil_div(tiles, strip_tiles), ceil_div(rows, TILE)
    return Grid(rows, columns, strip_tiles * TILE, across, down, images * down * across)


@jit
def locate(grid: Grid, index: int) -> Strip:
    """The strip numbered `index`."""
    band = index // grid.across
    top, left = band % grid.down * TILE, index % grid.across * grid.strip_columns
    rows, columns = min(TILE, grid.rows - top), min(grid.strip_columns, grid.columns - left)
    return Strip(band // grid.down, top, left, rows, columns)


@subroutine
def read_window(image: View, top: int, left: int, window: View) -> None:
    """`window = image[top:, left:]`, with zeros wherever that is outside the image."""
    height, width, channels = image.shape
    first = min(max(-left, 0), window.shape[1])
    end = max(min(width - left, window.shape[1]), first)
    for row in range(len(window)):
        line = window[row]
        if 0 <= top + row < height and first < end:
            clear(line[:first])
            copy(image[top + row, left + first : left + end], line[first:])
            clear(line[first:end, channels:])
            clear(line[end:])
        else:
            clear(line)


@subroutine
def read_source(
    source: Source, image: int, top: int, left: int, window: View, staging: View
) -> None:
    """Like `read_window`, but through the source's mask. `staging` is as large as `window`."""
    if len(source.mask) == 0:
        read_window(source.pixels[image], top, left, window)
        return
    shift = source.is_pooled
    rows, columns, channels = window.shape
    staged = staging[: (rows >> shift) + shift, : (columns >> shift) + shift, :channels]
    read_window(source.pixels[image], top >> shift, left >> shift, staged)

    target, gradients = vectors(window), vectors(staged)
    mask = vectors(source.mask[image], lanes(window))
    for row in range(rows):
        for column in range(columns):
            y, x = top + row, left + column
            if 0 <= y >> shift < mask.shape[0] and 0 <= x >> shift < mask.shape[1]:
                codes, bit = mask[y >> shift, x >> shift], 1 << (2 * (y & shift) + (x & shift))
                pixel = gradients[(y >> shift) - (top >> shift), (x >> shift) - (left >> shift)]
                for group in range(min(len(pixel), len(codes))):
                    passes = convert(codes[group], np.int32) & bit != 0
                    target[row, column, group] = where(passes, pixel[group], 0)
            else:
                for group in range(target.shape[2]):
                    target[row, column, group] = 0
