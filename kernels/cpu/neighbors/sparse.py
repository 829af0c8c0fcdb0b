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
    Found,
    Ranking,
    last_square,
    new_found,
    offer,
    ranking_scratch,
    report,
    reset,
)
from mlfast.kernels.cpu.simd import lowest_bit, to_bits, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors

_LANES = 32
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
    ranking: Ranking,
    line: View,
) -> None:
    query = first + task
    for entry in range(queries.starts[query], queries.starts[query + 1]):
        column, value = queries.positions[entry], queries.values[entry]
        for other in range(columns.starts[column], columns.starts[column + 1]):
            line[columns.positions[other]] += value * columns.values[other]
    reset(ranking, 0)
    own, others, dots = squares[0][query], vectors(squares[1], _LANES), vectors(line, _LANES)
    for index in range(len(dots)):
        lengths = own + others[index]
        distances = lengths - 2 * dots[index]
        distances, dots[index] = where(distances < _ROUNDING * lengths, 0, distances), 0
        passed = to_bits(distances < last_square(ranking, 0))
        while passed != 0:
            lane = lowest_bit(passed)
            offer(ranking, 0, distances[lane], index * _LANES + lane, ranking.places)
            passed &= passed - 1
    report(ranking, 0, is_cosine, found, query, query)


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
    padded = np.pad(squares, (0, round_up(n, _LANES) - n), constant_values=math.nan)
    lengths = torch.from_numpy(own_squares), torch.from_numpy(padded)
    found = new_found(lengths[0], m, k)
    arguments = _compressed(asked), _compressed(columns), lengths, is_cosine, found
    scratch = ranking_scratch(1, k + (queries is None)), Scratch(torch.float64, (len(padded),))
    cost = n + 10 * int(np.diff(columns.indptr)[asked.indices].sum()) // m
    for part in in_parts(m, progress):
        tasks = part.stop - part.start
        launch(_search_row, part.start, *arguments, *scratch, tasks=tasks, cost=cost)
    return found
