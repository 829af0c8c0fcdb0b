"""The rows that may be a query's neighbours, while their distances are known only within bounds.

Most rows that come near are later displaced. So the true distance, which waits for a row to come
from memory, is computed only for those that are left.
"""

import math
from typing import NamedTuple

import torch

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.neighbors.ranking import (
    LEAD,
    Ranking,
    empty_list,
    last_square,
    offer,
    ranking_scratch,
    reset,
    sorted_lists,
)
from mlfast.kernels.cpu.neighbors.rows import STEP, Rows, squared_distance
from mlfast.kernels.cpu.simd import maximum, where
from mlfast.kernels.cpu.view import View, prefetch, vectors

_SPARE = 64  # entries
_FETCHED = 64  # columns of a row, after which the hardware has caught on


class Shortlists(NamedTuple):
    """For each query of a block. All distances are squared."""

    limits: View  # (queries,): no neighbour is farther
    ceilings: View  # sorted lists of the least upper bounds
    counts: View  # (queries,) int64
    floors: View  # (queries, room): each entry's lower bound
    rows: View  # (queries, room) int64
    ranking: Ranking
    settled: View  # (queries,) int64: how many rows the ranking has been offered


def shortlists_scratch(queries: int, places: int) -> Shortlists:
    """For this many queries at a time."""
    room = queries, 2 * places + _SPARE
    return Shortlists(
        Scratch(torch.float64, (queries,), is_zeroed=False),
        sorted_lists(queries, places),
        Scratch(torch.int64, (queries,), is_zeroed=False),
        Scratch(torch.float64, room, skew=0, is_zeroed=False),
        Scratch(torch.int64, room, skew=0, is_zeroed=False),
        ranking_scratch(queries, places),
        Scratch(torch.int64, (queries,), is_zeroed=False),
    )


@jit
def begin(lists: Shortlists, query: int) -> None:
    """Start with nothing."""
    lists.limits[query], lists.counts[query], lists.settled[query] = math.inf, 0, 0
    empty_list(lists.ceilings[query])


@jit
def _prune(lists: Shortlists, query: int) -> int:
    floors, rows, limit, count = lists.floors[query], lists.rows[query], lists.limits[query], 0
    for entry in range(lists.counts[query]):
        floors[count], rows[count] = floors[entry], rows[entry]
        count += floors[entry] <= limit
    lists.counts[query] = count
    return count


@subroutine
def settle(lists: Shortlists, queries: Rows, query: int, rows: Rows) -> None:
    """Move what is left of a shortlist to the ranking, with the true distances."""
    entries, squares = lists.rows[query, : _prune(lists, query)], lists.floors[query]
    for entry in range(len(entries)):
        for start in range(0, min(_FETCHED, rows.values.shape[1]) + STEP, STEP):
            prefetch(rows.values[entries[entry], start:])
    for entry in range(len(entries)):
        squares[entry] = squared_distance(queries, query, rows, entries[entry])
        entries[entry] = rows.ids[entries[entry]]
    ranking, settled = lists.ranking, lists.settled[query]
    if settled == 0:
        reset(ranking, query)
    for entry in range(len(entries)):
        if squares[entry] <= last_square(ranking, query):
            offer(ranking, query, squares[entry], entries[entry], settled + entry)
    lists.counts[query], lists.settled[query] = 0, settled + len(entries)
    if last_square(ranking, query) < lists.limits[query]:
        lists.limits[query] = last_square(ranking, query)


@jit
def note(lists: Shortlists, query: int, row: int, floor: float, ceiling: float) -> bool:
    """Add a row, without a branch that could be mispredicted. Returns whether the list is full."""
    count, limit = lists.counts[query], lists.limits[query]
    lists.floors[query, count], lists.rows[query, count] = floor, row
    lists.counts[query] = count = count + (floor <= limit)
    line = lists.ceilings[query]
    ceilings, before = vectors(line), vectors(line[LEAD - 1 :])
    for index in range(len(ceilings) - 1, 0, -1):
        moved = maximum(before[index - 1], ceiling)
        ceilings[index] = where(moved < ceilings[index], moved, ceilings[index])
    last = line[LEAD + lists.ranking.places - 1]
    lists.limits[query] = last if last < limit else limit
    return count == lists.rows.shape[1]


@subroutine
def make_room(lists: Shortlists, queries: Rows, query: int, rows: Rows) -> None:
    """In a full list. Only the true distances can tell apart rows that tie within their bounds."""
    if _prune(lists, query) > lists.ranking.places + _SPARE:
        settle(lists, queries, query, rows)
