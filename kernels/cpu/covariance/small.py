"""Covariances of a few rows and fewer columns, such as a point's neighbours: a problem per lane."""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy, copy_stack, prefetch_share
from mlfast.kernels.cpu.covariance.problems import Data
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, broadcast, lanes, sqrt, where
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided, vectors

_REGISTERS = 4  # each sum is one chain of dependent additions: run four side by side
_FEWEST_PROBLEMS = 8  # a group of lanes costs the same however few are filled


class _Work(NamedTuple):
    x: View  # (n, d, lanes)
    weights: View  # (n + 1, lanes); the last row holds the divisors
    means: View  # (d, lanes)
    matrices: View  # (d * d, lanes)


def is_small(batch: int, n: int, d: int) -> bool:
    """Whether a problem would leave most of a panel empty, and a group of them fits in cache."""
    return d <= 12 and n * d <= 1536 and batch >= _FEWEST_PROBLEMS


@jit
def centre_column(column: View, weights: View, is_weighted: bool, origin: Vector) -> Vector:
    """Centre a column, multiply it by the weights' roots, and return its mean minus `origin`."""
    total, weight = broadcast(0, column), broadcast(0 if is_weighted else len(column), column)
    for row in range(len(column)):
        if is_weighted:  # a row of weight 0 may hold NaN
            column[row] = where(weights[row] == 0, 0, column[row] - origin)
            total += weights[row] * column[row]
            weight += weights[row]
        else:
            column[row] -= origin
            total += column[row]
    mean = total / weight
    for row in range(len(column)):
        column[row] = (
            (column[row] - mean) * sqrt(weights[row]) if is_weighted else column[row] - mean
        )
    return mean


@jit
def _small_group(group: int, data: Data, means: View, matrices: View, work: _Work) -> None:
    width, (_, n, d) = lanes(work.x, _REGISTERS), data.x.shape
    first, end = group * width, (group + 1) * width
    members, is_weighted = data.x[first:end], len(data.weights) > 0
    if members.strides[1] == d * members.strides[2]:
        flat = strided(members, (n * d, len(members)), (members.strides[2], members.strides[0]))
        copy(flat, strided(work.x, (n * d, width), (width, 1)))
    else:
        copy_stack(members.T, strided(work.x, (d, n, width), (width, d * width, 1)))
    copy(data.origin[first:end].T, work.means)
    copy(
        strided(data.divisors[first:], (1, len(members)), (0, data.divisors.strides[0])),
        work.weights[n:],
    )
    if is_weighted:
        copy(data.weights[first:end].T, work.weights)

    x, weights = vectors(work.x, width)[:, :, 0], vectors(work.weights, width)[:, 0]
    centres, entries = vectors(work.means, width)[:, 0], vectors(work.matrices, width)[:, 0]
    upcoming = strided(
        data.x[end:], (len(data.x[end : end + width]), n * d), (data.x.strides[0], 1)
    )
    factor = 1 / weights[n]
    for i in range(d):
        prefetch_share(upcoming, i, d)
        if is_weighted:  # two calls, so that the test is folded out of the loops
            centres[i] = centre_column(x[:, i], weights, True, centres[i])
        else:
            centres[i] = centre_column(x[:, i], weights, False, centres[i])
        for j in range(i + 1):
            total = broadcast(0, x)
            for row in range(n):
                total += x[row, i] * x[row, j]
            entries[i * d + j] = entries[j * d + i] = total * factor
    copy(work.means[:, : len(members)].T, means[first:])
    copy(work.matrices[:, : len(members)].T, matrices[first:])


def small_moments(data: Data) -> tuple[Tensor, Tensor]:
    """`moments`, for problems that are `is_small`."""
    (batch, n, d), dtype = data.x.shape, data.x.dtype
    width = _REGISTERS * lane_count(dtype)
    means, matrices = temporary(data.x, batch, d), temporary(data.x, batch, d, d)
    work = _Work(*(Scratch(dtype, (*shape, width)) for shape in ((n, d), (n + 1,), (d,), (d * d,))))
    cost = width * n * d * (d + 4)
    launch(
        _small_group,
        data,
        means,
        matrices.flatten(1),
        work,
        tasks=ceil_div(batch, width),
        cost=cost,
    )
    return means, matrices
