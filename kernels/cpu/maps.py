"""Passes over images that treat each pixel by itself. Images are (image, row, column, channel)."""

import numpy as np
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.epilogue import Finish, absent, finish_pixels
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import concatenate, convert, lane_numbers, lanes, permute
from mlfast.kernels.cpu.stages import Rows, Stage, launch_stage
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided, vectors

_RUN_VALUES = 4096  # in one task: a few of each operand's lines for every channel stay in L1
_FEWEST_PIXELS = 8
_SQUARE_PIXELS = 64  # for a transposing copy, which moves whole lines only from 16 up


def has_dense_channels(images: Tensor) -> bool:
    """Whether each pixel's channels lie side by side."""
    return images.stride(3) == 1 or images.shape[3] == 1


def as_long_rows(*operands: Tensor, joins_images: bool = True) -> list[Tensor]:
    """View operands of one shape with rows as long as their strides allow. Some may be empty."""
    present = [operand for operand in operands if operand.numel() > 0]
    images, rows, columns, _ = present[0].shape
    step = 1 if columns == 1 else 2
    if rows > 1 and any(t.stride(1) != columns * t.stride(step) for t in present):
        return list(operands)
    pixels = rows * columns
    if joins_images and all(images == 1 or t.stride(0) == pixels * t.stride(step) for t in present):
        images, pixels = 1, images * pixels
    return [
        t.as_strided((images, 1, pixels, t.shape[3]), (t.stride(0), 0, t.stride(step), t.stride(3)))
        if t.numel() > 0
        else t
        for t in operands
    ]


@jit
def locate_run(task: int, images: View, length: int) -> tuple[int, int, int]:
    """The image, row and first column of a task that takes `length` pixels of one row."""
    across = ceil_div(images.shape[2], length)
    line = task // across
    return line // images.shape[1], line % images.shape[1], task % across * length


def count_runs(images: Tensor, length: int) -> int:
    """How many tasks `locate_run` numbers."""
    return images.shape[0] * images.shape[1] * ceil_div(images.shape[2], length)


def run_length(images: Tensor) -> int:
    """A good number of pixels for one task of a light pass."""
    return max(_RUN_VALUES // images.shape[3], _FEWEST_PIXELS)


@jit
def _copy_run(task: int, source: View, out: View, length: int) -> None:
    image, row, left = locate_run(task, out, length)
    copy(source[image, row, left : left + length], out[image, row, left:])


@jit
def _interleave_run(task: int, source: View, out: View, length: int) -> None:
    """`_copy_run` of both rows, whose channels alternate in `out`."""
    image, _, left = locate_run(task, out[:, :1], length)
    width, last = lanes(out), out.shape[3] - lanes(out)
    numbers = convert(lane_numbers(lanes(out, 2)), np.int32)
    order = (numbers >> 1) + (numbers & 1) * width
    for pixel in range(left, min(left + length, out.shape[2])):
        for start in range(0, out.shape[3], width):
            first = min(start, last)  # the last vector overlaps the one before it
            rows = vectors(source[image, :, pixel, first:])
            both = strided(out[image, 0, pixel, first:], (2 * width,), (1,))
            vectors(both, lanes(out, 2))[0] = permute(concatenate(rows[0, 0], rows[1, 0]), order)


def _alternates(source: Tensor, out: Tensor) -> bool:
    """Whether two rows are dealt into one, as a shuffle of channels does with their halves."""
    is_long = out.shape[3] >= lane_count(out.dtype) and source.stride(3) == 1
    is_dealt = out.shape[1] == 2 and out.stride()[1::2] == (1, 2)
    return is_long and is_dealt and source.dtype == out.dtype and out.is_floating_point()


def copy_images(source: Tensor, out: Tensor) -> None:
    """`out.copy_(source)`, between any layouts."""
    if _alternates(source, out):
        length = run_length(out)
        tasks, cost = count_runs(out[:, :1], length), 8 * min(length, out.shape[2]) * out.shape[3]
        launch(_interleave_run, source, out, length, tasks=tasks, cost=cost)
        return
    source, out = as_long_rows(source, out)
    length = max(run_length(out), _SQUARE_PIXELS)
    cost = 8 * min(length, out.shape[2]) * out.shape[3]
    launch(_copy_run, source, out, length, tasks=count_runs(out, length), cost=cost)


def with_dense_channels(images: Tensor) -> Tensor:
    """`images`, or a channels-last copy if its channels are apart."""
    if has_dense_channels(images):
        return images
    dense = temporary(images, *images.shape)
    copy_images(images, dense)
    return dense


@jit
def _map_run(
    task: int, source: View, residual: View, gates: View, finish: Finish, out: View, length: int
) -> None:
    image, row, left = locate_run(task, out, length)
    target = out[image, row, left : left + length]
    others = residual[image, row, left:] if len(residual) > 0 else target[:0]
    if len(gates) > 0:
        finish = Finish(gates[image], finish.bias, finish.activation, finish.merge)
    finish_pixels(source[image, row, left:], others, finish, target)


def map_pixels(
    source: Tensor, residual: Tensor, finish: Finish, out: Tensor, gates: Tensor | None = None
) -> None:
    """`finish_pixels` of whole images. `gates`, (images, channels), replace the scale."""

    def launch_rows(source: Tensor, other: Tensor, out: Tensor, _: int) -> None:
        factors, added = absent(out.dtype, 2), other
        if gates is not None:
            factors, added = (other[:, 0, 0], residual) if len(residual) == 0 else (gates, other)
        source, added, out = as_long_rows(source, added, out, joins_images=gates is None)
        length = run_length(out)
        tasks, cost = count_runs(out, length), 8 * min(length, out.shape[2]) * out.shape[3]
        launch(_map_run, source, added, factors, finish, out, length, tasks=tasks, cost=cost)

    other = gates[:, None, None] if gates is not None and len(residual) == 0 else residual
    launch_stage(Stage(launch_rows, source, other, out, Rows()))
