"""Arithmetic on one line, with the lanes along it. Its length is padded to whole vectors."""

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.simd import broadcast, lanes, sum_lanes
from mlfast.kernels.cpu.view import View, vectors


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
