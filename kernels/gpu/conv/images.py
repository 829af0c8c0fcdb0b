"""Reads and writes tiles of an (image, channel, row, column) tensor of any strides.

A tile is named by pixels and taps, whose coordinates broadcast to (pixels, taps). Outside the
tensor, reads give 0 and writes do nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# Triton uses 16-byte accesses only where it knows sizes and strides to be multiples of this.
ALIGNED_CHANNELS = 16
_FLAGS = tl.constexpr(False), tl.constexpr(True)  # made once: Triton is slow to compare new ones


class Images(NamedTuple):
    """A tensor as a kernel's argument."""

    data: tl.tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # If so, tiles are accessed transposed: Triton gives consecutive threads the last axis.
    is_planar: tl.constexpr


class Pixel(NamedTuple):
    """All coordinates but the channel."""

    image: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Tap(NamedTuple):
    """A channel, at some distance from a pixel."""

    channel: tl.tensor
    down: tl.tensor = 0
    right: tl.tensor = 0


def as_images(tensor: Tensor) -> Images:
    """Describe a tensor of four axes."""
    shape = tuple(tensor.shape)
    # An axis of one element has an arbitrary stride, which would hide the alignment of the rest.
    strides = tuple(step * (size > 1) for size, step in zip(shape, tensor.stride(), strict=True))
    return Images(tensor, shape, strides, _FLAGS[strides[1] != 1])


@triton.jit
def pixel_at(number: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> Pixel:
    """Pixels that are numbered by image, row and column."""
    return Pixel(number // columns // rows, number // columns % rows, number % columns)


@triton.jit
def _offset(images: Images, place: tl.tuple) -> tl.tensor:
    offset = 0
    for axis in tl.static_range(4):
        offset += tl.cast(place[axis], tl.int64) * images.strides[axis]
    return offset


@triton.jit
def _locate(
    images: Images, pixel: Pixel, tap: Tap, is_wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    # A loop changes the pixels or the taps, so one of these two terms is computed outside it.
    pointers = images.data + _offset(images, (pixel.image, 0, pixel.row, pixel.column))
    pointers += _offset(images, (0, tap.channel, tap.down, tap.right))
    place = pixel.image, tap.channel, pixel.row + tap.down, pixel.column + tap.right
    is_inside = is_wanted
    for axis in tl.static_range(4):  # negative coordinates wrap around to large ones
        is_inside &= tl.cast(place[axis], tl.uint32) < images.shape[axis]
    return pointers, is_inside != 0  # the interpreter may hold it as an integer


@triton.jit
def load(
    images: Images,
    pixel: Pixel,
    tap: Tap,
    is_wanted: tl.tensor = True,
    transposed: tl.constexpr = False,
) -> tl.tensor:
    """Read a tile, or its transpose."""
    pointers, is_inside = _locate(images, pixel, tap, is_wanted)
    if transposed:
        values = tl.load(pointers.T, is_inside.T, other=0.0)
    elif images.is_planar:
        values = tl.load(pointers.T, is_inside.T, other=0.0).T
    else:
        values = tl.load(pointers, is_inside, other=0.0)
    return values


@triton.jit
def store(images: Images, pixel: Pixel, tap: Tap, values: tl.tensor) -> None:
    """Write a tile, rounded to the tensor's dtype."""
    pointers, is_inside = _locate(images, pixel, tap, True)
    values = values.to(images.data.dtype.element_ty)
    if images.is_planar:
        tl.store(pointers.T, values.T, is_inside.T)
    else:
        tl.store(pointers, values, is_inside)
