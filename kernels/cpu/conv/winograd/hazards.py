"""Finds the tiles on which Winograd's method would differ from a direct convolution.

Its rounding errors scale with a tile's largest input, and reach all of the tile's outputs.
A NaN or a no-data value of -9999 would so spoil outputs that never read it, and an output that
reads only zeros would be noise, which ReLU's gradient then treats as a signal.
"""

from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv.winograd.transforms import SPAN
from mlfast.kernels.cpu.functions import magnitude
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, float_format, max_lane, maximum, sum_lanes
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

UNSAFE = -1

# The largest safe ratio, as a power of two, of a tile's inputs to those of one of its outputs.
ACTIVATION_RANGE = 10  # leaves errors of about 1e-4 of that output's scale in float32
_ROUNDED_RANGE = 4  # about 1e-2 at worst, where the products have 16 bits
_ANY_RANGE = 2047  # for gradients, where small values beside large ones are normal and harmless
_LEAST_IMPORTANCE = 2.0**-24  # so that a value near overflow shows in any channel
_ABOVE_ALL = (1 << 63) - 1
_HEADROOM = 32  # powers of two below overflow, for the transforms' gain and the weights


def safe_range(problem: Problem, is_rounded: bool) -> int:
    """For the inputs of this problem."""
    if problem.is_gradient:
        return _ANY_RANGE
    return _ROUNDED_RANGE if is_rounded else ACTIVATION_RANGE


@jit
def _weigh_channels(_: int, taps: View, importance: View) -> None:
    weights, largest, poison = panels(taps)[:, :, :, 0], 0.0, broadcast(0, panels(taps))
    for channel in range(len(importance)):
        importance[channel] = 0
    for panel in range(len(weights)):
        for channel in range(weights.shape[2]):
            peak = broadcast(importance[channel], weights)
            for tap in range(weights.shape[1]):
                peak = maximum(peak, abs(weights[panel, tap, channel]))
                poison += 0 * weights[panel, tap, channel]
            importance[channel] = max_lane(peak)
            largest = importance[channel] if importance[channel] > largest else largest
    for channel in range(len(importance)):
        share = importance[channel] / largest
        importance[channel] = (
            share if share > _LEAST_IMPORTANCE else _LEAST_IMPORTANCE
        ) + sum_lanes(poison)


def channel_importance(taps: Tensor, length: int) -> Tensor:
    """Each input channel's largest weight, relative to the largest of all.

    A channel in large units has small weights, and must not hide an outlier in another. If a weight
    is not finite, all are NaN, which makes every tile unsafe.
    """
    importance = temporary(taps, length)
    launch(_weigh_channels, taps, importance, tasks=1, cost=taps.numel())
    return importance


@jit
def measure_pixels(window: View, importance: View, peaks: View) -> None:
    """`peaks[row, column]` = the `magnitude` of that pixel's weightiest channel."""
    pixels, factors = vectors(window), vectors(importance)
    for row in range(pixels.shape[0]):
        for column in range(pixels.shape[1]):
            peak = magnitude(broadcast(0, pixels))
            for group in range(pixels.shape[2]):
                peak = maximum(peak, magnitude(pixels[row, column, group] * factors[group]))
            peaks[row, column] = max_lane(peak)


@jit
def _extremes(peaks: View) -> tuple[int, int, int]:
    """The largest peak, the smallest that is not 0, and how many are 0."""
    largest, smallest, zeros = 0, _ABOVE_ALL, 0
    for row in range(peaks.shape[0]):
        for column in range(peaks.shape[1]):
            peak = peaks[row, column]
            largest, smallest = max(largest, peak), min(smallest, peak if peak else _ABOVE_ALL)
            zeros += peak == 0
    return largest, smallest, zeros


@jit
def _may_overflow(peak: int, like: View) -> bool:
    number = float_format(like)
    return peak >> number.mantissa_bits >= 2 * number.exponent_bias - _HEADROOM


@jit
def is_unsafe_run(
    window: View, peaks: View, kernel: int, stride: int, outputs: int, safe_range: int
) -> bool:
    """For a tile of a signal, which reads all of `peaks`. An output of zeros is unsafe too."""
    largest = _extremes(peaks)[0]
    for output in range(outputs if largest > 0 else 0):
        peak = _extremes(peaks[:, output * stride : output * stride + kernel])[0]
        if peak == 0 or (largest - peak) >> float_format(window).mantissa_bits >= safe_range:
            return True
    return _may_overflow(largest, window)


@jit
def inspect_tile(
    window: View, peaks: View, tile: int, rows: int, columns: int, safe_range: int
) -> int:
    """Return `UNSAFE`, or else bits `tile * row + column` for the outputs that read only zeros.

    Only the first `rows` x `columns` outputs exist.
    """
    number, kernel = float_format(window), SPAN - tile + 1
    largest, smallest, zero_pixels = _extremes(peaks[:, :SPAN])
    if _may_overflow(largest, window):
        return UNSAFE
    if largest == 0:
        return (1 << tile * tile) - 1
    if (largest - smallest) >> number.mantissa_bits < safe_range and zero_pixels < kernel * kernel:
        return 0

    zero_outputs = 0
    for row in range(rows):
        for column in range(min(tile, columns)):
            peak = _extremes(peaks[row : row + kernel, column : column + kernel])[0]
            if peak == 0:
                zero_outputs |= 1 << (tile * row + column)
            elif (largest - peak) >> number.mantissa_bits >= safe_range:
                return UNSAFE
    return zero_outputs
