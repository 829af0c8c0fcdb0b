"""How images are cut up and read.

The staged algorithms work on strips: 2 or 4 output rows by a few dozen columns. A strip's
input is first copied into a zero-padded window in cache. Layout, padding, odd sizes and the
backward pass of ReLU and pooling are dealt with there, and the arithmetic sees none of them.
"""

from typing import NamedTuple

import numpy as np

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.gemm.tiles import tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import convert, lanes, where
from mlfast.kernels.cpu.view import View, load_part, vectors
from mlfast.kernels.epilogue import Pool

NO_POOL, MAX_POOL, AVERAGE_POOL = map(int, Pool)
STRIP_ROWS = 4  # where the algorithm leaves the choice
_MOST_COLUMNS = 32  # in a strip: its window should not be much larger than L1
_SPARE_COLUMNS = tileable(1) - 1


class Grid(NamedTuple):
    """The strips that cover a batch of outputs."""

    rows: int
    columns: int
    tile: int  # a strip's height; its width is a multiple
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
    number: int


class Geometry(NamedTuple):
    """Which inputs an output reads. Each field is (vertical, horizontal)."""

    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]  # before the first pixel; whatever lies past the last is 0 too


class Source(NamedTuple):
    """Images to read. With a mask, a gradient that passes back through ReLU and pooling."""

    pixels: View
    mask: View  # see `Sink.mask`; it has no images if there is none
    pool: int


def fits_strips(problem: Problem) -> bool:
    """Whether a `Geometry` describes it."""
    return problem.groups == 1 and problem.dilation == (1, 1) and problem.taps > 0


def geometry_of(problem: Problem) -> Geometry:
    """The part of `problem` that the kernels need."""
    return Geometry(problem.kernel, problem.stride, problem.padding)


def make_grid(images: int, rows: int, columns: int, tile: int) -> Grid:
    """Cover `images` outputs of `rows` x `columns` with strips of nearly equal width."""
    strip_columns = round_up(ceil_div(columns, ceil_div(columns, _MOST_COLUMNS)), tile)
    across, down = ceil_div(columns, strip_columns), ceil_div(rows, tile)
    return Grid(rows, columns, tile, strip_columns, across, down, images * down * across)


@jit
def locate(grid: Grid, index: int) -> Strip:
    """The strip numbered `index`."""
    band = index // grid.across
    top, left = band % grid.down * grid.tile, index % grid.across * grid.strip_columns
    rows, columns = min(grid.tile, grid.rows - top), min(grid.strip_columns, grid.columns - left)
    return Strip(band // grid.down, top, left, rows, columns, index)


def window_shape(geometry: Geometry, grid: Grid) -> tuple[int, int]:
    """The rows and columns of input under a strip, and the few that padded products read."""
    (kernel_rows, kernel_columns), (down, across), _ = geometry
    columns = (grid.strip_columns - 1) * across + kernel_columns + _SPARE_COLUMNS
    return (grid.tile - 1) * down + kernel_rows, columns


@jit
def used_part(window: View) -> View:
    """A window without the columns that only padded products read."""
    return window[:, : window.shape[1] - _SPARE_COLUMNS]


@jit
def window_corner(geometry: Geometry, strip: Strip) -> tuple[int, int]:
    """The first row and column of input under a strip."""
    _, stride, padding = geometry
    return strip.top * stride[0] - padding[0], strip.left * stride[1] - padding[1]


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
    shift, share = int(source.pool != NO_POOL), 0.25 if source.pool == AVERAGE_POOL else 1.0
    rows, columns, channels = window.shape
    staged = staging[: (rows >> shift) + shift, : (columns >> shift) + shift, :channels]
    read_window(source.pixels[image], top >> shift, left >> shift, staged)

    mask, width = source.mask[image], lanes(window)
    first = min(max(-left, 0), columns)
    end = max(min((mask.shape[1] << shift) - left, columns), first)
    groups = min(channels // width, ceil_div(mask.shape[2], width))
    for row in range(rows):
        y = top + row
        if not 0 <= y >> shift < len(mask):
            clear(window[row])
            continue
        clear(window[row, :first])
        clear(window[row, end:])
        clear(window[row, first:end, groups * width :])
        target, codes = vectors(window)[row], mask[y >> shift]
        gradients = vectors(staged)[(y >> shift) - (top >> shift)]
        for column in range(first, end):
            x = left + column
            bit, pixel = (
                1 << (2 * (y & shift) + (x & shift)),
                gradients[(x >> shift) - (left >> shift)],
            )
            for group in range(groups):
                code = load_part(codes[x >> shift, group * width :], width)
                passes = convert(code, np.int32) & bit != 0
                target[column, group] = where(passes, pixel[group] * share, 0)
