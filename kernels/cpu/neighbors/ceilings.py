"""The least upper bounds that a query has met, one for each place. The greatest limits its search.

They are kept in short sorted lists, and a new one goes into the list that ends in the greatest. So
it costs about √places operations, without a branch that could be mispredicted.
"""

import math
from typing import NamedTuple

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.simd import lowest_bit, max_lane, maximum, to_bits, where
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.view import View, vectors

_LANES = lane_count(torch.float64)
_LONGEST_SINGLE_LIST = 12 * _LANES
_SHORTEST_LIST = 4 * _LANES  # of several


class Ceilings(NamedTuple):
    """For each query of a block."""

    lists: View  # (queries, lists, length): each starts with one vector of -inf
    lasts: View  # (queries, padded lists): where each list ends
    worst: View  # (queries,) int64: the list that ends in the greatest


def ceilings_scratch(queries: int, places: int) -> Ceilings:
    """For this many queries at a time."""
    is_single = places <= _LONGEST_SINGLE_LIST
    length = round_up(places, _LANES) if is_single else round_up(math.isqrt(places), _SHORTEST_LIST)
    lists = ceil_div(places, length)
    return Ceilings(
        Scratch(torch.float64, (queries, lists, _LANES + length), skew=0, is_zeroed=False),
        Scratch(torch.float64, (queries, round_up(lists, _LANES)), skew=0, is_zeroed=False),
        Scratch(torch.int64, (queries,), is_zeroed=False),
    )


@jit
def clear(ceilings: Ceilings, query: int, places: int) -> None:
    """Put infinity in each place. The first list has -inf where there are more than `places`."""
    lists, lasts = ceilings.lists[query], ceilings.lasts[query]
    for own in range(len(lists)):
        line = vectors(lists[own])
        for index in range(len(line)):
            line[index] = math.inf if index else -math.inf
    for place in range(len(lists) * (lists.shape[1] - _LANES) - places):
        lists[0, _LANES + place] = -math.inf
    for own in range(len(lasts) if len(lists) > 1 else 0):
        lasts[own] = math.inf if own < len(lists) else -math.inf
    ceilings.worst[query] = 0


@jit
def _greatest(line: View) -> tuple[float, int]:
    """And where it is."""
    parts = vectors(line)
    best = parts[0]
    for index in range(1, len(parts)):
        best = maximum(parts[index], best)
    most, place = max_lane(best), 0
    for index in range(len(parts)):
        winners = to_bits(parts[index] == most)
        place = max(place, (index * _LANES + lowest_bit(winners | 1 << _LANES)) * (winners != 0))
    return most, place


@jit
def lower(ceilings: Ceilings, query: int, ceiling: float) -> float:
    """Let this one displace the greatest if it is less. Returns the greatest that is left."""
    own = ceilings.worst[query]
    line = ceilings.lists[query, own]
    after, before = vectors(line), vectors(line[_LANES - 1 :])
    for index in range(len(after) - 1, 0, -1):
        moved = maximum(before[index - 1], ceiling)
        after[index] = where(moved < after[index], moved, after[index])
    most = line[len(line) - 1]
    if ceilings.lists.shape[1] > 1:
        ceilings.lasts[query, own] = most
        most, ceilings.worst[query] = _greatest(ceilings.lasts[query])
    return most
