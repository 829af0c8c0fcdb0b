"""The smooth steps of activations. Each follows a product, so its cost counts.

A core holds only so many waiting operations, and so a short chain matters as much as a short count.
"""

import math

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.functions import exp
from mlfast.kernels.cpu.simd import (
    Vector,
    as_floats,
    as_integers,
    float_format,
    maximum,
    minimum,
    where,
)

_LOG2_E = math.log2(math.e)
_SINGLE_BITS, _SINGLE_BIAS = 23, 127
# A minimax fit of (2^r - 1) / r from -1/2 to 1/2, which gives 2^r within 1e-7.
_POWER = 0.693146978, 0.240222421, 0.0555073374, 0.00967151266, 0.00132647269
# A minimax fit of ln(2 Φ(-x)) / x up to `_NORMAL_REACH`, weighted by its effect on x Φ(x).
_NORMAL_TAIL = tuple(
    _LOG2_E * coefficient
    for coefficient in (
        -0.797889804,
        -0.318249004,
        -0.0365655512,
        5.18304313e-3,
        -3.32341801e-4,
        -2.50804176e-5,
        4.48278438e-6,
    )
)
_NORMAL_REACH = 6.0
_DOUBLE_SHUT = -700.0


@jit
def _power_of_two(t: Vector) -> Vector:
    """In float32, for t from -127, which gives 0, to 128, which gives Inf."""
    # t = n + r. Adding `shifter` rounds n and leaves it, biased, in the lowest bits.
    shifter = 1.5 * 2**_SINGLE_BITS + _SINGLE_BIAS
    shifted, c = t + shifter, _POWER
    r = t - (shifted - shifter)
    square = r * r
    series = (1 + c[0] * r) + square * ((c[1] + c[2] * r) + square * (c[3] + c[4] * r))
    return series * as_floats(as_integers(shifted) << _SINGLE_BITS)


@jit
def sigmoid_divisor(x: Vector) -> Vector:
    """1 + e^-x, the reciprocal of the sigmoid. It reaches Inf, so a huge input over it gives 0."""
    if float_format(x).mantissa_bits > _SINGLE_BITS:
        return where(x < _DOUBLE_SHUT, math.inf, 1 + exp(-x))
    return 1 + _power_of_two(minimum(_SINGLE_BIAS + 1, maximum(-_SINGLE_BIAS, x * -_LOG2_E)))


@jit
def normal_cdf(x: Vector) -> Vector:
    """Φ(x) within 1e-7, for float32 only. Beyond 6 it is exactly 0 or 1."""
    d, square, c = abs(x), x * x, _NORMAL_TAIL
    high = (c[3] + c[4] * d) + square * (c[5] + c[6] * d)
    exponent = (c[0] * d - 1) + square * ((c[1] + c[2] * d) + square * high)
    tail = where(d > _NORMAL_REACH, 0, _power_of_two(exponent))
    return where(x < 0, tail, 1 - tail)
