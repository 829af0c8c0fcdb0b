"""Covariances of many rows and too few columns to fill a panel: the lanes run along the rows.

Chunks are centred and merged as in `floats`, and its correction is one more entry of each column.
"""

import math
from typing import NamedTuple

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy, prefetch_share
from mlfast.kernels.cpu.covariance import triangle as tri
from mlfast.kernels.cpu.covariance.problems import Data, Moments
from mlfast.kernels.cpu.covariance.triangle import Split
from mlfast.kernels.cpu.gemm.tiles import DOT_ROWS, multiply_transposed, panel_width
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.simd import broadcast, lanes, sqrt, sum_lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_CHUNK = 512  # rows: enough to repay each product's sum across lanes
_FEWEST_ROWS = 128


class _Work(NamedTuple):
    columns: View  # (padded d, chunk and one more vector)
    weights: View  # (2, the same): the weights and their roots, and zeros after them
    products: View  # (DOT_ROWS, padded d)


def is_narrow(data: Data) -> bool:
    """Whether this method is the faster. It has to transpose a table that lies row by row."""
    _, n, d = data.x.shape
    return n >= _FEWEST_ROWS and d * (2 if data.x.stride(1) == 1 else 4) <= panel_width(
        data.x.dtype
    )


@jit
def _load_weights(data: Data, problem: int, first: int, count: int, work: _Work) -> float:
    """Fill `work.weights` for a chunk, and return their sum."""
    weights = vectors(work.weights)
    if len(data.weights) > 0:
        copy(data.weights[problem : problem + 1, first : first + count], work.weights)
    else:
        for index in range(weights.shape[1]):
            weights[0, index] = 1
    clear(work.weights[:1, count:])
    total = broadcast(0, weights)
    for index in range(weights.shape[1]):
        total += weights[0, index]
        weights[1, index] = sqrt(weights[0, index])
    return sum_lanes(total)


@jit
def _centre_column(column: View, origin: float, weights: View, weight: float) -> float:
    """Centre a column of vectors, multiply it by the weights' roots, and return its mean."""
    total = broadcast(0, column)
    for index in range(len(column)):
        # A row of weight 0 may hold NaN.
        offset = column[index] = where(weights[0, index] == 0, 0, column[index] - origin)
        total += weights[0, index] * offset
    mean = broadcast(sum_lanes(total) / weight if weight > 0 else 0.0, column)
    for index in range(len(column)):
        column[index] = weights[1, index] * (column[index] - mean)
    return mean[0]


@jit
def _scatter_segment(task: int, data: Data, out: Moments, split: Split, work: _Work) -> None:
    (segment, problem, _), d = tri.locate(task, split), data.x.shape[2]
    means, scatter = out.means[segment, problem], out.scatters[segment, problem]
    clear(out.means[segment, problem : problem + 1])
    clear(scatter)
    start, total, weight = segment * split.segment_rows, 0.0, 0.0
    rows = data.x[problem, start : start + split.segment_rows]
    for first in range(0, len(rows), _CHUNK):
        count = min(_CHUNK, len(rows) - first)
        copy(rows[first : first + count].T, work.columns)
        if first == 0 or count < _CHUNK or len(data.weights) > 0:  # else they are the same again
            weight = _load_weights(data, problem, start + first, count, work)
        share = weight / (total + weight) if weight > 0 else 0.0
        columns = vectors(work.columns)[:, : count // lanes(scatter) + 1]
        upcoming = rows[first + _CHUNK :][:_CHUNK]
        for i in range(d):
            prefetch_share(upcoming.T, i, d)  # if it lies row by row, the hardware does this
            mean = _centre_column(
                columns[i], data.origin[problem, i], vectors(work.weights), weight
            )
            work.columns[i, count] = math.sqrt(total * share) * (mean - means[i])
            means[i] += share * (mean - means[i])
        for top in range(0, d, DOT_ROWS):
            end = min(top + DOT_ROWS, d)
            multiply_transposed(columns[top:], columns[: max(end, 2)], work.products)
            for i in range(top, end):
                for j in range(i + 1):
                    scatter[i, j] += work.products[i - top, j]
        total += weight

    out.totals[segment, problem] = total
    for i in range(d):
        for j in range(i + 1):
            scatter[i, j] = scatter[j, i] = scatter[i, j] / data.divisors[problem]


def narrow_moments(data: Data, split: Split, out: Moments) -> None:
    """Fill `out`. The split has one part."""
    (_, n, d), dtype = data.x.shape, data.x.dtype
    length, padded = round_up(min(n, _CHUNK) + 1, panel_width(dtype)), round_up(d, DOT_ROWS)
    work = _Work(
        Scratch(dtype, (padded, length), skew=0),
        Scratch(dtype, (2, length)),
        Scratch(dtype, (DOT_ROWS, padded)),
    )
    cost = min(n, split.segment_rows) * (d + 4) ** 2
    launch(_scatter_segment, data, out, split, work, tasks=split.tasks, cost=cost)
