"""Loads a group of matrices into lanes, solves them, and stores them sorted and signed."""

import math

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy, prefetch_share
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
from mlfast.kernels.cpu.view import View, strided, vectors
from mlfast.kernels.eigh_sign import TIE_IN_EPS

_REGISTERS = 2  # a rotation is one long chain of dependent operations: run two side by side
_LARGEST_SORTED_IN_LANES = 6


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
def _sort_in_lanes(values: View, basis: View) -> None:
    """A stable sort by exchanges, which moves n³ entries where sorting on the way out moves n²."""
    for end in range(len(values) - 1, 0, -1):
        for i in range(end):
            swaps = values[i + 1] < values[i]
            values[i], values[i + 1] = _exchanged(swaps, values[i], values[i + 1])
            for j in range(basis.shape[1]):
                basis[i, j], basis[i + 1, j] = _exchanged(swaps, basis[i, j], basis[i + 1, j])


@jit
def _exchanged(swaps: Vector, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    return where(swaps, b, a), where(swaps, a, b)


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
    entries = strided(square, (n * n, width), (width, 1))
    if members.strides[1] == n * members.strides[2]:
        copy(
            strided(members, (n * n, len(members)), (members.strides[2], members.strides[0])),
            entries,
        )
    else:
        for i in range(n):
            copy(members[:, i, : i + 1].T, square[i])
    clear(entries[:, len(members) :])

    if n <= _LARGEST_SORTED_IN_LANES:  # too little work to hide the wait for memory otherwise
        prefetch_share(strided(bases[first:], (1, width * n * n), (0, 1)), 0, 1)
        prefetch_share(strided(values[first:], (1, width * n), (0, 1)), 0, 1)

    a, work = vectors(square, width)[:, :, 0], vectors(rows, width)[:, :, 0]
    diagonal, coupling = work[0], work[1]
    scale, is_finite = _normalize(a)
    columns = bases.shape[2]  # 0 if only the values are wanted
    tridiagonalize(a, diagonal, coupling, work[2], work[3], columns > 0)
    basis = a[:, :columns]
    is_solved = is_finite & diagonalize(diagonal, coupling, basis)

    for i in range(n):
        sign = where(is_solved, _sign(basis[i]), math.nan)
        for j in range(columns):
            basis[i, j] *= sign
        diagonal[i] = where(is_solved, diagonal[i] * scale, math.nan)
    if n <= _LARGEST_SORTED_IN_LANES:
        _sort_in_lanes(diagonal, basis)
        copy(rows[0, :, : len(members)].T, values[first:])
        solved = entries[: n * columns, : len(members)].T
        copy(solved, strided(bases[first:], solved.shape, (n * columns, 1)))
        return
    for i in range(n):
        work[2, i] = where(is_solved, _rank(diagonal, i), i)
    for lane in range(len(members)):
        for i in range(n):
            position = int(rows[2, i, lane])
            values[first + lane, position] = rows[0, i, lane]
            for j in range(columns):
                bases[first + lane, position, j] = square[i, j, lane]


def _solve(matrices: Tensor, values: Tensor, bases: Tensor) -> None:
    (batch, n, _), dtype = matrices.shape, matrices.dtype
    width = _REGISTERS * lane_count(dtype)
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


def eigh(matrices: Tensor, wants_vectors: bool = True) -> tuple[Tensor, Tensor]:
    """Solve the lower triangles of (batch, n, n). Returns ascending values and vectors in rows.

    A matrix that is not finite, or that does not converge, gets NaN.
    """
    batch, n, _ = matrices.shape
    values = with_huge_pages(matrices.new_empty(batch, n))
    bases = with_huge_pages(matrices.new_empty(batch, n, n if wants_vectors else 0))
    _solve(matrices, values, bases)
    return values, bases
