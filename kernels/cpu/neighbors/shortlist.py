"""The rows that may be a query's neighbours, while their distances are known only within bounds.

Most rows that come near are later displaced. So the true distance, which waits for a row to come
from memory, is computed only for those that are left.
"""

import math
from typing import NamedTuple

import torch

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.neighbors.ceilings import Ceilings, ceilings_scratch, clear, lower
from mlfast.kernels.cpu.neighbors.ranking import (
    SPARE,
    STRETCH,
    Entries,
    Found,
    entries_scratch,
    rank,
    report,
)
from mlfast.kernels.cpu.neighbors.rows import STEP, Rows, squared_distance
from mlfast.kernels.cpu.view import View, prefetch
from mlfast.kernels.nearness import MISSING

_FETCHED = 64  # columns of a row, after which the hardware has caught on


class Shortlists(NamedTuple):
    """For each query of a block. All distances are squared."""

    limits: View  # (queries,): no neighbour is farther
    ceilings: Ceilings
    entries: Entries  # settled ones, and then lower bounds with the rows' positions
    counts: View  # (queries,) int64
    settled: View  # (queries,) int64
    spare: Entries
    places: int  # one more than the neighbours, if each query is among the rows and skips itself


def shortlists_scratch(queries: int, places: int) -> Shortlists:
    """For this many queries at a time."""
    return Shortlists(
        Scratch(torch.float64, (queries,), is_zeroed=False),
        ceilings_scratch(queries, places),
        entries_scratch(places, queries),
        Scratch(torch.int64, (queries,), is_zeroed=False),
        Scratch(torch.int64, (queries,), is_zeroed=False),
        entries_scratch(places),
        places,
    )


@jit
def begin(lists: Shortlists, query: int) -> None:
    """Start with nothing."""
    lists.limits[query], lists.counts[query], lists.settled[query] = math.inf, 0, 0
    clear(lists.ceilings, query, lists.places)


@jit
def _entries_of(lists: Shortlists, query: int) -> Entries:
    return Entries(lists.entries.squares[query], lists.entries.ids[query])


@jit
def _prune(lists: Shortlists, query: int) -> int:
    (floors, rows), limit = _entries_of(lists, query), lists.limits[query]
    count = lists.settled[query]
    for entry in range(lists.settled[query], lists.counts[query]):
        floors[count], rows[count] = floors[entry], rows[entry]
        count += floors[entry] <= limit
    lists.counts[query] = count
    return count


@subroutine
def _settle(lists: Shortlists, queries: Rows, query: int, rows: Rows) -> None:
    """Rank what is left of a shortlist by the true distances."""
    (squares, ids), end = _entries_of(lists, query), _prune(lists, query)
    first = count = lists.settled[query]
    for entry in range(first, end):
        for start in range(0, min(_FETCHED, rows.values.shape[1]) + STEP, STEP):
            prefetch(rows.values[ids[entry], start:])
    for entry in range(first, end):
        squares[entry] = squared_distance(queries, query, rows, ids[entry])
    for entry in range(first, end):
        squares[count], ids[count] = squares[entry], rows.ids[ids[entry]]
        count += squares[entry] < math.inf
    count = rank(Entries(squares, ids), count, lists.places, lists.spare)
    lists.counts[query] = lists.settled[query] = count
    if count == lists.places and squares[count - 1] < lists.limits[query]:
        lists.limits[query] = squares[count - 1]


@jit
def note(lists: Shortlists, query: int, row: int, floor: float, ceiling: float) -> bool:
    """Add a row, without a branch that could be mispredicted. Returns whether the list is full."""
    count, limit = lists.counts[query], lists.limits[query]
    lists.entries.squares[query, count], lists.entries.ids[query, count] = floor, row
    lists.counts[query] = count = count + (floor <= limit)
    greatest = lower(lists.ceilings, query, ceiling)
    lists.limits[query] = greatest if greatest < limit else limit
    return count == lists.entries.ids.shape[1] - STRETCH


@subroutine
def make_room(lists: Shortlists, queries: Rows, query: int, rows: Rows) -> None:
    """In a full list. Only the true distances can tell apart rows that tie within their bounds."""
    if _prune(lists, query) > lists.places + SPARE:
        _settle(lists, queries, query, rows)


@jit
def hand_over(lists: Shortlists, queries: Rows, query: int, rows: Rows, out: Entries) -> None:
    """Write a query's neighbours with their squared distances, for ranking beside others."""
    _settle(lists, queries, query, rows)
    squares, ids = _entries_of(lists, query)
    for place in range(lists.counts[query]):
        out.squares[place], out.ids[place] = squares[place], ids[place]


@jit
def finish(
    lists: Shortlists, queries: Rows, query: int, rows: Rows, found: Found, row: int, own: int
) -> None:
    """Write a query's neighbours to this row of `found`. `own` is its index among the rows."""
    _settle(lists, queries, query, rows)
    skipped = own if lists.places > found.indices.shape[1] else MISSING
    report(_entries_of(lists, query), lists.counts[query], rows.is_cosine, found, row, skipped)
