"""Each column's count, mean, variance and extremes, in one pass.

Sums are made in float64, about a centre that follows the running mean from tile to tile. So nothing
large is subtracted from a sum of squares, and a constant column sums to exactly 0.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.kernels.cpu.columns.tiles import (
    LANES,
    TILE_COLUMNS,
    TILE_ROWS,
    Staging,
    read_tile,
    share_of_tile,
    tile_scratch,
)
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast, convert, max_lane, maximum, minimum, sum_lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch, vectors

_MOST_TASKS = 128  # the split depends on the shape alone, so that threads do not change the result
_SMALLEST_TASK = 1 << 17  # values


class _Sums(NamedTuple):
    """Each is (segments, d). A segment's last tile leaves them as its summary."""

    count: View
    centre: View  # then the mean
    squares: View  # Σ (x - centre)², then the variance
    low: View
    high: View
    total: View  # Σ (x - centre)


@jit
def _first_value(run: View) -> float:
    for row in range(len(run)):
        if run[row] == run[row]:
            return float(run[row])
    return 0.0


@jit
def _move_centre(sums: _Sums, at: tuple[int, int], centre: float) -> None:
    step, total = centre - sums.centre[at], sums.total[at]
    sums.centre[at], sums.total[at] = centre, total - sums.count[at] * step
    sums.squares[at] -= step * (total + sums.total[at])


@jit
def _add_run(run: View, ahead: View, sums: _Sums, at: tuple[int, int]) -> None:
    values = vectors(run, LANES)
    # The centre stands in for missing values, so it is rounded to their type.
    if sums.count[at] == 0:
        centre = broadcast(_first_value(run), values)
        sums.centre[at] = centre[0]
    else:
        centre = broadcast(sums.centre[at] + sums.total[at] / sums.count[at], values)
        _move_centre(sums, at, centre[0])

    count, one = broadcast(0, values), broadcast(1, values)
    low, high = broadcast(math.inf, values), broadcast(-math.inf, values)
    total = squares = convert(count, np.float64)
    for index in range(len(values)):
        value = values[index]
        prefetch(vectors(ahead, LANES)[index:])
        is_present = value == value
        offset = convert(where(is_present, value, centre), total) - convert(centre, total)
        count += where(is_present, one, 0)
        total += offset
        squares += offset * offset
        low, high = minimum(value, low), maximum(value, high)

    sums.count[at] += sum_lanes(count)
    sums.total[at] += sum_lanes(total)
    sums.squares[at] += sum_lanes(squares)
    sums.low[at] = -max_lane(maximum(-low, -sums.low[at]))
    sums.high[at] = max_lane(maximum(high, sums.high[at]))


@jit
def _summarise_segment(
    task: int, x: View, segment_rows: int, sums: _Sums, staging: Staging
) -> None:
    (n, d), segments = x.shape, len(sums.count)
    segment, first_column = task % segments, task // segments * TILE_COLUMNS
    columns = range(first_column, min(first_column + TILE_COLUMNS, d))
    for column in columns:
        at = segment, column
        sums.count[at] = sums.total[at] = sums.squares[at] = 0
        sums.low[at], sums.high[at] = math.inf, -math.inf

    for first_row in range(segment * segment_rows, min((segment + 1) * segment_rows, n), TILE_ROWS):
        tile = read_tile(x, first_row, first_column, LANES, staging)
        for column in columns:
            ahead = share_of_tile(x, first_row + TILE_ROWS, first_column, column)
            _add_run(tile[column - first_column], ahead, sums, (segment, column))

    for column in columns:
        at = segment, column
        offset = sums.total[at] / sums.count[at]
        sums.centre[at] += offset
        sums.squares[at] = sums.squares[at] / sums.count[at] - offset * offset


@jit
def _pool_segments(column: int, sums: _Sums, out: View) -> None:
    """As `Summary.pooled`."""
    count, mean, variance, low, high = 0.0, 0.0, 0.0, math.inf, -math.inf
    counts, means = sums.count[:, column], sums.centre[:, column]
    lows, highs = sums.low[:, column], sums.high[:, column]
    for segment in range(len(counts)):
        count += counts[segment]
        low = lows[segment] if lows[segment] < low else low
        high = highs[segment] if highs[segment] > high else high
    for segment in range(len(counts)):
        mean += counts[segment] / count * (means[segment] if counts[segment] > 0 else 0)
    mean = low if mean < low < math.inf else high if mean > high > -math.inf else mean
    for segment in range(len(counts)):
        spread = sums.squares[segment, column] + (means[segment] - mean) * (means[segment] - mean)
        variance += counts[segment] / count * (spread if counts[segment] > 0 else 0)
    fields = count, mean, variance, low, high
    for field in unrolled(5):
        out[field, column] = fields[field]


def summarise_columns(x: Tensor) -> Tensor:
    """Return float64 (5, d): the counts, means, variances, minima and maxima."""
    n, d = x.shape
    bands, band = ceil_div(d, TILE_COLUMNS), min(d, TILE_COLUMNS)
    rows = max(ceil_div(n, ceil_div(_MOST_TASKS, bands)), _SMALLEST_TASK // band)
    rows = round_up(min(rows, n), TILE_ROWS)
    segments = ceil_div(n, rows)
    sums = _Sums(*temporary(x, len(_Sums._fields), segments, d, dtype=torch.float64).unbind())
    out, cost = temporary(x, 5, d, dtype=torch.float64), 4 * min(rows, n) * band
    launch(_summarise_segment, x, rows, sums, tile_scratch(x), tasks=segments * bands, cost=cost)
    launch(_pool_segments, sums, out, tasks=d, cost=20 * segments)
    return out
