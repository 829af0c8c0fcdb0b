"""LayerNorm over each pixel's channels, and the folding of fixed norms into a scale and a bias."""

import math
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.epilogue import Finish, absent, make_finish, scale_and_bias
from mlfast.kernels.cpu.maps import as_long_rows, count_runs, locate_run, run_length
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, lane_numbers, lanes, sum_lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, load_part, local, store_part, vectors
from mlfast.kernels.epilogue import Epilogue

_PIXELS_AT_ONCE = 8  # whose sums do not wait for each other


class Affine(NamedTuple):
    """`(x - centre) / sqrt(variance + eps) / divisor * factor + shift`. Any line may be empty."""

    centre: View
    variance: View
    divisor: View
    factor: View
    shift: View
    eps: float


@jit
def _entry(line: View, index: int, default: float) -> float:
    return float(line[index]) if len(line) > 0 else default


@jit
def _compose(_: int, scale: View, bias: View, then: Affine, out: View) -> None:
    for index in range(out.shape[1]):
        gain = _entry(then.factor, index, 1.0) / _entry(then.divisor, index, 1.0)
        if len(then.variance) > 0:
            gain /= math.sqrt(then.variance[index] + then.eps)
        offset = _entry(bias, index, 0.0) - _entry(then.centre, index, 0.0)
        out[0, index] = _entry(scale, index, 1.0) * gain
        # 0 stays 0 under an infinite gain, as there is then nothing to scale.
        out[1, index] = (offset * gain if offset != 0 else 0.0) + _entry(then.shift, index, 0.0)


def compose(scale: Tensor | None, bias: Tensor | None, then: Affine, channels: int) -> Tensor:
    """The scale and the bias, as two rows, of `x * scale + bias` and then an affine map."""
    none = absent(then.shift.dtype, 1)
    out, lines = temporary(none, 2, channels), (none if x is None else x for x in (scale, bias))
    launch(_compose, *lines, then, out, tasks=1, cost=32 * channels)
    return out


@jit
def _moments(pixel: View, eps: float) -> tuple[float, float]:
    """The mean, and the inverse of the standard deviation. Two passes lose no digits."""
    width, total = lanes(pixel), broadcast(0, vectors(pixel))
    for first in range(0, len(pixel), width):
        total += load_part(pixel[first:], width)
    mean, squares = sum_lanes(total) / len(pixel), broadcast(0, total)
    for first in range(0, len(pixel), width):
        deviation = load_part(pixel[first:], width) - mean
        if first + width > len(pixel):
            deviation = where(lane_numbers(width) < len(pixel) - first, deviation, 0)
        squares += deviation * deviation
    return mean, 1 / math.sqrt(sum_lanes(squares) / len(pixel) + eps)


@jit
def _normalise_run(
    task: int, images: View, finish: Finish, eps: float, out: View, length: int
) -> None:
    image, row, start = locate_run(task, out, length)
    width, moments = lanes(out), local(out, _PIXELS_AT_ONCE, 2)
    for left in range(start, min(start + length, out.shape[2]), _PIXELS_AT_ONCE):
        source = images[image, row, left : min(left + _PIXELS_AT_ONCE, start + length)]
        for pixel in range(len(source)):
            moments[pixel, 0], moments[pixel, 1] = _moments(source[pixel], eps)
        for first in range(0, out.shape[3], width):
            scale, bias = scale_and_bias(finish, first, broadcast(0, vectors(out)))
            for pixel in range(len(source)):
                centred = load_part(source[pixel, first:], width) - moments[pixel, 0]
                value = centred * moments[pixel, 1] * scale + bias
                store_part(out[image, row, left + pixel, first:], value)


def layer_norm(
    images: Tensor, scale: Tensor | None, bias: Tensor | None, eps: float, out: Tensor
) -> None:
    """Fill `out`. Both have dense channels."""
    images, out = as_long_rows(images, out)
    finish, length = make_finish(out.dtype, Epilogue(), scale, bias), run_length(out)
    tasks, cost = count_runs(out, length), 16 * min(length, out.shape[2]) * out.shape[3]
    launch(_normalise_run, images, finish, eps, out, length, tasks=tasks, cost=cost)
