"""A few eigenpairs of one tridiagonal matrix, in float64 and with a pair in each lane.

Bisection finds the values, and a twisted factorisation each one's vector. `couplings[i]` joins rows
i - 1 and i, and the first and the last of them are 0.
"""

import math
from typing import NamedTuple

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.eigh.lines import add_multiple, dot, scale
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.simd import Vector, broadcast, convert, float_format, lane_numbers, where
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.view import View, vectors

_LANES = 2 * lane_count(torch.float64)  # two registers hide each other's latency
_HALVINGS = 55
_SMALLEST_PIVOT = 1e-100  # beside entries near 1
_SMALLEST_SQUARE = 1e-34  # of a coupling, so that no two minors in a row are 0
_UNSCALED_ROWS = 8  # over which the minors shrink by at most that square for each
_KEPT_SQUARE = 0.99  # of a length: a vector that loses more to the others belongs to a cluster


class Tridiagonal(NamedTuple):
    """A matrix, and room for its pairs."""

    diagonal: View
    couplings: View
    values: View  # (padded k,), descending
    rows: View  # (k, padded n)
    pivots: View  # (2, n, lanes): from the top and from the bottom


def tridiagonal_scratch(n: int, k: int) -> Tridiagonal:
    """For `largest_pairs`."""
    shapes = (n,), (n + 1,), (round_up(k, _LANES),), (k, round_up(n, _LANES)), (2, n, _LANES)
    return Tridiagonal(*(Scratch(torch.float64, shape) for shape in shapes))


@jit
def _next_pivot(entry: Vector, coupling: float, pivot: Vector) -> Vector:
    pivot = entry - coupling * coupling / pivot
    return where(abs(pivot) < _SMALLEST_PIVOT, broadcast(-_SMALLEST_PIVOT, pivot), pivot)


@jit
def _count_below(diagonal: View, couplings: View, points: Vector) -> Vector:
    """Sturm's count: the changes of sign among the leading minors, which take no division."""
    one, count = broadcast(1, points), broadcast(0, points)
    minor, previous, was_negative = one, count, one < 0
    for first in range(0, len(diagonal), _UNSCALED_ROWS):
        for i in range(first, min(first + _UNSCALED_ROWS, len(diagonal))):
            square = couplings[i] * couplings[i] + _SMALLEST_SQUARE
            minor, previous = (diagonal[i] - points) * minor - square * previous, minor
            count += where((minor < 0) ^ was_negative, one, 0)
            was_negative = minor < 0
        factor = 1 / (abs(minor) + abs(previous))
        minor, previous = minor * factor, previous * factor
    return count


@jit
def _bisect(diagonal: View, couplings: View, ranks: Vector) -> Vector:
    """The eigenvalues that have this many others below them."""
    bound = 0.0
    for i in range(len(diagonal)):
        reach = abs(diagonal[i]) + abs(couplings[i]) + abs(couplings[i + 1])
        bound = reach if reach > bound else bound
    low, high = broadcast(-bound, ranks), broadcast(bound, ranks)
    for _ in range(_HALVINGS):
        middle = (low + high) * 0.5
        is_lower = _count_below(diagonal, couplings, middle) > ranks
        low, high = where(is_lower, low, middle), where(is_lower, middle, high)
    return (low + high) * 0.5


@jit
def _find_vectors(diagonal: View, couplings: View, values: Vector, down: View, up: View) -> None:
    """Leave them in `down`, each with a 1 in the row where the two factorisations meet best."""
    n, zero, one = len(diagonal), broadcast(0, values), broadcast(1, values)
    pivot = one
    for i in range(n):
        down[i] = pivot = _next_pivot(diagonal[i] - values, couplings[i], pivot)
    pivot, twist, least = one, zero, broadcast(math.inf, values)
    for i in range(n - 1, -1, -1):
        up[i] = pivot = _next_pivot(diagonal[i] - values, couplings[i + 1], pivot)
        residual = abs(down[i] + pivot - (diagonal[i] - values))
        is_better = residual < least
        twist, least = where(is_better, one * i, twist), where(is_better, residual, least)
    entry = zero
    for i in range(n - 1, -1, -1):
        down[i] = entry = where(twist == i, one, -couplings[i + 1] * entry / down[i])
    for i in range(n):
        down[i] = entry = where(twist < i, -couplings[i] * entry / up[i], down[i])


@jit
def largest_pairs(matrix: Tridiagonal, eps: float) -> bool:
    """Fill its values, and its rows to within `eps`. False if some are too close to tell apart."""
    (diagonal, couplings, values, rows, pivots), is_sound = matrix, True
    n, room = len(diagonal), vectors(pivots, _LANES)[:, :, 0]
    for first in range(0, len(rows), _LANES):
        ranks = (n - 1 - first) - convert(lane_numbers(_LANES), values)
        vectors(values[first:], _LANES)[0] = found = _bisect(diagonal, couplings, ranks)
        _find_vectors(diagonal, couplings, found, room[0], room[1])
        for index in range(first, min(first + _LANES, len(rows))):
            row = rows[index]
            for i in range(n):
                row[i] = pivots[0, i, index - first]
            before = dot(row, row, n)
            for other in range(index):  # rounding mixes the vectors of close values
                if (values[other] - values[index]) * eps < n * float_format(values).eps:
                    add_multiple(row, -dot(row, rows[other], n), rows[other], n)
            square = dot(row, row, n)
            is_sound &= square > _KEPT_SQUARE * before
            scale(row, 1 / math.sqrt(square), n)
    return is_sound
