"""Elementary functions of float32 and float64 vectors, accurate to a few rounding errors."""

import math

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.simd import (
    Vector,
    as_floats,
    as_integers,
    broadcast,
    convert,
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
_COS_SERIES = tuple((-1) ** power / math.factorial(2 * power) for power in range(_MOST_TERMS))
_SIN_SERIES = tuple((-1) ** power / math.factorial(2 * power + 1) for power in range(_MOST_TERMS))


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
def _log1p(t: Vector) -> Vector:
    """ln(1 + t) for t from -1/2 to 1, as 2 atanh(t / (t + 2))."""
    s = t / (t + 2)
    return 2 * s * _series(_ATANH_SERIES, s * s)


@jit
def log(x: Vector) -> Vector:
    """ln x, for positive normal x."""
    number = float_format(x)
    # x = 2^n m with m from 2/3 to 4/3, so that nothing cancels near x = 1.
    n = (as_integers(1.5 * x) >> number.mantissa_bits) - number.exponent_bias
    m = as_floats(as_integers(x) - (n << number.mantissa_bits))
    return convert(n, x) * _LN2 + _log1p(m - 1)


@jit
def cos_sin(x: Vector) -> tuple[Vector, Vector]:
    """The cosine and the sine, for x from -π to π."""
    half = 0.5 * x
    cosine, sine = _series(_COS_SERIES, half * half), half * _series(_SIN_SERIES, half * half)
    return 1 - 2 * sine * sine, 2 * sine * cosine


@jit
def sigmoid(x: Vector) -> Vector:
    """1 / (1 + e^-x)."""
    return 1 / (1 + exp(-x))


@jit
def softplus(x: Vector) -> Vector:
    """ln(1 + e^x), without overflow."""
    return maximum(0, x) + _log1p(exp(-abs(x)))


@jit
def magnitude(x: Vector) -> Vector:
    """Integers that are ordered like |x|, with Inf and then NaN above every finite number."""
    return as_integers(abs(x))
