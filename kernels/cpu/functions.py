"""Elementary functions of float32 and float64 vectors, accurate to a few rounding errors."""

import math

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.simd import (
    Vector,
    as_floats,
    as_integers,
    broadcast,
    float_format,
    maximum,
    minimum,
)

_LN2 = math.log(2)
# ln 2 in two parts. The first has so few bits that its multiples are exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = -2.1219444005469058277e-4

_MOST_TERMS = 16
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(_MOST_TERMS))
_ATANH_SERIES = tuple(1 / (2 * power + 1) for power in range(_MOST_TERMS))


@jit
def _series(coefficients: tuple[float, ...], x: Vector) -> Vector:
    """Sum a power series by Horner's rule. float32 needs only its first 7 terms."""
    terms = _MOST_TERMS if float_format(x).mantissa_bits > 23 else 7
    total = broadcast(coefficients[terms - 1], x)
    for power in unrolled(_MOST_TERMS - 2, -1, -1):
        if power < terms - 1:
            total = total * x + coefficients[power]
    return total


@jit
def exp(x: Vector) -> Vector:
    """e^x, saturating near the smallest and the largest normal number."""
    number = float_format(x)
    limit = (number.exponent_bias - 1) * _LN2
    x = minimum(limit, maximum(-limit, x))
    # x = n ln 2 + r. Adding `shifter` rounds n and leaves it, biased, in the lowest bits.
    shifter = 1.5 / number.eps + number.exponent_bias
    shifted = x * (1 / _LN2) + shifter
    n = shifted - shifter
    r = x - n * _LN2_HEAD - n * _LN2_TAIL
    return _series(_EXP_SERIES, r) * as_floats(as_integers(shifted) << number.mantissa_bits)


@jit
def softplus(x: Vector) -> Vector:
    """ln(1 + e^x), without overflow."""
    t = exp(-abs(x))
    s = t / (t + 2)  # ln(1 + t) = 2 atanh(s), and s <= 1/3
    return maximum(0, x) + 2 * s * _series(_ATANH_SERIES, s * s)


@jit
def magnitude(x: Vector) -> Vector:
    """Integers that are ordered like |x|, with Inf and then NaN above every finite number."""
    return as_integers(abs(x))
