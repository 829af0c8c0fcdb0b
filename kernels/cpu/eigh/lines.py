"""Arithmetic on one line, with the lanes along it. Its length is padded to whole vectors."""

import math

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import broadcast, float_format, lanes, sum_lanes
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.eigh_sign import TIE_IN_EPS


@jit
def dot(x: View, y: View, length: int) -> float:
    """The inner product."""
    total = broadcast(0, vectors(x))
    for group in range(ceil_div(length, lanes(x))):
        total += vectors(x)[group] * vectors(y)[group]
    return sum_lanes(total)


@jit
def add_multiple(target: View, factor: float, x: View, length: int) -> None:
    """`target += factor * x`."""
    for group in range(ceil_div(length, lanes(x))):
        vectors(target)[group] += factor * vectors(x)[group]


@jit
def scale(x: View, factor: float, length: int) -> None:
    """`x *= factor`."""
    for group in range(ceil_div(length, lanes(x))):
        vectors(x)[group] *= factor


@jit
def leading_sign(row: View) -> float:
    """That of the largest entry, or of the first among equals. This line needs no padding."""
    peak = abs(row[0])
    for j in range(len(row)):
        peak = abs(row[j]) if abs(row[j]) > peak else peak
    for j in range(len(row)):
        if abs(row[j]) >= peak * (1 - TIE_IN_EPS * float_format(row).eps):
            return -1.0 if row[j] < 0 else 1.0
    return math.nan
