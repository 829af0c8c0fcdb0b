"""Finds the tiles on which Winograd's method would differ from a direct convolution.

Its rounding errors scale with a tile's largest input, and reach all of the tile's outputs.
A NaN or a no-data value of -9999 would so spoil outputs that never read it, and an output that
reads only zeros would be noise, which ReLU's gradient then treats as a signal.
"""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv.strips import TILE
from mlfast.kernels.cpu.conv.winograd import KERNEL
from mlfast.kernels.cpu.functions import magnitude
from mlfast.kernels.cpu.simd import broadcast, float_format, max_lane, maximum
from mlfast.kernels.cpu.view import View, vectors

UNSAFE = -1

# The largest safe ratio, as a power of two, of a tile's inputs to those of one of its outputs.
ACTIVATION_RANGE = 10  # leaves errors of about 1e-4 of that output's scale in float32
ANY_RANGE = 2047  # for gradients, where small values beside large ones are normal and harmless
NO_RANGE = -ANY_RANGE  # makes every tile unsafe
_HEADROOM = 32  # powers of two below overflow, for the transforms' gain and the weights


@jit
def measure_pixels(window: View, peaks: View) -> None:
    """`peaks[row, column]` = the `magnitude` of that pixel's largest channel."""
    pixels = vectors(window)
    for row in range(pixels.shape[0]):
        for column in range(pixels.shape[1]):
            peak = magnitude(broadcast(0, pixels))
            for group in range(pixels.shape[2]):
                peak = maximum(peak, magnitude(pixels[row, column, group]))
            peaks[row, column] = max_lane(peak)


@jit
def inspect_tile(window: View, peaks: View, rows: int, columns: int, safe_range: int) -> int:
    """Return `UNSAFE`, or else bits 4 * row + column for the outputs that read only zeros."""
    number = float_format(window)
    largest, zeros = 0, 0
    smallest = overflow = (2 * number.exponent_bias - _HEADROOM) << number.mantissa_bits
    for row in range(TILE):
        for column in range(TILE):
            peak = 0
            for i in range(KERNEL):
                for j in range(KERNEL):
                    peak = max(peak, peaks[row + i, column + j])
            largest = max(largest, peak)
            if row < rows and column < columns:
                if peak == 0:
                    zeros |= 1 << (TILE * row + column)
                else:
                    smallest = min(smallest, peak)
    is_safe = largest < overflow and (largest - smallest) >> number.mantissa_bits < safe_range
    return zeros if is_safe else UNSAFE
