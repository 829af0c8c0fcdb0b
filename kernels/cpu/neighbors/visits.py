"""Takes each query to the cells that could hold a nearer row than it has, nearest cells first."""

import math
from typing import NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.neighbors.cells import (
    Cells,
    Compass,
    Pieces,
    advance,
    compass_scratch,
    cut_into_pieces,
    stand_at,
    take_bearings,
)
from mlfast.kernels.cpu.neighbors.directions import (
    GROUP,
    PANEL,
    aim,
    cosine_error,
    move_origin,
    panels_of,
)
from mlfast.kernels.cpu.neighbors.ranking import Found
from mlfast.kernels.cpu.neighbors.rows import Rows, between
from mlfast.kernels.cpu.neighbors.scan import Scanner, block_size, run_length, scan, scanner_scratch
from mlfast.kernels.cpu.neighbors.shortlist import begin, finish
from mlfast.kernels.cpu.simd import maximum
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

EXACT = 1.0
_ROUNDING = 1e-12  # of a bound, beside the lengths that it comes from


class _Itinerary(NamedTuple):
    advances: View  # (1 + queries, padded cells) float64: the greatest, and then each query's
    cells: View  # (cells,) int64, nearest first


@jit
def _sort_cells(cells: View, spans: View) -> None:
    """Shell's sort, by their centres' distance."""
    for cell in range(len(cells)):
        cells[cell] = cell
    step = len(cells)
    while step > 1:
        step = ceil_div(step, 3)
        for index in range(step, len(cells)):
            cell, place = cells[index], index
            while place >= step and spans[cells[place - step]] > spans[cell]:
                cells[place], place = cells[place - step], place - step
            cells[place] = cell


@jit
def _plan(scanner: Scanner, compass: Compass, queries: Rows, route: _Itinerary) -> None:
    advances, error = vectors(route.advances, PANEL), cosine_error(queries.values.shape[1])
    for panel in range(advances.shape[1]):
        advances[0, panel] = -math.inf
    for first in range(0, len(queries.ids), GROUP):
        group = scanner.chosen[first : min(first + GROUP, len(queries.ids))]
        take_bearings(scanner.frame, compass, queries, group)
        for slot in range(len(group)):
            for panel in range(advances.shape[1]):
                own = advance(scanner.frame, compass, slot, panel, error)
                advances[1 + first + slot, panel] = own
                advances[0, panel] = maximum(own, advances[0, panel])
    _sort_cells(route.cells, compass.centres.lengths)


@jit
def _is_within(gap: float, limit: float, share: float) -> bool:
    """Whether the gap is at most this share of the radius, whose square is `limit`."""
    return (gap * abs(gap) <= share * share * limit) | (limit == math.inf)


@jit
def _choose(scanner: Scanner, advances: View, gap: float, share: float) -> tuple[int, float]:
    """Returns how many queries come near enough to a cell, and the widest limit of all."""
    chosen, widest = 0, 0.0
    for query in range(len(advances)):
        scanner.chosen[chosen], limit = query, scanner.lists.limits[query]
        chosen += _is_within(gap - advances[query], limit, share)
        widest = limit if limit > widest else widest
    return chosen, widest


@jit
def _visit_cells(
    task: int,
    all_queries: Rows,
    pieces: Pieces,
    cells: Cells,
    share: float,
    found: Found,
    scanner: Scanner,
    compass: Compass,
    route: _Itinerary,
) -> None:
    home, frame = pieces.bounds[task, 0], scanner.frame
    queries = between(all_queries, pieces.bounds[task, 1], pieces.bounds[task, 2])
    count = len(queries.ids)
    for query in range(count):
        begin(scanner.lists, query)
        scanner.chosen[query] = query
    stand_at(frame, compass, cells.centres, home)
    _plan(scanner, compass, queries, route)

    widest, run = math.inf, run_length(queries.values.shape[1])
    for stop in range(len(route.cells)):
        cell, chosen = route.cells[stop], 0
        gap = compass.centres.lengths[cell] * (1 - _ROUNDING) - cells.reach[cell, home]
        if _is_within(gap - route.advances[0, cell], widest, share):
            chosen, widest = _choose(scanner, route.advances[1 : 1 + count, cell], gap, share)
        if chosen > 0:
            move_origin(frame, cells.centres, cell)
            aim(frame, queries, scanner.chosen[:chosen])
            panel, end = cells.first_panels[cell], cells.starts[cell + 1]
            for start in range(cells.starts[cell], end, run):
                packed = panels_of(cells.packed, panel, min(run, end - start))
                scan(scanner, queries, chosen, cells.rows, start, packed)
                panel += run // PANEL

    for query in range(count):
        own = queries.ids[query]
        finish(scanner.lists, queries, query, cells.rows, found, own, own)


def visit(
    cells: Cells,
    queries: Rows,
    members: np.ndarray,
    labels: np.ndarray,
    places: int,
    found: Found,
    share: float = EXACT,
) -> None:
    """Search for these queries, which lie in the cells `labels`.

    A `share` under 1 skips the cells that only the rim of a query's neighbourhood touches.
    """
    (n, d), count = cells.rows.values.shape, len(cells.reach)
    size = block_size(places, n * d)
    pieces = cut_into_pieces(members, labels, count, size)
    route = _Itinerary(
        Scratch(torch.float64, (1 + size, round_up(count, PANEL)), skew=0, is_zeroed=False),
        Scratch(torch.int64, (count,), is_zeroed=False),
    )
    launch(
        _visit_cells,
        queries.take(pieces.order),
        pieces,
        cells,
        share,
        found,
        scanner_scratch(size, places, d),
        compass_scratch(count, d),
        route,
        tasks=len(pieces.bounds),
        cost=len(members) // len(pieces.bounds) * n * d // 16,
    )
