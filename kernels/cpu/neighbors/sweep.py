"""Compares each query with every row. It prepares nothing, which suits few rows or few queries."""

import math

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.neighbors.directions import (
    Packed,
    aim,
    move_origin,
    pack,
    packed_scratch,
    panels_of,
    slots_from,
)
from mlfast.kernels.cpu.neighbors.ranking import (
    STRETCH,
    Entries,
    Found,
    entries_scratch,
    new_found,
    report,
    select,
)
from mlfast.kernels.cpu.neighbors.rows import Rows, between, factor_of
from mlfast.kernels.cpu.neighbors.scan import Scanner, block_size, run_length, scan, scanner_scratch
from mlfast.kernels.cpu.neighbors.shortlist import begin, finish, hand_over
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.nearness import MISSING

_SLICE_VALUES, _SLICE_ROWS_PER_PLACE, _MOST_SLICES = 1 << 20, 256, 64
_GOLDEN = (math.sqrt(5) - 1) / 2


@jit
def _first_finite(rows: Rows) -> int:
    for index in range(len(rows.ids)):
        if not math.isnan(rows.factors[index]):
            return index
    return 0


@jit
def _sweep_block(
    task: int,
    all_queries: Rows,
    all_rows: Rows,
    sizes: tuple[int, int, int],
    are_slices: bool,
    found: Found,
    scanner: Scanner,
    room: Packed,
) -> None:
    (m, n, stride), size = sizes, len(scanner.chosen)
    problem, block = divmod(task, ceil_div(m, size))
    first = problem * m + block * size
    queries = between(all_queries, first, min(first + size, (problem + 1) * m))
    rows = between(all_rows, problem * n, (problem + 1) * n)
    for query in range(len(queries.ids)):
        begin(scanner.lists, query)
        scanner.chosen[query] = query
    run = run_length(rows.values.shape[1])
    frame, runs = scanner.frame, ceil_div(n, run)
    move_origin(frame, queries, _first_finite(queries))
    aim(frame, queries, scanner.chosen[: len(queries.ids)])
    for turn in range(runs):
        start = turn * stride % runs * run
        own = between(rows, start, start + run)
        for row in range(len(own.ids) if are_slices else 0):
            own.factors[row] = factor_of(own, row)
        packed = panels_of(room, 0, len(own.ids))
        pack(slots_from(frame, size), own, packed)
        scan(scanner, queries, len(queries.ids), rows, start, packed)
    for query in range(len(queries.ids)):
        if are_slices:
            start = problem * scanner.lists.places
            out = Entries(found.distances[query, start:], found.indices[query, start:])
            hand_over(scanner.lists, queries, query, rows, out)
        else:
            finish(scanner.lists, queries, query, rows, found, first + query, block * size + query)


def _scattering_stride(runs: int) -> int:
    """In their own order, sorted rows could each be nearer than all before them."""
    return next(s for s in range(round(runs * _GOLDEN), runs + 1) if math.gcd(s, runs) == 1)


def _launch(
    queries: Rows, rows: Rows, problems: int, places: int, found: Found, are_slices: bool
) -> None:
    m, n, d = len(queries.ids) // problems, ceil_div(len(rows.ids), problems), rows.values.shape[1]
    blocks = max(ceil_div(m, block_size(places, n * d)), torch.get_num_threads() // problems)
    size, run = ceil_div(m, 1 if are_slices else blocks), run_length(d)
    launch(
        _sweep_block,
        queries,
        rows,
        (m, n, _scattering_stride(ceil_div(n, run))),
        are_slices,
        found,
        scanner_scratch(size, places, d),
        packed_scratch(min(n, run), d),
        tasks=problems * ceil_div(m, size),
        cost=size * (n * d // 8 + 500 * places),
    )


def sweep(queries: Rows, rows: Rows, problems: int, places: int, found: Found) -> None:
    """Both tables hold the rows of all problems in turn."""
    rows = rows._replace(ids=rows.ids % (len(rows.ids) // problems)) if problems > 1 else rows
    _launch(queries, rows, problems, places, found, are_slices=False)


def slice_count(m: int, n: int, d: int, k: int) -> int:
    """For `sweep_in_slices`, which is worthwhile from 2 up."""
    count = min(n * d // _SLICE_VALUES, n // (k * _SLICE_ROWS_PER_PLACE), _MOST_SLICES) // 2 * 2
    return count if count and m <= block_size(k, n * d // count) else 0


@jit
def _merge_slices(
    query: int, parts: Found, is_cosine: bool, found: Found, own: Entries, spare: Entries
) -> None:
    count = select(parts.distances[query], found.indices.shape[1], own, spare)
    for place in range(count):
        own.ids[place] = parts.indices[query, own.ids[place]]
    report(own, count, is_cosine, found, query, MISSING)


def sweep_in_slices(queries: Rows, rows: Rows, slices: int, found: Found) -> None:
    """Few queries cannot share out the packing of rows, so each task takes a slice of those.

    It measures them too, and so they come from memory once.
    """
    m, k = found.indices.shape
    parts = new_found(rows.factors, m, round_up(slices * k, STRETCH))
    parts.distances.fill_(math.inf)  # which are squared
    _launch(queries.take(torch.arange(m).repeat(slices)), rows, slices, k, parts, are_slices=True)
    arguments = parts, rows.is_cosine, found, entries_scratch(k), entries_scratch(k)
    launch(_merge_slices, *arguments, tasks=m, cost=slices * k + 200 * k)
