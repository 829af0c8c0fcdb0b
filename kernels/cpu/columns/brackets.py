"""The pass that finds quantiles: count the values below a bracket, and collect those inside it.

Values equal to a bracket's ends are only counted, so a column of few distinct values collects none.
"""

import math
from typing import NamedTuple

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
from mlfast.kernels.cpu.memory import ceil_div, with_huge_pages
from mlfast.kernels.cpu.simd import broadcast, lowest_bit, sum_lanes, to_bits, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, prefetch, vectors

_WORD = 64  # values whose places are the bits of one integer
_FEWEST_TILES = 64  # in a stream, which needs spare room for about one


class Tally(NamedTuple):
    """How many values lie in each part of a bracket: (d, brackets), or a stream's share of that."""

    below: View
    up_to_low: View
    inside: View
    up_to_high: View


@jit
def _sift_run(
    run: View, ahead: View, ends: View, tally: Tally, at: tuple[int, int, int], found: View
) -> None:
    values = vectors(run, LANES)
    low, high, one = broadcast(ends[0], values), broadcast(ends[1], values), broadcast(1, values)
    below = up_to_low = up_to_high = broadcast(0, values)
    inside = tally.inside[at]
    for word in range(len(run) // _WORD):
        places = 0
        for part in unrolled(_WORD // LANES):
            index = word * (_WORD // LANES) + part
            value = values[index]
            prefetch(vectors(ahead, LANES)[index:])
            below += where(value < low, one, 0)
            up_to_low += where(value <= low, one, 0)
            up_to_high += where(value <= high, one, 0)
            places |= to_bits((value > low) & (value < high)) << (part * LANES)
        while places:
            found[min(inside, len(found) - 1)] = run[word * _WORD + lowest_bit(places)]
            inside += 1
            places &= places - 1
    tally.below[at] += int(sum_lanes(below))
    tally.up_to_low[at] += int(sum_lanes(up_to_low))
    tally.up_to_high[at] += int(sum_lanes(up_to_high))
    tally.inside[at] = inside


@jit
def _sift_stream(
    task: int, x: View, ends: View, tally: Tally, found: View, staging: Staging
) -> None:
    streams = len(tally.inside)
    stream, first_column = task % streams, task // streams * TILE_COLUMNS
    # Streams take tiles in turn, so that each finds its share even in a sorted column.
    step = streams * TILE_ROWS
    for first_row in range(stream * TILE_ROWS, len(x), step):
        tile = read_tile(x, first_row, first_column, _WORD, staging)
        for column in range(first_column, first_column + len(tile)):
            run = tile[column - first_column]
            ahead = share_of_tile(x, first_row + step, first_column, column)
            for bracket in range(ends.shape[1]):
                at, own = (stream, column, bracket), found[column, bracket, stream]
                _sift_run(run, ahead, ends[column, bracket], tally, at, own)


def sift(x: Tensor, ends: Tensor, room: int) -> tuple[Tally, Tensor, Tensor]:
    """Compare each column of `x` with its brackets, whose `ends` are (d, brackets, 2).

    Returns the tally, the values strictly inside each bracket in any order and among Infs, and
    whether those are complete. They are if about `room` or fewer are spread over the rows.
    """
    (n, d), brackets = x.shape, ends.shape[1]
    bands = ceil_div(d, TILE_COLUMNS)
    streams = min(ceil_div(torch.get_num_threads(), bands), ceil_div(n, _FEWEST_TILES * TILE_ROWS))
    capacity = ceil_div(room, streams) + TILE_ROWS * (streams > 1)
    found = with_huge_pages(ends.new_empty(d, brackets, streams, capacity)).fill_(math.inf)
    counts = x.new_zeros(len(Tally._fields), streams, d, brackets, dtype=torch.int64)
    shares = Tally(*counts.unbind())
    cost = 2 * n // streams * min(d, TILE_COLUMNS) * brackets
    launch(_sift_stream, x, ends, shares, found, tile_scratch(x), tasks=streams * bands, cost=cost)
    return Tally(*counts.sum(1).unbind()), found.flatten(2), (shares.inside <= capacity).all(0)
