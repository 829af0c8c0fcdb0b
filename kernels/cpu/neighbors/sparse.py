"""The exact search of a sparse table. A query meets only the rows that share a column with it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.neighbors.progress import Progress, in_parts
from mlfast.kernels.cpu.neighbors.ranking import (
    STRETCH,
    Entries,
    Found,
    entries_scratch,
    new_found,
    report,
    select,
)
from mlfast.kernels.cpu.simd import where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.nearness import MISSING

_ROUNDING = 1e-14  # of a squared distance, beside the squared lengths that it comes from


class _Compressed(NamedTuple):
    starts: View
    positions: View
    values: View


def _compressed(matrix: Any) -> _Compressed:
    parts = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data
    return _Compressed(*map(torch.from_numpy, parts))


@jit
def _search_row(
    task: int,
    first: int,
    queries: _Compressed,
    columns: _Compressed,
    squares: tuple[View, View],
    is_cosine: bool,
    found: Found,
    places: int,
    lists: tuple[Entries, Entries],
    dots: View,
    line: View,
) -> None:
    query = first + task
    for entry in range(queries.starts[query], queries.starts[query + 1]):
        column, value = queries.positions[entry], queries.values[entry]
        for other in range(columns.starts[column], columns.starts[column + 1]):
            dots[columns.positions[other]] += value * columns.values[other]
    own, others, sums = squares[0][query], vectors(squares[1], STRETCH), vectors(dots, STRETCH)
    for index in range(len(sums)):
        lengths = own + others[index]
        distances, sums[index] = lengths - 2 * sums[index], 0
        vectors(line, STRETCH)[index] = where(distances < _ROUNDING * lengths, 0, distances)
    count = select(line, places, lists[0], lists[1])
    skipped = query if places > found.indices.shape[1] else MISSING
    report(lists[0], count, is_cosine, found, query, skipped)


def _prepared(matrix: Any, is_cosine: bool) -> tuple[Any, np.ndarray]:
    """The rows as points, and their squared lengths. A row of zeros is at right angles to all."""
    squares = np.ravel(matrix.multiply(matrix).sum(1))
    if not is_cosine:
        return matrix, squares
    unit = matrix.copy()
    unit.data /= np.repeat(np.sqrt(np.where(squares > 0, squares, 1)), np.diff(matrix.indptr))
    return unit, np.ones_like(squares)


def nearest_sparse(table: Any, queries: Any, k: int, is_cosine: bool, progress: Progress) -> Found:
    """Of float64 CSR matrices. If `queries` is None, each row looks among the others."""
    rows, squares = _prepared(table, is_cosine)
    asked, own_squares = (rows, squares) if queries is None else _prepared(queries, is_cosine)
    columns, (m, n) = rows.tocsc(), (asked.shape[0], rows.shape[0])
    padded = np.pad(squares, (0, round_up(n, STRETCH) - n), constant_values=math.nan)
    lengths = torch.from_numpy(own_squares), torch.from_numpy(padded)
    found = new_found(lengths[0], m, k)
    arguments = _compressed(asked), _compressed(columns), lengths, is_cosine, found
    places, line = k + (queries is None), Scratch(torch.float64, (len(padded),))
    scratch = places, (entries_scratch(places),) * 2, line, line
    cost = n + 10 * int(np.diff(columns.indptr)[asked.indices].sum()) // m
    for part in in_parts(m, progress):
        tasks = part.stop - part.start
        launch(_search_row, part.start, *arguments, *scratch, tasks=tasks, cost=cost)
    return found
