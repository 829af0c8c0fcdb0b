"""The matrix of patches, which is never stored: a row per output pixel and a column per tap.

A filter has a weight for each tap. Taps are numbered by kernel row, kernel column and channel, so
that a thin layer wastes no products on padded channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from mlfast.kernels.epilogue import Pool
from mlfast.kernels.gpu.conv.images import Images, Pixel, Tap, load


class Layer(NamedTuple):
    """What a kernel is compiled for. The numbers of images, rows and columns are not part of it."""

    channels: int
    filters: int
    taps: int
    kernel_columns: int
    row_stride: int
    column_stride: int
    top: int  # padding
    left: int
    direction: int  # -1 mirrors the kernel
    relu: bool
    pool: Pool  # after the ReLU
    allow_tf32: bool


class Tile(NamedTuple):
    """How much of each axis of the product a program takes at a time."""

    pixels: int
    taps: int
    filters: int
    warps: int = 4
    stages: int = 3  # tiles in flight; each takes at most 24 KiB of shared memory


@triton.jit
def tap_at(number: tl.tensor, layer: Layer) -> Tap:
    """The taps with these numbers."""
    position, columns = number // layer.channels, layer.kernel_columns
    return Tap(number % layer.channels, position // columns, position % columns)


@triton.jit
def load_patches(
    input: Images,
    pixel: Pixel,
    tap_number: tl.tensor,
    layer: Layer,
    is_wanted: tl.tensor = True,
    transposed: tl.constexpr = False,
) -> tl.tensor:
    """Read a tile of (pixels, taps), or its transpose."""
    row = pixel.row * layer.row_stride - layer.top
    column = pixel.column * layer.column_stride - layer.left
    channel, down, right = tap_at(tap_number, layer)
    tap = Tap(channel, down * layer.direction, right * layer.direction)
    is_wanted &= tap_number < layer.taps
    return load(input, Pixel(pixel.image, row, column), tap, is_wanted, transposed)
