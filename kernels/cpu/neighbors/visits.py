"""Takes each query to the cells that could hold a nearer row than it has, nearest cells first."""

import math
from typing import NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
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
    cosine_error,
    move_origin,
    panels_of,
)
from mlfast.kernels.cpu.neighbors.ranking import Found, report
from mlfast.kernels.cpu.neighbors.shortlist import begin, settle
from mlfast.kernels.cpu.neighbors.rows import Rows, between
from mlfast.kernels.cpu.neighbors.scan import RUN, Scanner, block_size, scan, scanner_scratch
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

EXACT = 1.0
_ROUNDING = 1e-12  # of a bound, beside the lengths that it comes from


class _Itinerary(NamedTuple):
    advances: View  # (queries, padded cells) float64: each query's, towards each centre
    cells: View  # (cells,) int64, nearest first
    gaps: View  # (cells,) float64: from the origin to each of those cells


@jit
def _plan(cells: Cells, home: int, compass: Compass, route: _Itinerary) -> None:
    """Shell's sort of the cells by their centres' distance."""
    spans, count = compass.centres.lengths, len(route.cells)
    for cell in range(count):
        route.cells[cell] = cell
        route.gaps[cell] = spans[cell] * (1 - _ROUNDING) - cells.reach[cell, home]
    step = count
    while step > 1:
        step = step // 3 + (step % 3 > 0)
        for index in range(step, count):
            cell, place = route.cells[index], index
            while place >= step and spans[route.cells[place - step]] > spans[cell]:
                route.cells[place], place = route.cells[place - step], place - step
            route.cells[place] = cell


@jit
def _choose(scanner: Scanner, route: _Itinerary, count: int, cell: int, share: float) -> int:
    """Those queries whose gap to the cell is at most this share of their present radius."""
    chosen, weight = 0, share * abs(share)
    for query in range(count):
        gap, limit = route.gaps[cell] - route.advances[query, cell], scanner.lists.limits[query]
        scanner.chosen[chosen] = query
        chosen += (gap * abs(gap) <= weight * limit) | (limit == math.inf)
    return chosen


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
    count, error = len(queries.ids), cosine_error(queries.values.shape[1])
    for query in range(count):
        begin(scanner.lists, query)
        scanner.chosen[query] = query
    stand_at(frame, compass, cells.centres, home)
    for first in range(0, count, GROUP):
        group = scanner.chosen[first : min(first + GROUP, count)]
        take_bearings(frame, compass, queries, group)
        for slot in range(len(group)):
            advances = vectors(route.advances[first + slot], PANEL)
            for panel in range(len(advances)):
                advances[panel] = advance(frame, compass, slot, panel, error)
    _plan(cells, home, compass, route)

    for stop in range(len(route.cells)):
        cell = route.cells[stop]
        chosen = _choose(scanner, route, count, cell, share)
        if chosen > 0:
            move_origin(frame, cells.centres, cell)
            panel, end = cells.first_panels[cell], cells.starts[cell + 1]
            for start in range(cells.starts[cell], end, RUN):
                packed = panels_of(cells.packed, panel, min(RUN, end - start))
                scan(scanner, queries, chosen, cells.rows, start, packed)
                panel += RUN // PANEL

    for query in range(count):
        settle(scanner.lists, queries, query, cells.rows)
        own = queries.ids[query]
        report(scanner.lists.ranking, query, queries.is_cosine, found, own, own)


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
        Scratch(torch.float64, (size, round_up(count, PANEL)), skew=0, is_zeroed=False),
        Scratch(torch.int64, (count,), is_zeroed=False),
        Scratch(torch.float64, (count,), is_zeroed=False),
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
