"""Loads a group of matrices into lanes, solves them, and stores them sorted and signed."""

import math

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.eigh.qr import diagonalize
from mlfast.kernels.cpu.eigh.tridiagonal import tridiagonalize
from mlfast.kernels.cpu.functions import magnitude
from mlfast.kernels.cpu.memory import ceil_div, with_huge_pages
from mlfast.kernels.cpu.simd import (
    Vector,
    as_floats,
    broadcast,
    float_format,
    lanes,
    maximum,
    minimum,
    where,
)
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.eigh_sign import TIE_IN_EPS

_REGISTERS = 2  # a rotation is one long chain of dependent operations: run two side by side


@jit
def _normalize(a: View) -> tuple[Vector, Vector]:
    """Scale each lower triangle to near 1 by a power of two, and zero the non-finite ones.

    Returns the factor that undoes the scaling, and the mask of finite matrices.
    """
    number = float_format(a)
    peak = magnitude(a[0, 0])
    for i in range(len(a)):
        for j in range(i + 1):
            peak = maximum(peak, magnitude(a[i, j]))
    exponent = peak >> number.mantissa_bits
    is_finite = exponent <= 2 * number.exponent_bias
    exponent = maximum(1, minimum(exponent, 2 * number.exponent_bias - 1))  # both factors normal
    scale = as_floats((2 * number.exponent_bias - exponent) << number.mantissa_bits)
    for i in range(len(a)):
        for j in range(i + 1):
            a[i, j] = where(is_finite, a[i, j] * scale, 0)
    return as_floats(exponent << number.mantissa_bits), is_finite


@jit
def _rank(values: View, index: int) -> Vector:
    """The position of `values[index]` after a stable sort."""
    rank, value = broadcast(0, values), values[index]
    for other in range(len(values)):
        rank += where(
            values[other] <= value if other < index else values[other] < value,
            broadcast(1, rank),
            0,
        )
    return rank


@jit
def _sign(vector: View) -> Vector:
    """The sign of the first entry that has the largest magnitude, or ties with it."""
    peak = broadcast(0, vector)
    for j in range(len(vector)):
        peak = maximum(peak, abs(vector[j]))
    tied = peak * (1 - TIE_IN_EPS * float_format(peak).eps)
    leader = peak
    for j in range(len(vector) - 1, -1, -1):
        leader = where(abs(vector[j]) >= tied, vector[j], leader)
    return where(leader < 0, broadcast(-1, leader), 1)


@jit
def _solve_group(
    group: int, matrices: View, values: View, bases: View, square: View, rows: View
) -> None:
    width, n = lanes(square, _REGISTERS), len(square)
    first = group * width
    members = matrices[first : first + width]
    for i in range(n):
        copy(members[:, i, : i + 1].T, square[i])
        if len(members) < width:
            clear(square[i, :, len(members) :])

    a, work = vectors(square, width)[:, :, 0], vectors(rows, width)[:, :, 0]
    diagonal, coupling = work[0], work[1]
    scale, is_finite = _normalize(a)
    tridiagonalize(a, diagonal, coupling, work[2], work[3])
    is_solved = is_finite & diagonalize(diagonal, coupling, a)

    for i in range(n):
        sign = where(is_solved, _sign(a[i]), math.nan)
        for j in range(n):
            a[i, j] *= sign
        work[2, i] = _rank(diagonal, i)
        work[3, i] = where(is_solved, diagonal[i] * scale, math.nan)
    for lane in range(len(members)):
        for i in range(n):
            position = int(rows[2, i, lane])
            values[first + lane, position] = rows[3, i, lane]
            for j in range(n):
                bases[first + lane, position, j] = square[i, j, lane]


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the lower triangles of (batch, n, n). Returns ascending values and vectors in rows.

    A matrix that is not finite, or that does not converge, gets NaN.
    """
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    width = _REGISTERS * lane_count(dtype)
    values = with_huge_pages(matrices.new_empty(batch, n))
    bases = with_huge_pages(matrices.new_empty(batch, n, n))
    launch(
        _solve_group,
        matrices,
        values,
        bases,
        Scratch(dtype, (n, n, width)),
        Scratch(dtype, (4, n, width)),
        tasks=ceil_div(batch, width),
        cost=width * n * n * (10 * n + 50),
    )
    return values, bases
