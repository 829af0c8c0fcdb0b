"""The search of dense tables: which way to take."""

import numpy as np
from torch import Tensor

from mlfast.kernels.cpu.neighbors.cells import build_cells, cell_count, locate
from mlfast.kernels.cpu.neighbors.copies import find_copies
from mlfast.kernels.cpu.neighbors.direct import search_directly
from mlfast.kernels.cpu.neighbors.progress import Progress, in_parts
from mlfast.kernels.cpu.neighbors.ranking import Found, new_found
from mlfast.kernels.cpu.neighbors.recall import least_share
from mlfast.kernels.cpu.neighbors.rows import Rows, read_rows, unmeasured_rows
from mlfast.kernels.cpu.neighbors.sweep import slice_count, sweep, sweep_in_slices
from mlfast.kernels.cpu.neighbors.visits import EXACT, visit

_FEWEST_QUERIES = 4  # that repay the packing of rows
_FEWEST_ROWS, _FEWEST_QUERIES_PER_CELL = 3000, 6  # that repay the building of cells
_FEWEST_ROWS_TO_GUESS = 12_000  # below, measuring the recall takes longer than it saves


def _worth_ranking(rows: Rows, fingerprints: np.ndarray, places: int) -> np.ndarray:
    """The finite rows, without the copies that could never get a place but would tie for each."""
    is_useful = find_copies(rows.values.numpy(), fingerprints).earlier < places
    return np.flatnonzero(is_useful & ~np.isnan(rows.factors.numpy()))


def _search_cells(
    queries: Rows, rows: Rows, fingerprints: np.ndarray, places: int, found: Found
) -> None:
    members, everyone = _worth_ranking(rows, fingerprints, places), np.arange(len(queries.ids))
    if len(members) == 0:
        sweep(queries, rows, 1, places, found)
        return
    cells, labels = build_cells(rows, members)
    if queries is rows and len(members) == len(everyone):
        queries, labels = cells.rows, labels[cells.rows.ids.numpy()]  # which saves a copy
    else:
        labels = locate(queries, everyone, cells.centres)
    visit(cells, queries, everyone, labels, places, found)


def _search(x: Tensor, queries: Tensor | None, is_cosine: bool, found: Found) -> None:
    (problems, n, _), m = x.shape, (x if queries is None else queries).shape[1]
    has_cells = n >= _FEWEST_ROWS and m >= _FEWEST_QUERIES_PER_CELL * cell_count(n)
    if has_cells and problems > 1:
        for i in range(problems):
            own = Found(*(result[i * m : (i + 1) * m] for result in found))
            _search(x[i, None], None if queries is None else queries[i, None], is_cosine, own)
        return
    asked = None if queries is None else read_rows(queries.flatten(0, 1), is_cosine)[0]
    if asked is not None and m < _FEWEST_QUERIES:
        search_directly(asked, unmeasured_rows(x.flatten(0, 1), is_cosine), problems, found)
        return
    slices = slice_count(m, n, x.shape[2], found.indices.shape[1])
    if asked is not None and problems == 1 and slices and not has_cells:
        sweep_in_slices(asked, unmeasured_rows(x[0], is_cosine), slices, found)
        return
    rows, fingerprints = read_rows(x.flatten(0, 1), is_cosine)
    places = found.indices.shape[1] + (asked is None)
    if has_cells:
        _search_cells(asked or rows, rows, fingerprints, places, found)
    else:
        sweep(asked or rows, rows, problems, places, found)


def nearest(x: Tensor, queries: Tensor | None, k: int, is_cosine: bool) -> tuple[Tensor, Tensor]:
    """x: (problems, n, d). queries: (problems, m, d), or None for each row among the others."""
    problems, m, _ = (x if queries is None else queries).shape
    found = new_found(x, problems * m, k)
    _search(x, queries, is_cosine, found)
    return found.distances.view(problems, m, k), found.indices.view(problems, m, k)


def neighbourhoods(
    table: Tensor, k: int, is_cosine: bool, progress: Progress
) -> tuple[np.ndarray, Found]:
    """At least 95% of the k nearest others of each finite row.

    Returns an order of the rows in which neighbours lie close in memory, and what was found for
    the table in that order.
    """
    n, rows = len(table), read_rows(table, is_cosine)[0]
    found, everyone = new_found(table, n, k), np.arange(n)
    if n < _FEWEST_ROWS:
        sweep(rows, rows, 1, k + 1, found)
        return everyone, found
    cells, labels = build_cells(rows, everyone)
    order = cells.rows.ids.numpy()
    cells, labels = cells._replace(rows=cells.rows._replace(ids=rows.ids)), labels[order]
    is_exact = n < _FEWEST_ROWS_TO_GUESS or len(cells.reach) == 1
    share = EXACT if is_exact else least_share(cells, labels, found)
    for part in in_parts(n, progress):
        visit(cells, cells.rows, everyone[part], labels, k + 1, found, share)
    return order, found
